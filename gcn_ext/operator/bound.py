"""An operator for the length of one call, in which the mode and the dtype are known."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gcn_ext.core.conventions import MONOMIAL, UNNORMALISED
from gcn_ext.core.protocols import Basis, Bias, Coefficients, Scalar, Term, Weight
from gcn_ext.core.scatter import as_dense, sum_dtype
from gcn_ext.core.weights import columns_spared
from gcn_ext.graph import cache, features
from gcn_ext.graph.graph import Graph
from gcn_ext.graph.weights import is_constant
from gcn_ext.kernels.buffers import is_large
from gcn_ext.kernels.dense import linear as dense_linear
from gcn_ext.kernels.dense.sums import add_terms
from gcn_ext.kernels.sparse.backend import Backend
from gcn_ext.operator import custom_ops, edge_dropout, polynomial, recompute
from gcn_ext.operator.assemble import Recipe, prepare
from gcn_ext.operator.matrix import Matrix
from gcn_ext.operator.routes import Route, choose_route
from gcn_ext.runtime.autocast import autocast_dtype, full_precision
from gcn_ext.runtime.mode import PLAIN_TENSORS, Mode

_PLAIN_BELOW = 2**22  # multiplications; with fewer, `F.linear` is as fast as any other means


class Builtin(NamedTuple):
    """What an operator needs to know of the built-in layer that ours replaces, if there is one."""

    backend: Callable[[torch.device, Mode], Backend] | None = None  # gives its framework's kernels
    fuses: bool = False  # whether it makes no messages either
    # Whether it saves its input for the backward pass. If not, a caller may write to that input,
    # as in `h += layer(h, ...)`, so we save it only if we must.
    saves_x: bool = False
    lean: bool = False  # whether it does little else than pass messages once


NO_BUILTIN = Builtin()


class BaseOperator:
    """The methods of `core.protocols.OperatorLike` that need no graph."""

    commutes = True
    mode: Mode

    def linear(self, x: Tensor, weight: Weight, bias: Bias = None) -> Tensor:
        return linear(x, weight, bias, self.mode)

    def linear_of_sums(self, sums: Tensor, weight: Weight, bias: Bias = None) -> Tensor:
        if isinstance(weight, Tensor):
            if (dtype := weight.dtype) is torch.float16 or autocast_dtype(sums) is torch.float16:
                with torch.autocast(sums.device.type, enabled=False):
                    return linear(sums, weight.to(sums.dtype), bias, self.mode)
            sums = sums if sums.dtype is dtype else sums.to(dtype)
        return linear(sums, weight, bias, self.mode)

    def cat(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        return _cat(parts[0], parts[1:], dim)

    def add(self, out: Tensor, a: Scalar, *terms: Term) -> Tensor:
        return add_terms(out, a, terms, self.mode.eager)

    def _needs_weight_first(self, x: Tensor) -> bool:
        """Whether a GPU's tensor cores would multiply in float16, whose range sums may pass."""
        return self.mode.gpu and autocast_dtype(x) == torch.float16


