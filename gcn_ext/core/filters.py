"""Graph filters, as formulas over an operator M. Features are [..., N, F], and weights [out, in].

M commutes with a weight, so each filter propagates on the cheaper side of it. Where someone watches
the messages, each keeps to the order of the built-in layer.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gcn_ext.core.conventions import BASES, Basis
from gcn_ext.core.operator import Operator
from gcn_ext.kernels import polynomial as one_node
from gcn_ext.kernels.costs import transform_first
from gcn_ext.kernels.linear import Weight, combine, linear, mix, mix_each, transform_each

MONOMIAL, CHEBYSHEV = BASES["monomial"], BASES["chebyshev"]
Bias = Tensor | None


def gcn(M: Operator, x: Tensor, weight: Weight | None, bias: Bias) -> Tensor:
    """M X W + b."""
    if weight is None:
        return M.step(x, 1.0, (1.0, bias))
    if transform_first(M, x, weight, usual=True):
        return M.step(linear(x, weight), 1.0, (1.0, bias))
    return mix(M.step(x), weight, bias)


def terms(M: Operator, x: Tensor, count: int, basis: Basis) -> Iterator[Tensor]:
    """P_k(M) X for k < count, where P₀ = I and P_{k+1} = (a M + b) P_k + c P_{k-1}."""
    current, previous = x.to_dense(), None
    yield current
    for k in range(count - 1):
        a, b, c = basis(k)
        current, previous = M.step(current, a, (c, previous), (b, current)), current
        yield current


def clenshaw(M: Operator, parts: Sequence[tuple[Any, Tensor]], basis: Basis) -> Tensor:
    """Σ_k P_k(M) c_k y_k over the pairs (c_k, y_k), by running the recurrence backwards."""
    scale, y = parts[-1]
    current = y if isinstance(scale, float) and scale == 1 and parts[1:] else scale * y
    previous = None
    for k in reversed(range(len(parts) - 1)):
        (a, b, _), c = basis(k), basis(k + 1)[2]
        current, previous = M.step(current, a, (c, previous), (b, current), parts[k]), current
    return current


def series(M: Operator, x: Tensor, weights: Any, count: int, bias: Bias, basis: Basis) -> Tensor:
    """Σ_k P_k(M) X W_k + b. `weights` is a list, or one for all the terms side by side."""
    joined = not isinstance(weights, (list, tuple))
    first = weights if joined else weights[0]
    if count == 1:
        return linear(x, first, bias)
    if transform_first(M, x, first, terms=count if joined else 1):
        parts = transform_each(x, weights.chunk(count, 1) if joined else weights)
        return combine(clenshaw(M, [(1.0, part) for part in parts], basis), 1.0, [(1.0, bias)])
    return mix_each(list(terms(M, x, count, basis)), weights, bias)


def polynomial(M: Operator, x: Tensor, coefficients: Any, basis: Basis = MONOMIAL) -> Tensor:
    """Σ_k c_k P_k(M) X."""
    x = x.to_dense()
    if not M.commutes:
        parts = zip(coefficients, terms(M, x, len(coefficients), basis))
        return functools.reduce(torch.add, (c * term for c, term in parts))

    def total(M: Operator, x: Tensor, coefficients: Any) -> Tensor:
        x = x.float() if x.itemsize < 4 else x
        return clenshaw(M, [(c, x) for c in coefficients], basis)

    return one_node.apply(M, x, coefficients, total, functools.partial(terms, basis=basis))
