"""The operators that filters are given on the shortcut in `small.py`, and their gradients."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gcn_ext.core.conventions import Convention
from gcn_ext.core.normalise import Factors, edge_values, normalise
from gcn_ext.core.protocols import Bias, EdgesLike, Scalar, Term, Weight
from gcn_ext.core.spectrum import rescale
from gcn_ext.core.weights import columns_spared
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.numpy_edges import Array
from gcn_ext.kernels.dense.sums import add_terms
from gcn_ext.kernels.sparse.numpy_matrix import NumpyMatrix
from gcn_ext.operator.bound import linear
from gcn_ext.operator.lambda_max import refuse_tiny
from gcn_ext.runtime.autograd import Context, Gradients, is_batched, outside_inference_mode, release
from gcn_ext.runtime.mode import USUAL

if TYPE_CHECKING:
    from gcn_ext.operator.small import SmallGraph


class SmallOperator:
    """The part of `core.protocols.OperatorLike` that `filters.gcn` and `filters.series` use."""

    commutes, traced, per_feature = True, False, False
    listed: tuple[EdgeList, Tensor] | None = None  # the entries in torch, if they were needed

    def __init__(self, graph: "SmallGraph", rule: Convention, lambda_max: float | None) -> None:
        self.edges, self.weight, self.dtype = graph.edges, graph.weight, graph.dtype
        self.rule, self.lambda_max = rule, lambda_max
        self._prepare(graph.sorts)

    def _prepare(self, sorts: bool) -> None:
        entries = self.edges.entries(self._find_factors(self.edges), self.dtype)
        self.matrix = NumpyMatrix(entries, self.edges, sorts)

    def _find_factors(self, edges: EdgesLike) -> Factors:
        factors = normalise(edges, self.weight, self.rule, self.dtype)
        if self.lambda_max is None:
            return factors
        return rescale(factors, refuse_tiny(self.lambda_max, self.dtype))

    def _in_torch(self, src: Array, dst: Array) -> EdgeList:
        """With 64-bit ids, which torch scatters by."""
        ends = torch.from_numpy(src.astype(np.int64)), torch.from_numpy(dst.astype(np.int64))
        edges = self.edges
        return EdgeList(*ends, (edges.num_src, edges.num_dst), edges.kind, edges.has_loops)

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _Product.apply(x, (self, transposed))
        return self.matrix.multiply(x, transposed)

    def per_edge(self, x: Tensor, transposed: bool) -> Tensor:
        if self.listed is None:
            edges, entries = self.edges, self.matrix.entries
            src, dst, values = entries or edges.entries(self._find_factors(edges), self.dtype)
            with outside_inference_mode():
                self.listed = self._in_torch(src, dst), torch.from_numpy(values)
        return self.listed[0].multiply(self.listed[1], x, transposed)

    def step(self, x: Tensor, a: Scalar = 1.0, *terms: Term) -> Tensor:
        # `x` may have batch dimensions, or come from an unusual weight or a module in its place.
        is_usual = type(x) is Tensor and x.ndim == 2 and x.dtype is self.dtype
        out = self.multiply(x) if is_usual else self.per_edge(x.to_dense().to(self.dtype), False)
        return add_terms(out, a, terms, True) if terms or a != 1 else out

    def weight_first(
        self, x: Tensor, weight: Weight, builtin: bool = False, terms: int = 1, steps: float = 1
    ) -> bool:
        if not isinstance(weight, Tensor):
            return builtin
        return columns_spared(weight, terms, steps, self.edges) > 0

    def linear(self, x: Tensor, weight: Weight, bias: Bias = None) -> Tensor:
        return linear(x, weight, bias, USUAL)

    linear_of_sums = linear

    def linear_of_step(self, x: Tensor, weight: Weight, bias: Bias) -> Tensor:
        return linear(self.step(x), weight, bias, USUAL)

    def add(self, out: Tensor, a: Scalar, *terms: Term) -> Tensor:
        return add_terms(out, a, terms, True)


class LearnableOperator(SmallOperator):
    """Its weights need a gradient, so it works in plain torch. Its rule must add no loops."""

    def _prepare(self, sorts: bool) -> None:
        edges = self._in_torch(self.edges.src, self.edges.dst)
        self.listed = edges, edge_values(edges, self._find_factors(edges), self.dtype)

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        return self.per_edge(x, transposed)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, call: tuple[SmallOperator, bool]) -> Tensor:
        ctx.call = call
        return call[0].matrix.multiply(x, call[1])

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        ctx.saved_tensors  # noqa: B018 (it raises torch's own error on a second backward pass)
        M, transposed = release(ctx, "call")
        multiply = M.per_edge if is_batched(grad) else M.multiply  # no kernel can run under vmap
        return multiply(grad, not transposed), None