class BoundOperator(BaseOperator):
    """What a filter is given: `core.protocols.OperatorLike`, which says what each method means.

    A layer makes one at each call, and an `Operator` at each product. It checks no argument.

    Args:
        graph: The graph for this call.
        recipe: How its matrix is made.
        dtype: That of the features. The matrix has at least float32.
        mode: The call's mode.
        builtin: The layer that the caller replaces.
        matrix: The matrix, if the caller has it already.
        transposed: Whether to multiply by its transpose.
    """

    observer: Route | None = None  # a route that shows each message to hooks or to an explainer

    def __init__(
        self,
        graph: Graph,
        recipe: Recipe,
        dtype: torch.dtype,
        mode: Mode,
        builtin: Builtin | None = None,
        matrix: Matrix | None = None,
        transposed: bool = False,
    ) -> None:
        self.graph, self.edges, self.recipe, self.mode = graph, graph.edges, recipe, mode
        # torch 2.7 cannot compile a named tuple as an argument's default.
        self.builtin = NO_BUILTIN if builtin is None else builtin
        self.dtype, self.traced, self.transposed = sum_dtype(dtype), mode.traced, transposed
        # Compiled code may leave it to a custom operator, which prepares it outside the trace.
        if matrix is None and not mode.compiled:
            matrix = prepare(graph, recipe, self.dtype, mode)
        self.matrix = matrix

    def prepared(self) -> Matrix:
        if self.matrix is None:
            self.matrix = prepare(self.graph, self.recipe, self.dtype, self.mode)
        return self.matrix

    def replace(self, matrix: Matrix | None, transposed: bool, mode: Mode) -> "BoundOperator":
        other = BoundOperator(
            self.graph, self.recipe, self.dtype, mode, self.builtin, matrix, transposed
        )
        other.commutes, other.observer = self.commutes, self.observer
        return other

    def transpose(self, mode: Mode) -> "BoundOperator":
        return self.replace(self.matrix, not self.transposed, mode)

    def is_constant(self) -> bool:
        """Whether the matrix is made of plain tensors, into which no gradient flows."""
        numbers = self.graph.weight, self.recipe.degree, self.recipe.lambda_max
        tensors = [t for t in numbers if isinstance(t, Tensor)]
        return all(type(t) in PLAIN_TENSORS and not t.requires_grad for t in tensors)

    @property
    def per_sample(self) -> bool:
        return self.graph.weight is not None and self.graph.weight.ndim > 2

    @property
    def per_feature(self) -> bool:
        return self.graph.weight is not None and self.graph.per_feature

    def step(self, x: Tensor, a: Scalar = 1.0, *terms: Term) -> Tensor:
        if x.layout != torch.strided or x.dtype is not self.dtype:
            x = as_dense(x).to(self.dtype)
        if self.transposed:
            out = self.edges.return_boundary(choose_route(self, x)(self, x))
        else:  # by the `intent`, a shard's ranks find out if only some of them have hooks
            x = self.edges.fetch_boundary(x, intent=self.commutes)
            out = choose_route(self, x)(self, x)
        return add_terms(out, a, terms, self.mode.eager) if terms or a != 1 else out

    def polynomial(self, x: Tensor, coefficients: Coefficients, basis: Basis) -> Tensor:
        return polynomial.apply(self, x, coefficients, basis)

    def cached_polynomial(self, x: Tensor, coefficients: list[float]) -> Tensor | None:
        matrix, mode = self.matrix, self.mode
        if matrix is None or not (matrix.reused and mode.caches and is_constant(x)):
            return None
        if x.layout != torch.strided or not self.edges.decides_alone:
            return None
        key = "propagated", id(matrix), *coefficients, cache.place(x, mode)
        propagate = functools.partial(self.polynomial, x.detach(), coefficients, MONOMIAL)
        return cache.get(key, (x,), (matrix, x), propagate, mode)

    def with_dropout(self, dropout: Callable[[Tensor], Tensor]) -> "BoundOperator":
        left = edge_dropout.apply_as_builtin(dropout, self.prepared(), self.recipe.rule, self.mode)
        return self.replace(left, self.transposed, self.mode)

    def weight_first(
        self, x: Tensor, weight: Weight, builtin: bool = False, terms: int = 1, steps: float = 1
    ) -> bool:
        """On a shard it depends on the widths alone, so that all ranks agree."""
        if not self.commutes or not isinstance(weight, Tensor):
            return builtin
        edges = self.edges
        if self.per_feature:  # which fit the narrower side
            return columns_spared(weight, terms, steps, None) > 0
        if edges.kind != "square" and x.layout != torch.strided:
            return True
        by_size = self.mode.eager and edges.decides_alone
        saved = columns_spared(weight, terms, steps, edges if by_size else None)
        # Going first, the weight's gradient needs `x`, which the activation before this layer keeps
        # anyway. Going second, it needs M x as well. Compiled code also runs faster in this order.
        if saved == 0 and self.builtin.saves_x and x.requires_grad and edges.decides_alone:
            if self.mode.compiled or (self.mode.eager and is_large(x)):
                return True
        return saved > 0 or self._needs_weight_first(x)

    def linear_of_step(self, x: Tensor, weight: Weight, bias: Bias) -> Tensor:
        may_pay = self.builtin.saves_x and self.mode.eager and is_large(x)
        if may_pay and recompute.applies(self, x, weight):
            return recompute.LinearOfStep.apply(x, weight, bias, self)
        return self.linear_of_sums(self.step(x), weight, bias)


@full_precision
def _cat(first: Tensor, rest: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([first, *rest], dim)


def linear(x: Tensor, weight: Weight, bias: Bias, mode: Mode) -> Tensor:
    """X Wᵀ + b, as a new tensor. Features that are mostly zeros are multiplied as a graph is."""
    if not isinstance(weight, Tensor):  # the copy is because a hook may have kept the result
        return add_terms(weight(x).clone(), 1.0, [(1.0, bias)], mode.eager)
    if bias is not None and bias.dtype != weight.dtype:
        bias = bias.to(weight.dtype)
    if not mode.eager:
        if mode.compiled and custom_ops.takes_linear(x, weight, bias, mode):
            return torch.ops.gcn_ext.linear(x, weight, bias)
        return F.linear(as_dense(x), weight, bias)
    if (is_dense := x.layout is torch.strided) and x.ndim == 2:
        if (rows := x.shape[0]) < dense_linear.COPY_FROM and rows * weight.numel() < _PLAIN_BELOW:
            return F.linear(x, weight, bias)
    if not is_dense or x.numel() >= features.SEARCH_FROM:
        if (graph := features.for_product(x, weight, mode)) is not None:
            X = BoundOperator(graph, Recipe(UNNORMALISED), x.dtype, mode)
            return X.step(dense_linear.transposed(weight), 1.0, (1.0, bias))
    return dense_linear.linear(x, weight, bias, mode.gpu)
