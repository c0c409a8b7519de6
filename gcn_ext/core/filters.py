"""Graph filters, as formulas over an operator M. Features are [..., N, F], and weights [out, in].

M commutes with a weight, so each filter propagates on the cheaper side of it. Where a hook sees the
messages, each keeps to the order of the built-in layer.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gcn_ext.core.conventions import MONOMIAL
from gcn_ext.core.protocols import Basis, Bias, Coefficients, OperatorLike, Scalar, Weight
from gcn_ext.core.scatter import as_dense
from gcn_ext.core.weights import Weights, each_linear, sum_of_linears


def gcn(M: OperatorLike, x: Tensor, weight: Weight | None, bias: Bias) -> Tensor:
    """M X W + b."""
    if weight is None:
        return M.step(x, 1.0, (1.0, bias))
    if M.weight_first(x, weight, builtin=True):
        return M.step(M.linear(x, weight), 1.0, (1.0, bias))
    return M.linear_of_step(x, weight, bias)


def terms(M: OperatorLike, x: Tensor, count: int, basis: Basis) -> Iterator[Tensor]:
    """P_k(M) X for k < count, where P₀ = I and P_{k+1} = (a M + b) P_k + c P_{k-1}."""
    current, previous = as_dense(x), None
    yield current
    for k in range(count - 1):
        a, b, c = basis(k)
        current, previous = M.step(current, a, (c, previous), (b, current)), current
        yield current


def clenshaw(M: OperatorLike, parts: Sequence[tuple[Scalar, Tensor]], basis: Basis) -> Tensor:
    """Σ_k P_k(M) c_k y_k over the pairs (c_k, y_k), by running the recurrence backwards."""
    scale, y = parts[-1]
    current = y if isinstance(scale, float) and scale == 1 and parts[1:] else scale * y
    previous = None
    for k in reversed(range(len(parts) - 1)):
        (a, b, _), c = basis(k), basis(k + 1)[2]
        current, previous = M.step(current, a, (c, previous), (b, current), parts[k]), current
    return current


def series(
    M: OperatorLike, x: Tensor, weights: Weights, count: int, bias: Bias, basis: Basis
) -> Tensor:
    """Σ_k P_k(M) X W_k + b for k < count."""
    first, side_by_side = (weights[0], 1) if isinstance(weights, list) else (weights, count)
    if count == 1:
        return M.linear(x, first, bias)
    if M.weight_first(x, first, terms=side_by_side):
        parts = [(1.0, part) for part in each_linear(M, x, weights, count)]
        return M.add(clenshaw(M, parts, basis), 1.0, (1.0, bias))
    return sum_of_linears(M, list(terms(M, x, count, basis)), weights, bias)


def polynomial(
    M: OperatorLike, x: Tensor, coefficients: Coefficients, basis: Basis = MONOMIAL
) -> Tensor:
    """Σ_k c_k P_k(M) X."""
    if M.commutes:
        return M.polynomial(as_dense(x), coefficients, basis)
    parts = zip(coefficients, terms(M, x, len(coefficients), basis))
    return functools.reduce(torch.add, (c * term for c, term in parts))
