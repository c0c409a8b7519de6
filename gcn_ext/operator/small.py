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

_MOST_WEIGHTS = 2  # sets for one graph, as each takes up to 24 bytes per edge


def read_graph(
    ids: tuple[Tensor, ...],
    reverse: bool,
    sizes: tuple[int, int],
    kind: Kind,
    weight: Tensor | None,
    x: Tensor,
    message_width: int | None = None,
) -> "SmallGraph | None":
    """The graph of `ids`, which are one [2, E] tensor or its two rows, if this call is usual.

    The caller has found that its mode is `USUAL`. It gives a `message_width` if its built-in does
    so little that a sort could make it the faster one.
    """
    shape, dtype = (last := ids[-1]).shape, x.dtype
    unsorted = message_width is not None and routes.skips_sort(shape[-1], message_width, weight)
    if not (last.is_cpu and routes.takes_shortcut(shape[-1], sizes, weight, x, unsorted)):
        return None

    def make() -> SmallGraph | None:
        edges = read_edges(ids, reverse, sizes, kind)
        return None if edges is None else SmallGraph(edges, None, dtype, reused=not unsorted)

    key = last.data_ptr(), shape, last.dtype, reverse, sizes, kind, dtype
    # Without a sort, there is too little to keep to be worth a hash.
    graph = make() if unsorted else cache.get(key, ids, (last,), make, USUAL)
    return graph if graph is None or weight is None else graph.with_weight(weight)


class SmallGraph:
    """It tells a layer's convention what a `Graph` would, and keeps the operators made from it."""

    origin, signed = "edge_index", False

    def __init__(
        self, edges: NumpyEdges, weight: Array | Tensor | None, dtype: torch.dtype, reused: bool
    ) -> None:
        self.edges, self.weight, self.dtype, self.reused = edges, weight, dtype, reused
        self.operators: dict[tuple[Convention, float | None], SmallOperator] = {}
        self.weighted: dict[bytes | None, SmallGraph] = {}  # by the hash of their weights

    def with_weight(self, weight: Tensor) -> "SmallGraph | None":
        """These edges with a copy of `weight`, unless it is learnable. None if it is unusual."""
        key = cache.digest(weight) if self.reused else None
        if (found := self.weighted.get(key)) is None:
            if (values := read_usual_weight(weight)) is None:
                return None
            if len(self.weighted) >= _MOST_WEIGHTS:
                self.weighted.pop(list(self.weighted)[0], None)  # noqa: RUF015 (for threads)
                self.operators.clear()
            own = values.copy() if is_constant(weight) else weight
            found = self.weighted[key] = SmallGraph(self.edges, own, self.dtype, self.reused)
        return found

    def operator(self, rule: Convention, lambda_max: float | None = None) -> SmallOperator:
        """M, or with a λ, the scaled Laplacian."""
        if not self.reused:
            kind = LearnableOperator if isinstance(self.weight, Tensor) else SmallOperator
            return kind(self, rule, lambda_max)
        if (found := self.operators.get((rule, lambda_max))) is None:
            if len(self.operators) >= MOST_MATRICES:
                self.operators.clear()
            found = self.operators[rule, lambda_max] = SmallOperator(self, rule, lambda_max)
            cache.note_growth(self.edges.num_src + self.edges.size)
        return found
