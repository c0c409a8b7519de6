"""Products with several weight matrices at once, each arranged to read its input least."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from gcn_ext.core.protocols import Bias, EdgesLike, OperatorLike, Scalar, Weight

# One weight for each term of a filter, or a single one for all the terms side by side.
Weights = list[Weight] | Weight

_CONCATENATE_BELOW = 2**16  # numbers in a term; so few cost less to copy than to multiply apart


def columns_spared(weight: Tensor, terms: int, steps: float, edges: EdgesLike | None) -> float:
    """What `OperatorLike.weight_first` saves, in columns of a sparse product."""
    outputs, inputs = weight.shape
    spared = inputs // terms - steps * outputs
    if edges is not None and terms > 1:  # going first, a weight of several terms is copied apart
        spared -= 2 * outputs * inputs / terms / max(edges.size, 1)
    if edges is None or edges.kind == "square":
        return spared
    # Going first, the weight is also applied to a block's surplus sources. In units of a dense
    # multiplication, a sparse one costs about 4, and reading a feature about 8.
    surplus = max(edges.num_src - edges.num_dst, 0) / max(edges.size, 1)
    return spared - surplus * inputs * (outputs + 8) / 4


def each_linear(M: OperatorLike, x: Tensor, weights: Weights, count: int) -> Sequence[Tensor]:
    """X W_kᵀ for each of `count` weights, which must be tensors."""
    parts = weights.chunk(count, 1) if isinstance(weights, Tensor) else cast(list[Tensor], weights)
    if _outweighs(M, parts[0], x):
        return [M.linear(x, part) for part in parts]
    return M.linear(x, M.cat(parts, 0)).chunk(count, -1)


def sum_of_linears(M: OperatorLike, terms: list[Tensor], weights: Weights, bias: Bias) -> Tensor:
    """Σ_k terms[k] W_kᵀ + b, where all terms but the first are propagated features."""
    first = weights[0] if isinstance(weights, list) else weights
    # One product with the concatenated terms is cheaper if they are small, or narrower than it.
    concatenates = isinstance(first, Tensor) and (
        terms[0].size(-1) < first.size(0)
        or (not M.traced and terms[0].numel() < _CONCATENATE_BELOW)
    )
    if isinstance(weights, Tensor) and not concatenates:
        weights = list(weights.chunk(len(terms), 1))
    elif isinstance(weights, list) and concatenates and not _outweighs(M, first, terms[0]):
        weights = M.cat([contiguous_grad(w) for w in cast(list[Tensor], weights)], 1)
    if not isinstance(weights, list):
        return M.linear_of_sums(M.cat(terms, -1), weights, bias)
    out = M.linear(terms[0], weights[0], bias)
    for term, weight in zip(terms[1:], weights[1:]):
        out = M.add(out, 1.0, (1.0, M.linear_of_sums(term, weight)))
    return out


def _outweighs(M: OperatorLike, weight: Weight, x: Tensor) -> bool:
    """Whether copying weights into one would cost more than multiplying `x` by each apart."""
    size = weight.numel() if isinstance(weight, Tensor) else 0
    return not M.traced and size >= _CONCATENATE_BELOW and size > x.numel()


def identity_mapping(
    M: OperatorLike, sums: Tensor, weight: Tensor, beta: Scalar, bias: Bias = None
) -> Tensor:
    """GCNII's `sums @ ((1 - β) I + β W) + b`. Making that matrix pays only for many rows."""
    few = not M.traced and sums.size(-2) < 2 * len(weight)
    if few or not isinstance(beta, float) or weight.itemsize < 4:
        return M.add(M.linear_of_sums(sums, weight.T), beta, (1 - beta, sums), (1.0, bias))
    identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    return M.linear_of_sums(sums, identity.lerp(weight, beta).T, bias)


def contiguous_grad(tensor: Tensor) -> Tensor:
    """`tensor`, through a flat view that makes its gradient contiguous.

    Callers of `torch.autograd.grad` expect to `view` a weight's gradient, as with the built-ins.
    """
    return tensor.flatten().view_as(tensor) if tensor.requires_grad else tensor
