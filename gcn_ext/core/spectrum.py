"""The scaled Laplacian L̃ = 2L/λ - I."""

import torch

from gcn_ext.core.conventions import Convention
from gcn_ext.core.normalise import Factors, normalise
from gcn_ext.core.protocols import EdgesLike, Scalar, Values


def scaled_laplacian(
    edges: EdgesLike,
    weight: Values,
    rule: Convention,
    dtype: torch.dtype,
    lambda_max: float,
    check: bool = False,
) -> Factors:
    """L̃ for one λ. At λ = 2, a normalised L's identity cancels, and self-loops stay as edges."""
    if not (lambda_max == 2 and rule.dst_power and rule.loops == "keep"):
        return rescale(normalise(edges, weight, rule, dtype, None, check), lambda_max)
    a, b, fill, loops, _, *rest = rule  # torch 2.7 cannot compile `_replace`
    adjacency = Convention(a, b, fill, loops, False, *rest)  # type: ignore[arg-type]
    M = normalise(edges, weight, adjacency, dtype, None, check)
    return Factors(M.values, -M.dst_divisor, M.src_divisor)


def rescale(L: Factors, lambda_max: Scalar) -> Factors:
    """L̃ = 2L/λ - I, with one λ for all nodes or one for each."""
    half = lambda_max / 2
    if isinstance(half, float):
        dst = L.dst_divisor if half == 1 else L.dst_divisor * half
    elif isinstance(L.dst_divisor, float):
        dst = L.dst_divisor * half
    else:  # a zero degree has an infinite divisor, which would make the gradient of λ NaN
        infinite = L.dst_divisor.isinf()
        dst = torch.where(infinite, L.dst_divisor, L.dst_divisor.masked_fill(infinite, 1) * half)
    return Factors(L.values, dst, L.src_divisor, (L.diagonal - half) / half)


def default_lambda_is_two(rule: Convention, signed: bool) -> bool:
    """If not, it is twice L's largest entry. A `signed` graph may have negative weights."""
    return bool(rule.dst_power or rule.src_power) and not (rule.lambda_by_entries and signed)
