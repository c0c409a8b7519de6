"""A shortcut for the usual call on a small graph, or on narrow features.

Its time would otherwise go into Python, or into a sort. It has the same normalisation, filters and
cache as any call, but makes no `Graph` or `BoundOperator`. `routes.choose_shortcut` says which
calls are usual. It checks what the general way would, and gives the same errors.
"""

import torch
from torch import Tensor

from gcn_ext.core.conventions import Convention
from gcn_ext.core.protocols import Kind
from gcn_ext.core.scatter import sum_dtype
from gcn_ext.graph import cache
from gcn_ext.graph.deferred import DeferredChecks, any_unequal
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.ids import Form, Ids, borrow, copy
from gcn_ext.graph.numpy_edges import Array, NumpyEdges, read_edges, read_ids
from gcn_ext.graph.weights import is_constant, read_usual_weight, usual_weight_check
from gcn_ext.operator.assemble import MOST_MATRICES
from gcn_ext.operator.routes import Shortcut, choose_shortcut
from gcn_ext.operator.small_operator import NumpyOperator, PerEdgeOperator, SmallOperator
from gcn_ext.runtime.autograd import outside_inference_mode
from gcn_ext.runtime.mode import Mode

_MOST_WEIGHTS = 2  # sets for one graph; with one matrix, each takes up to 24 bytes per edge


def read_graph(
    ids: tuple[Tensor, ...],
    form: Form,
    sizes: tuple[int, int],
    kind: Kind,
    weight: Tensor | None,
    x: Tensor,
    mode: Mode,
    lean_width: int | None = None,
) -> "SmallGraph | None":
    """The graph of `ids`, which are one [2, E] tensor or its two rows, if this call is usual."""
    if (route := choose_shortcut(ids[-1], sizes, weight, x, mode, lean_width)) is None:
        return None
    reverse, dtype = form == "dst_src", sum_dtype(x.dtype)
    if mode.gpu:
        return _read_on_gpu(Ids(ids, form, sizes, kind), weight, dtype, mode)
    if route == "per_edge" and weight is not None:
        weight = weight if weight.dtype is dtype else weight.to(dtype)
        if read_usual_weight(weight) is None or read_ids(ids, reverse, sizes) is None:
            return None
        # Too little could be kept to repay a hash, so this copy serves one call.
        copied, mode = Ids(tuple(map(torch.clone, ids)), form, sizes, kind), mode.unchecked()
        return SmallGraph(borrow(copied, mode), weight, dtype, route, mode)

    def make() -> SmallGraph | None:
        edges = read_edges(ids, reverse, sizes, kind)
        return None if edges is None else SmallGraph(edges, None, dtype, route, mode)

    key = cache.place(ids[-1], mode), form, sizes, kind, dtype, route
    graph = cache.get(key, ids, ids[-1:], make, mode)
    return graph if graph is None or weight is None else graph.with_weight(weight)


def _read_on_gpu(
    ids: Ids, weight: Tensor | None, dtype: torch.dtype, mode: Mode
) -> "SmallGraph | None":
    """If the mode allows, it waits once: to check the ids and weights, or to see them unchanged."""
    if not mode.readable:
        values = weight if weight is None or weight.dtype is dtype else weight.to(dtype)
        return SmallGraph(borrow(ids, mode), values, dtype, "per_edge", mode)
    is_learnable = weight is not None and not is_constant(weight)

    def make() -> SmallGraph | None:
        if weight is None:
            return SmallGraph(copy(ids, mode, None), None, dtype, "per_edge", mode)
        edges = copy(ids, mode, deferred := DeferredChecks())
        values = weight.to(dtype) if is_learnable else weight.detach().to(dtype, copy=True)
        is_unusual = any_unequal([*deferred.checks, usual_weight_check(values)])
        # The weights of self-loops take a dozen operations, so the same wait tells if any exist.
        failed, edges.has_loops = torch.stack([is_unusual, (edges.src == edges.dst).any()]).tolist()
        return None if failed else SmallGraph(edges, values, dtype, "per_edge", mode)

    if is_learnable:
        return make()
    owners = ids.tensors[-1:] if weight is None else (ids.tensors[-1], weight)
    # A GPU sums weights in any order, so degrees from before deterministic mode will not do in it.
    key = *(cache.place(t, mode) for t in owners), ids[1:], dtype, mode.ordered
    return cache.get(key, (*ids.tensors[:-1], *owners), owners, make, mode)


class SmallGraph:
    """It tells a layer's convention what a `Graph` would, and keeps what is made from it."""

    origin, signed = "edge_index", False

    def __init__(
        self,
        edges: NumpyEdges | EdgeList,
        weight: Array | Tensor | None,
        dtype: torch.dtype,
        route: Shortcut,
        mode: Mode,
    ) -> None:
        self.edges, self.dtype, self.route, self.mode = edges, dtype, route, mode
        self.weight = weight  # a checked copy, or for one call the caller's own tensor
        self.operators: dict[tuple[Convention, float | None], SmallOperator] = {}
        self.weighted: dict[tuple[bytes, torch.dtype], SmallGraph] = {}  # by their weights' hash

    def with_weight(self, weight: Tensor) -> "SmallGraph | None":
        """These edges with constant weights, or None if those are unusual."""
        if (found := self.weighted.get(key := (cache.digest(weight), weight.dtype))) is None:
            weight = weight if weight.dtype is self.dtype else weight.to(self.dtype)
            if (values := read_usual_weight(weight)) is None:
                return None
            found = self.weighted[key] = SmallGraph(
                self.edges, values.copy(), self.dtype, self.route, self.mode
            )
            if cache.keep_newest(self.weighted, _MOST_WEIGHTS):
                self.operators.clear()  # those without weights are older still
        return found

    def operator(self, rule: Convention, lambda_max: float | None = None) -> SmallOperator:
        """M, or with a λ, the scaled Laplacian."""
        if (found := self.operators.get((rule, lambda_max))) is None:
            if self.route != "per_edge":
                found = NumpyOperator(self, rule, lambda_max)
            elif not self.mode.caches:
                return PerEdgeOperator(self, rule, lambda_max)
            else:
                with outside_inference_mode():
                    found = PerEdgeOperator(self, rule, lambda_max)
            self.operators[rule, lambda_max] = found
            cache.keep_newest(self.operators, MOST_MATRICES)
            cache.note_growth(self.edges.num_src + self.edges.size)
        return found
