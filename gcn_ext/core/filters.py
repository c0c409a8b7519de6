"""The GCN filter and the Chebyshev recurrence, over any way of propagating features.

`propagate(x)` multiplies nodes-first features by the graph's matrix, and gives a new tensor in at
least float32. `linear(x, weight, bias)` is `x @ weight.T + bias`, for a bias of any dtype. The two
commute, so each filter propagates on the cheaper side of its weight, which is usually the narrower.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gcn_ext.core import modes

Propagate = Callable[[Tensor], Tensor]
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def gcn(
    propagate: Propagate,
    linear: Linear,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    surplus: float = 0,
) -> Tensor:
    """M X W + b. `surplus` is how many more columns than rows M has, per entry."""
    if weight is None:
        return _add(propagate(x.to_dense()), bias)
    if _transform_first(x, weight, surplus):
        return _add(propagate(linear(x, weight, None)), bias)
    return _mix(linear, propagate(x), weight, bias)


def chebyshev(
    propagate: Propagate, linear: Linear, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None
) -> Tensor:
    """Σ_k T_k(L̃) X W_k + b."""
    count = len(weights)
    if count == 1:
        return linear(x, weights[0], bias)
    if _transform_first(x, weights[0]):
        parts = linear(x, torch.cat(list(weights)), None).chunk(count, -1)
        return _add(_clenshaw(propagate, parts), bias)
    terms = chebyshev_terms(propagate, x, count)
    if x.size(-1) < weights[0].size(0):  # one copy of narrow terms beats sums of wide products
        joined = torch.cat([contiguous_grad(weight) for weight in weights], 1)
        return _mix(linear, torch.cat(terms, -1), joined, bias)
    out = linear(x, weights[0], bias)
    for term, weight in zip(terms[1:], weights[1:]):
        out = _add(out, _mix(linear, term, weight, None))
    return out


def chebyshev_terms(propagate: Propagate, x: Tensor, count: int) -> list[Tensor]:
    """T_k(L̃) X for k < count: T₀ = I, T₁ = L̃ and T_k = 2 L̃ T_{k-1} - T_{k-2}."""
    terms = [x, propagate(x)] if count > 1 else [x]
    while len(terms) < count:
        terms.append(_add(propagate(terms[-1]).mul_(2), terms[-2], -1))
    return terms


def _clenshaw(propagate: Propagate, parts: Sequence[Tensor]) -> Tensor:
    """Σ_k T_k(L̃) parts[k], by running the recurrence from the last term back to the first."""
    current, previous = parts[-1], None
    for part in reversed(parts[1:-1]):
        current, previous = _add(_add(propagate(current).mul_(2), part), previous, -1), current
    return _add(_add(propagate(current), parts[0]), previous, -1)


def total(parts: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
    """The sum of `parts`, none of which is changed."""
    first, *rest = [part for part in parts if part is not None]
    return sum(rest, first.to(dtype))


def contiguous_grad(tensor: Tensor) -> Tensor:
    """`tensor`, through a flat view that makes its gradient contiguous.

    Callers of `torch.autograd.grad` expect to `view` a weight's gradient, as with the built-ins.
    """
    return tensor.flatten().view_as(tensor)


def _mix(linear: Linear, sums: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` of propagated features. They may lie outside float16's range, so it is not used."""
    if weight.dtype != torch.float16 and not modes.autocasts_to_float16(sums):
        return linear(sums if sums.dtype == weight.dtype else sums.to(weight.dtype), weight, bias)
    with torch.autocast(sums.device.type, enabled=False):
        return linear(sums, weight.to(sums.dtype), bias)


def _transform_first(x: Tensor, weight: Tensor, surplus: float = 0) -> bool:
    """Whether narrower messages save more than it costs to transform a block's surplus sources."""
    outputs, inputs = weight.shape
    # In dense multiplications, a sparse one costs about 4, and reading a feature about 8.
    return x.layout != torch.strided or 4 * (inputs - outputs) > surplus * inputs * (outputs + 8)


def _add(out: Tensor, term: Tensor | None, sign: int = 1) -> Tensor:
    """`out ± term`, in at least float32. It reuses `out`, as large new buffers are slow."""
    if term is None:
        return out
    if out.dtype not in (torch.float32, torch.float64):
        out = out.float()
    # Under vmap, `term` may have a batch dimension that `out` lacks.
    return out.add(term, alpha=sign) if modes.transformed() else out.add_(term, alpha=sign)
