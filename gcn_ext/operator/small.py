"""A shortcut for the usual call on a small graph, or on narrow features.

Its time would otherwise go into Python, or into a sort. It has the same normalisation, filters and
cache as any call, but makes no `Graph`, `Matrix` or `BoundOperator`. `routes.takes_shortcut` says
which calls are usual. Bad ids and weights are declined too, so that all errors come from the
general way.
"""

import torch
from torch import Tensor

from gcn_ext.core.conventions import Convention
from gcn_ext.core.protocols import Kind
from gcn_ext.graph import cache
from gcn_ext.graph.numpy_edges import Array, NumpyEdges, read_edges
from gcn_ext.graph.weights import is_constant, read_usual_weight
from gcn_ext.operator import routes
from gcn_ext.operator.assemble import MOST_MATRICES
from gcn_ext.operator.small_operator import LearnableOperator, SmallOperator
from gcn_ext.runtime.mode import USUAL

_MOST_WEIGHTS = 2  # sets for one graph; with one matrix, each takes up to 24 bytes per edge


def read_graph(
    ids: tuple[Tensor, ...],
    reverse: bool,
    sizes: tuple[int, int],
    kind: Kind,
    weight: Tensor | None,
    x: Tensor,
    lean_width: int | None = None,
) -> "SmallGraph | None":
    """The graph of `ids`, which are one [2, E] tensor or its two rows, if this call is usual.

    The caller has found that its mode is `USUAL`.
    """
    shape, dtype = (last := ids[-1]).shape, x.dtype
    if not (last.is_cpu and routes.takes_shortcut(shape[-1], sizes, weight, x, lean_width)):
        return None
    sorts = routes.needs_sort(lean_width)

    def make(learnable: Tensor | None = None) -> SmallGraph | None:
        edges = read_edges(ids, reverse, sizes, kind)
        return None if edges is None else SmallGraph(edges, learnable, dtype, sorts)

    if weight is not None and not is_constant(weight):  # too little could be kept to repay a hash
        return None if read_usual_weight(weight) is None else make(weight)
    key = last.data_ptr(), shape, last.dtype, reverse, sizes, kind, dtype, sorts
    graph = cache.get(key, ids, (last,), make, USUAL)
    return graph if graph is None or weight is None else graph.with_weight(weight)


class SmallGraph:
    """It tells a layer's convention what a `Graph` would, and keeps what is made from it."""

    origin, signed = "edge_index", False

    def __init__(
        self, edges: NumpyEdges, weight: Array | Tensor | None, dtype: torch.dtype, sorts: bool
    ) -> None:
        self.edges, self.dtype, self.sorts = edges, dtype, sorts
        self.weight = weight  # a checked copy, or a tensor that needs a gradient
        self.operators: dict[tuple[Convention, float | None], SmallOperator] = {}
        self.weighted: dict[bytes, SmallGraph] = {}  # by the hash of their weights

    def with_weight(self, weight: Tensor) -> "SmallGraph | None":
        """These edges with constant weights, or None if those are unusual."""
        if (found := self.weighted.get(key := cache.digest(weight))) is None:
            if (values := read_usual_weight(weight)) is None:
                return None
            found = self.weighted[key] = SmallGraph(
                self.edges, values.copy(), self.dtype, self.sorts
            )
            if cache.keep_newest(self.weighted, _MOST_WEIGHTS):
                self.operators.clear()  # those without weights are older still
        return found

    def operator(self, rule: Convention, lambda_max: float | None = None) -> SmallOperator:
        """M, or with a λ, the scaled Laplacian."""
        if (found := self.operators.get((rule, lambda_max))) is None:
            if isinstance(self.weight, Tensor):
                return LearnableOperator(self, rule, lambda_max)
            found = self.operators[rule, lambda_max] = SmallOperator(self, rule, lambda_max)
            cache.keep_newest(self.operators, MOST_MATRICES)
            cache.note_growth(self.edges.num_src + self.edges.size)
        return found
