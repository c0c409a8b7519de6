"""The formulas of GCN's relatives, on the same terms as those in `filters`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gcn_ext.core.filters import MONOMIAL, Bias, polynomial, terms
from gcn_ext.core.operator import Operator
from gcn_ext.kernels.costs import transform_first
from gcn_ext.kernels.linear import Weight, blend, combine, linear, mix, transform_each


def smoothed(M: Operator, x: Tensor, coefficients: Any, weight: Weight, bias: Bias) -> Tensor:
    """(Σ_k c_k Mᵏ) X W + b."""
    if transform_first(M, x, weight):
        return combine(polynomial(M, linear(x, weight), coefficients), 1.0, [(1.0, bias)])
    return mix(polynomial(M, x, coefficients), weight, bias)


def sgc(M: Operator, x: Tensor, K: int, weight: Weight, bias: Bias) -> Tensor:
    """Mᴷ X W + b."""
    return smoothed(M, x, [0.0] * K + [1.0], weight, bias)


def ssgc(M: Operator, x: Tensor, K: int, alpha: Any, weight: Weight, bias: Bias) -> Tensor:
    """(α I + (1 - α)/K Σ_{k=1..K} Mᵏ) X W + b."""
    if isinstance(alpha, Tensor):  # perhaps learnable, and one for each node or feature
        mean = polynomial(M, x, [0.0] + [1 / max(K, 1)] * K)
        return mix(alpha * x.to_dense() + (1 - alpha) * mean, weight, bias)
    return smoothed(M, x, [alpha] + [(1 - alpha) / max(K, 1)] * K, weight, bias)


def appnp(M: Operator, x: Tensor, K: int, alpha: Any, dropout: Callable[..., Any] | None) -> Tensor:
    """K steps of H ← (1 - α) M H + α X. Each step applies `dropout` to the whole of M."""
    if dropout is None and M.commutes and isinstance(alpha, float):
        return polynomial(M, x, [alpha * (1 - alpha) ** k for k in range(K)] + [(1 - alpha) ** K])
    h = x = x.to_dense()
    for _ in range(K):
        h = (M if dropout is None else M.dropped(dropout, x.dtype)).step(h, 1 - alpha, (alpha, x))
    return h


def gcn2(
    M: Operator, x: Tensor, x_0: Tensor, alpha: Any, beta: Any, w: Tensor, w_0: Bias, bias: Bias
) -> Tensor:
    """((1 - α) M X + α X₀) ((1 - β) I + β W) + b. With `w_0`, X₀ has that weight of its own."""
    share = x_0.new_zeros(()) if isinstance(alpha, float) and not alpha else alpha  # for a gradient
    if w_0 is None:
        return blend(M.step(x, 1 - alpha, (share, x_0)), w, beta, bias)
    initial = blend(x_0, w_0, beta)
    return combine(blend(M.step(x, 1 - alpha), w, beta, bias), 1.0, [(share, initial)])


def mixhop(
    M: Operator, x: Tensor, weights: dict[int, Any], powers: list[int], bias: Bias
) -> Tensor:
    """Mᵖ X W_p for each of `powers`, side by side, plus b."""
    most = max(weights)
    if transform_first(M, x, weights[most], steps=sum(weights) / max(most, 1)):
        parts = zip(weights, transform_each(x, list(weights.values())))
        outs = {p: polynomial(M, h, [0.0] * p + [1.0]) if p else h for p, h in parts}
    else:
        hops = enumerate(terms(M, x, most + 1, MONOMIAL))
        outs = {p: (mix if p else linear)(h, weights[p]) for p, h in hops if p in weights}
    return combine(torch.cat([outs[p] for p in powers], -1), 1.0, [(1.0, bias)])


def arma(
    M: Operator, x: Tensor, layers: Sequence[tuple[Tensor, Tensor, Bias]], drop: Any, act: Any
) -> Tensor:
    """The mean over parallel stacks of H ← act(M H W + drop(X) V + b), starting from H = X.

    Each of `layers` is (W, V, b), with a first dimension for the stacks and weights of [in, out].
    """
    stacks, h = len(layers[0][0]), x
    axis = 0 if len(M.shape) > 2 else -3  # not where it would meet a batch of matrices

    def apart(joined: Tensor) -> Tensor:
        return joined.unflatten(-1, (stacks, -1)).movedim(-2, axis)

    def side_by_side(weight: Tensor) -> Tensor:
        return weight.transpose(0, 1).flatten(1).T

    for t, (weight, root, bias) in enumerate(layers):
        skip = apart(linear(drop(x), side_by_side(root), None if bias is None else bias.flatten()))
        if t:
            h = (h.movedim(axis, -3) @ weight).movedim(-3, axis)
        elif transform_first(M, x, first := side_by_side(weight), usual=True):
            h = apart(linear(x, first))
        else:
            h = act((apart(mix(M.step(x), first)) + skip).to(x.dtype))
            continue
        h = act(M.step(h, 1.0, (1.0, skip)).to(x.dtype))
    return h.mean(axis)
