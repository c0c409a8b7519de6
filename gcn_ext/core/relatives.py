"""The formulas of GCN's relatives, on the same terms as those in `filters`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gcn_ext.core.conventions import MONOMIAL
from gcn_ext.core.filters import polynomial, terms
from gcn_ext.core.protocols import Bias, OperatorLike, Scalar, Weight
from gcn_ext.core.scatter import as_dense
from gcn_ext.core.weights import each_linear, identity_mapping

Function = Callable[[Tensor], Tensor]


def power_series(M: OperatorLike, x: Tensor, coefficients: list[float], cached: bool) -> Tensor:
    """(Σ_k c_k Mᵏ) X, as a new tensor."""
    kept = M.cached_polynomial(x, coefficients) if cached else None
    return polynomial(M, x, coefficients) if kept is None else kept.clone()


def smoothed(
    M: OperatorLike, x: Tensor, coefficients: list[float], weight: Weight, bias: Bias, cached: bool
) -> Tensor:
    """(Σ_k c_k Mᵏ) X W + b. With `cached`, the propagated features are kept for the next call."""
    if not isinstance(weight, Tensor):  # a module may write over what it is given
        return M.linear_of_sums(power_series(M, x, coefficients, cached), weight, bias)
    if cached and (kept := M.cached_polynomial(x, coefficients)) is not None:
        return M.linear_of_sums(kept, weight, bias)
    if M.weight_first(x, weight):
        return M.add(polynomial(M, M.linear(x, weight), coefficients), 1.0, (1.0, bias))
    return M.linear_of_sums(polynomial(M, x, coefficients), weight, bias)


def sgc(M: OperatorLike, x: Tensor, K: int, weight: Weight, bias: Bias, cached: bool) -> Tensor:
    """Mᴷ X W + b."""
    return smoothed(M, x, [0.0] * K + [1.0], weight, bias, cached)


def ssgc(
    M: OperatorLike, x: Tensor, K: int, alpha: Scalar, weight: Weight, bias: Bias, cached: bool
) -> Tensor:
    """(α I + (1 - α)/K Σ_{k=1..K} Mᵏ) X W + b."""
    if isinstance(alpha, Tensor):  # perhaps learnable, and one for each node or feature
        mean = power_series(M, x, [0.0] + [1 / max(K, 1)] * K, cached)
        return M.linear_of_sums(alpha * as_dense(x) + (1 - alpha) * mean, weight, bias)
    return smoothed(M, x, [alpha] + [(1 - alpha) / max(K, 1)] * K, weight, bias, cached)


def appnp(M: OperatorLike, x: Tensor, K: int, alpha: Scalar, dropout: Function | None) -> Tensor:
    """K steps of H ← (1 - α) M H + α X. Each step applies `dropout` to the whole of M."""
    if dropout is None and M.commutes and isinstance(alpha, float):
        return polynomial(M, x, [alpha * (1 - alpha) ** k for k in range(K)] + [(1 - alpha) ** K])
    h = x = as_dense(x)
    for _ in range(K):
        h = (M if dropout is None else M.with_dropout(dropout)).step(h, 1 - alpha, (alpha, x))
    return h


def gcn2(
    M: OperatorLike,
    x: Tensor,
    x_0: Tensor,
    alpha: Scalar,
    beta: Scalar,
    weights: tuple[Tensor, Tensor | None],
    bias: Bias,
) -> Tensor:
    """((1 - α) M X + α X₀) ((1 - β) I + β W) + b. A second of the `weights` is X₀'s own."""
    # A term with a float coefficient of 0 is skipped, but X₀ must still get its gradient of zeros.
    share = x_0.new_zeros(()) if isinstance(alpha, float) and not alpha else alpha
    if weights[1] is None:
        return identity_mapping(M, M.step(x, 1 - alpha, (share, x_0)), weights[0], beta, bias)
    initial = identity_mapping(M, x_0, weights[1], beta)
    out = identity_mapping(M, M.step(x, 1 - alpha), weights[0], beta, bias)
    return M.add(out, 1.0, (share, initial))


def mixhop(
    M: OperatorLike, x: Tensor, weights: dict[int, Weight], powers: list[int], bias: Bias
) -> Tensor:
    """Mᵖ X W_p for each of `powers`, side by side, plus b."""
    most = max(weights)
    if M.weight_first(x, weights[most], steps=sum(weights) / max(most, 1)):
        parts = zip(weights, each_linear(M, x, list(weights.values()), len(weights)))
        outs = {p: polynomial(M, h, [0.0] * p + [1.0]) if p else h for p, h in parts}
    else:
        hops = ((p, h) for p, h in enumerate(terms(M, x, most + 1, MONOMIAL)) if p in weights)
        outs = {p: (M.linear_of_sums if p else M.linear)(h, weights[p]) for p, h in hops}
    return M.add(torch.cat([outs[p] for p in powers], -1), 1.0, (1.0, bias))


def arma(
    M: OperatorLike,
    x: Tensor,
    layers: Sequence[tuple[Tensor, Tensor, Bias]],
    drop: Function,
    act: Function,
) -> Tensor:
    """The mean over parallel stacks of H ← act(M H W + drop(X) V + b), starting from H = X.

    Each of `layers` is (W, V, b), with a first dimension for the stacks and weights of [in, out].
    """
    stacks, h = len(layers[0][0]), x
    axis = 0 if M.per_sample else -3  # of the stacks; a batch of matrices takes dimension -3

    def apart(joined: Tensor) -> Tensor:
        return joined.unflatten(-1, (stacks, -1)).movedim(-2, axis)

    def side_by_side(weight: Tensor) -> Tensor:
        return weight.transpose(0, 1).flatten(1).T

    for t, (weight, root, bias) in enumerate(layers):
        bias = None if bias is None else bias.flatten()
        skip = M.linear(drop(x), side_by_side(root), bias)
        if t:
            h = (h.movedim(axis, -3) @ weight).movedim(-3, -2).flatten(-2)
        elif M.weight_first(x, first := side_by_side(weight), builtin=True):
            h = M.linear(x, first)
        else:
            h = act(apart((M.linear_of_sums(M.step(x), first) + skip).to(x.dtype)))
            continue
        # One product serves all stacks, but a hook must see them apart.
        h = apart(M.step(h, 1.0, (1.0, skip))) if M.commutes else M.step(apart(h)) + apart(skip)
        h = act(h.to(x.dtype))
    # The stacks lie side by side, and `mean` is several times as slow across such short rows.
    return (h.contiguous() if h.size(-1) < 16 else h).mean(axis)
