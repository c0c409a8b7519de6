"""A shortcut for the usual call on a small graph, whose time would otherwise go into Python.

It has the same normalisation, filters, cache and kernel as any call, but makes no `Graph`, `Matrix`
or `BoundOperator`. `routes.takes_shortcut` says which calls are usual. Bad ids and weights are
declined too, so that all errors come from the general way.
"""

import torch
from torch import Tensor

from gcn_ext.core.conventions import Convention
from gcn_ext.core.normalise import normalise
from gcn_ext.core.protocols import Bias, Kind, Scalar, Term, Weight
from gcn_ext.core.spectrum import rescale
from gcn_ext.core.weights import columns_spared
from gcn_ext.graph import cache
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.numpy_edges import (
    Array,
    Entries,
    NumpyEdges,
    read_edges,
)
from gcn_ext.graph.weights import read_usual_weight
from gcn_ext.kernels.dense.sums import add_terms
from gcn_ext.kernels.sparse.numpy_matrix import NumpyMatrix
from gcn_ext.operator import routes
from gcn_ext.operator.assemble import MOST_MATRICES
from gcn_ext.operator.bound import linear
from gcn_ext.operator.lambda_max import refuse_tiny
from gcn_ext.runtime.autograd import Context, Gradients, is_batched, outside_inference_mode, release
from gcn_ext.runtime.mode import USUAL


def read_graph(
    ids: tuple[Tensor, ...],
    reverse: bool,
    sizes: tuple[int, int],
    kind: Kind,
    weight: Tensor | None,
    x: Tensor,
) -> "SmallGraph | None":
    """The graph of `ids`, which are one [2, E] tensor or its two rows, if this call is usual.

    The caller has found that its mode is `USUAL`.
    """
    last, dtype = ids[-1], x.dtype
    if not (last.is_cpu and routes.takes_shortcut((shape := last.shape)[-1], sizes, weight, x)):
        return None
    tensors = ids if weight is None else (weight, *ids)

    def make() -> SmallGraph | None:
        if (edges := read_edges(ids, reverse, sizes, kind)) is None:
            return None
        if weight is None:
            return SmallGraph(edges, None, dtype)
        values = read_usual_weight(weight)
        return None if values is None else SmallGraph(edges, values.copy(), dtype)

    # The key holds no address of the weights, so a graph keeps only its latest.
    key = last.data_ptr(), shape, last.dtype, reverse, sizes, kind, dtype, weight is None
    return cache.get(key, tensors, (last,), make, USUAL)


class SmallGraph:
    """It tells a layer's convention what a `Graph` would, and keeps the operators made from it."""

    origin, signed = "edge_index", False

    def __init__(self, edges: NumpyEdges, weight: Array | None, dtype: torch.dtype) -> None:
        self.edges, self.weight, self.dtype = edges, weight, dtype
        self.operators: dict[tuple[Convention, float | None], SmallOperator] = {}

    def operator(self, rule: Convention, lambda_max: float | None = None) -> "SmallOperator":
        """M, or with a λ, the scaled Laplacian."""
        if (found := self.operators.get((rule, lambda_max))) is None:
            if len(self.operators) >= MOST_MATRICES:
                self.operators.clear()
            found = self.operators[rule, lambda_max] = SmallOperator(self, rule, lambda_max)
            cache.note_growth(self.edges.num_src + self.edges.size)
        return found


class SmallOperator:
    """The part of `core.protocols.OperatorLike` that `filters.gcn` and `filters.series` use."""

    commutes, traced, per_feature = True, False, False
    listed: tuple[EdgeList, Tensor] | None = None  # the entries in torch, if they were needed

    def __init__(self, graph: SmallGraph, rule: Convention, lambda_max: float | None) -> None:
        self.edges, self.weight, self.dtype = graph.edges, graph.weight, graph.dtype
        self.rule, self.lambda_max = rule, lambda_max
        self.matrix = NumpyMatrix(self._find_entries(), self.edges)

    def _find_entries(self) -> Entries:
        edges, dtype = self.edges, self.dtype
        factors = normalise(edges, self.weight, self.rule, dtype)
        if self.lambda_max is not None:
            factors = rescale(factors, refuse_tiny(self.lambda_max, dtype))
        return edges.entries(factors, dtype)

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _SmallProduct.apply(x, (self, transposed))
        return self.matrix.multiply(x, transposed)

    def per_edge(self, x: Tensor, transposed: bool) -> Tensor:
        if self.listed is None:
            with outside_inference_mode():
                src, dst, values = map(
                    torch.from_numpy, self.matrix.entries or self._find_entries()
                )
                sizes = self.edges.num_src, self.edges.num_dst
                self.listed = EdgeList(src.long(), dst.long(), sizes, self.edges.kind), values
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


class _SmallProduct(torch.autograd.Function):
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
