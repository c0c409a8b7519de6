"""Checked edges with their weights, and what has been prepared from them."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import gcn_ext
from gcn_ext import checks
from gcn_ext.core.protocols import Kind
from gcn_ext.graph import cache, dgl_graphs, matrices, validation, weights
from gcn_ext.graph import ids as reading
from gcn_ext.graph.deferred import DeferredChecks
from gcn_ext.graph.dense_edges import SPARSE_BELOW, DenseEdges
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.edges import Edges
from gcn_ext.graph.ids import Ids, Origin
from gcn_ext.graph.weights import Followed, WeightLayout, follow, is_constant
from gcn_ext.runtime.autograd import Memo, outside_inference_mode, remember
from gcn_ext.runtime.entry import HasEdges, entry
from gcn_ext.runtime.mode import PLAIN_TENSORS, Mode, find_mode

if TYPE_CHECKING:  # `operator/` is built on this folder, so two methods reach it through `gcn_ext`
    from gcn_ext.operator.lambda_max import LambdaMax
    from gcn_ext.operator.operator import Operator

_BYTES_PER_EDGE = 60  # for a graph and its earlier sets of weights; the latest set comes on top

# The graphs that users hold, by the addresses of their tensors, which never change.
# Compiled code sees only those tensors, and finds the graph here without reading them.
_held: "weakref.WeakValueDictionary[Hashable, Graph]" = weakref.WeakValueDictionary()


class Graph(HasEdges):
    """A checked snapshot of a graph, which every layer takes in place of its framework's own.

    Later writes to the caller's tensors do not reach it, so it keeps what it has prepared, and
    using it hashes nothing. The exception is weights that are a `Parameter` or require a gradient,
    which it reads afresh at each use. Making it again from unchanged tensors costs only a content
    check. Its undocumented attributes are shared with other graphs, and must not be written to.

    Args:
        edge_index: Sources and destinations, [2, E].
        edge_weight: [E], or [B, E] for weights of each sample's own.
        num_nodes: By default, the length of `batch`, or else the size that an `EdgeIndex` knows,
            or else the largest id plus one. A pair, (sources, destinations), means two sets.
        batch: The graph of each node, so that each graph has its own λ.
    """

    __module__ = "gcn_ext"

    # This class has three uses. The cache keeps a reusable graph for each input that it has seen.
    # A user holds a copy of one, which shares all that it has. And a graph with learnable weights,
    # or one in a trace, serves a single call.
    edges: Edges
    weight: Tensor | None
    batch: Tensor | None
    signed: bool  # whether some weight may be negative or beyond float32, so degrees need checks
    origin: Origin
    matrices: Memo | None  # by their recipe, or None if this graph is not reusable
    memo: Memo  # whatever else has been worked out from this graph
    held = False  # whether a user made it as a `Graph`, so that it needs no content check
    batch_size: int | None = None  # DGL tells it, even where the last graphs of a batch are empty
    followed: Followed | None = None
    _original: "Graph | None" = None  # a user's graph is a copy of the cache's, and keeps it alive

    # What users call.

    @entry
    def __init__(
        self,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        *,
        num_nodes: int | tuple[int, int] | None = None,
        batch: Tensor | None = None,
    ) -> None:
        known, edge_index = validation.known_sizes(edge_index), validation.edge_index(edge_index)
        mode = find_mode(edge_index.device)
        if num_nodes is None and isinstance(batch, Tensor):
            num_nodes = batch.numel()
        sizes, kind = validation.sizes(num_nodes, known, edge_index, mode)
        if batch is not None:
            checks.square("edge_index", kind, "`batch`", checks.AS_ONE_SET)
            batch = validation.batch(batch, sizes[0] if sizes else 0, edge_index.device)
        if not mode.eager:  # nothing else will copy them
            edge_index, batch = edge_index.clone(), None if batch is None else batch.clone()
        ids = Ids((edge_index,), "src_dst", sizes, kind)
        found, followed = _snapshot(ids, edge_weight, "samples", mode)
        self._become(found.with_batch(batch, mode), followed)

    @classmethod
    @entry
    def from_matrix(cls, matrix: object) -> "Graph":
        """The graph of `matrix[dst, src]`: torch dense or sparse, NumPy or SciPy.

        A dense one is [N, N], or [B, N, N] for a graph per sample. Its zeros are no edges, but a
        learnable one gets a gradient there too.
        """
        if (followed := follow(matrix, "matrix")) is None:
            return object.__new__(cls)._become(_read_matrix(matrix), None)
        source, mode = followed.source, find_mode(followed.source.device)
        if source.layout == torch.strided:  # its values are checked at each use
            size = validation.dense_matrix("matrix", source).size(-1)
            found = Graph.of(DenseEdges(size, source.device, mode), reusable=mode.caches)
        else:
            found = _read_matrix(source)
            found = Graph.of(found.edges, origin=found.origin, reusable=found.edges.checked)
        return object.__new__(cls)._become(found, followed)

    @classmethod
    @entry
    def from_dgl(cls, graph: dgl_graphs.DGLGraph, edge_weight: Tensor | None = None) -> "Graph":
        """A DGL graph with one edge type, a batch or a block. Weights per sample are [E, B, 1]."""
        ids = dgl_graphs.read_ids(graph, find_mode(torch.device("cpu")))
        mode, sizes = find_mode(ids.tensors[0].device), dgl_graphs.batch_sizes(graph, ids.kind)
        found, followed = _snapshot(ids, edge_weight, "dgl", mode)
        ours = object.__new__(cls)._become(found.with_batch(sizes, mode, as_sizes=True), followed)
        ours.batch_size = 1 if sizes is None else len(sizes)
        return ours

    @property
    def num_nodes(self) -> int:
        """The rows of features that it takes: the sources, or a shard's own nodes."""
        return self.edges.num_rows

    @property
    def num_edges(self) -> int:
        """In a dense matrix, the entries that are not zero."""
        return self.edges.num_edges(self.followed.source if self.followed else self.weight)

    @entry
    def operator(self, variant: str = "sym", *, edge_weight: Tensor | None = None) -> "Operator":
        """The matrix M of a variant, with the values that the weights have now.

        `edge_weight` weights this operator alone, on a graph that has no weights. Pass a module's
        own weights this way, which also follows `functional_call` and parametrisations.
        """
        return gcn_ext.Operator(self, variant, edge_weight)

    @entry
    def scaled_laplacian(
        self,
        variant: str = "laplacian_sym",
        lambda_max: "LambdaMax" = None,
        *,
        edge_weight: Tensor | None = None,
    ) -> "Operator":
        """L̃ = 2L/λ - I. `lambda_max` is a number, one per graph, `"exact"` or None."""
        return gcn_ext.Operator(self, variant, edge_weight, True, lambda_max)

    def to(self, device: torch.device | str | int) -> "Graph":
        """This graph on `device`. Learnable weights are still followed."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"`device` must name a device, but got {device}.")
        if (device := torch.empty(0, device=device).device) == self.edges.device:
            return self
        mode, weight = find_mode(device), self.weight
        with outside_inference_mode():
            if weight is not None and device.type == "mps":  # which has no float64
                weight = weight.float()
            weight, batch = (t if t is None else t.to(device) for t in (weight, self.batch))
            edges = self.edges.to(device, mode)
        reusable = self.matrices is not None and mode.eager  # a transform's copies have no memory
        found = Graph.of(edges, weight, batch, self.signed, self.origin, reusable)
        other = object.__new__(type(self))._become(found, self.followed)
        other.batch_size = self.batch_size
        return other

    def __repr__(self) -> str:
        is_pair = self.edges.kind == "bipartite"
        size = (self.num_nodes, self.edges.num_dst) if is_pair else self.num_nodes
        return f"Graph(num_nodes={size}, num_edges={self.num_edges})"

    def __getstate__(self) -> dict[str, object]:
        """Tensors and plain values alone, so that every later release can open it.

        The tensors are copies, since sending one to another process moves and shares its memory.
        """
        ends, weight = self.edges.stored(self.weight)
        weight, batch = (
            t if t is None or t.requires_grad else t.clone() for t in (weight, self.batch)
        )
        return {
            "ids": tuple(ids.clone() for ids in ends) or None,
            "sizes": (self.edges.num_src, self.edges.num_dst),
            "kind": self.edges.kind,
            "weight": weight,
            "batch": batch,
            "batch_size": self.batch_size,
            "origin": self.origin,
            "followed": self.followed and tuple(self.followed),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        followed = Followed(*state["followed"]) if state.get("followed") else None
        if (tensors := state["ids"]) is not None:
            mode, origin = find_mode(tensors[0].device), state.get("origin", "edge_index")
            ids = Ids(tensors, "src_dst", state["sizes"], state["kind"], origin=origin)
            found = Graph.read(ids, state["weight"], mode).with_batch(state["batch"], mode)
        elif followed:
            device = followed.source.device
            found = Graph.of(DenseEdges(state["sizes"][0], device, find_mode(device)))
        else:
            found = _read_dense(state["weight"])
        self._become(found, followed).batch_size = state.get("batch_size")

    # How graphs are made. None of these changes a graph: each gives another, or one from the cache.

    @staticmethod
    def of(
        edges: Edges,
        weight: Tensor | None = None,
        batch: Tensor | None = None,
        signed: bool = False,
        origin: Origin = "edge_index",
        reusable: bool = True,
    ) -> "Graph":
        """A graph of parts that are already checked. A `reusable` one must own its tensors."""
        graph = object.__new__(Graph)
        graph.edges, graph.weight, graph.batch, graph.signed = edges, weight, batch, signed
        graph.origin, graph.matrices, graph.memo = origin, {} if reusable else None, {}
        return graph

    @staticmethod
    def read(ids: Ids, weight: Tensor | None, mode: Mode, name: str = "edge_weight") -> "Graph":
        """The graph of a caller's ids and weights, which errors call `name`."""
        tensors = ids.tensors
        if type(last := tensors[-1]) not in PLAIN_TENSORS or not mode.caches:
            graph = Graph.of(reading.borrow(ids, mode), origin=ids.origin, reusable=False)
            return graph.with_weight(weight, mode, name)
        key = cache.place(last, mode), len(tensors), ids[1:]
        if weight is None:
            return cache.get(key, tensors, (last,), partial(_checked_copy, ids, mode), mode)
        if mode.gpu:  # the ids and the weights share one wait
            make = partial(_checked_copy, ids, mode, deferred := DeferredChecks())
            graph = cache.get(key, tensors, (last,), make, mode, deferred)
            graph = graph.with_weight(weight, mode, name, deferred)
            if deferred.passed():
                return graph
        return Graph.read(ids, None, mode).with_weight(weight, mode, name)

    def with_weight(
        self,
        weight: Tensor | None,
        mode: Mode,
        name: str = "edge_weight",
        deferred: DeferredChecks | None = None,
    ) -> "Graph":
        """This graph with a checked copy of `weight`, or for one call with learnable weights."""
        if weight is None:
            return self
        # Weights per feature are as large as all the messages, so they are neither copied nor read.
        per_feature = self.edges.is_per_feature(weight)
        copies = mode.eager and is_constant(weight) and not per_feature

        def make(reusable: bool) -> Graph:
            signed = (
                per_feature
                or not mode.readable
                or weights.check_weight(weight, name, mode, deferred)
            )
            if mode.readable:
                signed = self.edges.barrier(signed, name)
            values = weight.detach().clone() if copies else weight
            return Graph.of(self.edges_for(mode), values, self.batch, signed, self.origin, reusable)

        return self._derive("weight", weight, make, mode, deferred) if copies else make(False)

    def with_batch(self, batch: Tensor | None, mode: Mode, as_sizes: bool = False) -> "Graph":
        """This graph with the graph id of each node, or `as_sizes`, the size of each graph."""
        if batch is None:
            return self

        def make(reusable: bool) -> Graph:
            count = self.edges.num_dst
            ids = torch.repeat_interleave(batch, output_size=count) if as_sizes else batch.clone()
            if mode.readable:
                weight = None if self.weight is None else self.weight.detach()
                weights.check_batch(ids, self.edges.listed(weight, mode)[0], mode)
            return Graph.of(
                self.edges_for(mode), self.weight, ids, self.signed, self.origin, reusable
            )

        return self._derive("sizes" if as_sizes else "batch", batch, make, mode, None)

    def _derive(
        self,
        role: str,
        tensor: Tensor,
        make: Callable[[bool], "Graph"],
        mode: Mode,
        deferred: DeferredChecks | None,
    ) -> "Graph":
        """`make(reusable)`, which adds `tensor` to this graph, from the cache where that may be."""
        if self.matrices is None or not mode.caches or not self.edges.decides_alone:
            return make(False)
        owner = self._original or self
        key = role, id(owner), cache.place(tensor, mode)

        def make_room_and_make() -> Graph:
            if key not in (earlier := owner.memo.setdefault("cache keys", [])):
                cache.trim(earlier, owner, _BYTES_PER_EDGE * max(tensor.numel(), self.edges.size))
                earlier.append(key)
            return make(True)

        return cache.get(key, (tensor,), (owner, tensor), make_room_and_make, mode, deferred)

    def current(self, mode: Mode) -> "Graph":
        """This graph for one call, with the values that followed weights have now."""
        if self.followed is None:
            return self
        source, layout = self.followed.source.to(self.edges.device), self.followed.layout
        if layout != "matrix":
            weight = weights.arranged(source, layout, self.num_edges, self.edges.device)
            return self.with_weight(weight, mode)
        if source.layout == torch.strided:
            return self.with_weight(source, mode, "matrix")
        return _read_matrix(source)  # the edges of a sparse matrix may have changed too

    def edges_for(self, mode: Mode) -> Edges:
        """Its edges, or if the mode allows no caching, a copy that is thrown away with its memo."""
        return self.edges if mode.caches else self.edges.uncached()

    def viewed(self, kind: Kind, reverse: bool, mode: Mode) -> "Graph":
        """This graph as another kind, and perhaps with its edges reversed."""

        def make() -> Graph:
            edges, weight, reusable = self.edges_for(mode), self.weight, self.matrices is not None
            viewed = remember(edges.memo, (kind, reverse), lambda: edges.viewed(kind, reverse))
            weight = edges.reverse_weight(weight) if reverse and weight is not None else weight
            return Graph.of(
                viewed, weight, self.batch, self.signed, self.origin, reusable and mode.caches
            )

        if mode.caches:
            found = remember(self.memo, (kind, reverse), make)
        else:
            found = (mode.eager and self.memo.get((kind, reverse))) or make()
        return found.held_copy(None) if self.held else found

    def listed(self, mode: Mode) -> "Graph":
        """This graph, with its edges as a list."""
        edges, weight = self.edges.listed(self.weight, mode)
        if edges is self.edges:
            return self
        return Graph.of(edges, weight, self.batch, self.signed, self.origin, reusable=False)

    def held_copy(self, followed: Followed | None) -> "Graph":
        """A copy for a user to hold."""
        return object.__new__(Graph)._become(self, followed)

    def _become(self, graph: "Graph", followed: Followed | None) -> "Graph":
        """Share all that `graph` has and prepares. Only the followed weights are this one's own."""
        self.edges, self.weight, self.batch = graph.edges, graph.weight, graph.batch
        self.signed, self.origin, self.followed = graph.signed, graph.origin, followed
        self.matrices, self.memo, self._original = graph.matrices, graph.memo, graph
        self.held = graph.matrices is not None
        if self.held and "is registered" not in graph.memo:
            tensors, edges = (*graph.edges.tensors, graph.weight, graph.batch), graph.edges
            _held[_addresses(tensors), edges.kind, edges.num_src, edges.num_dst] = graph
            graph.memo["is registered"] = True
        return self

    # What layers and operators ask of a graph.

    @property
    def per_feature(self) -> bool:
        """Whether each feature has weights of its own, as DGL allows."""
        return self.edges.is_per_feature(self.weight)

    def count_for_weights(self) -> int:
        """How many weights may come beside this graph in a call."""
        if self.followed or self.weight is not None:
            raise ValueError(
                "`edge_weight` was given beside a `Graph` that holds its own weights. Leave it "
                "out, or make the `Graph` without weights."
            )
        return self.num_edges

    def graph_ids(self) -> Tensor:
        """The graph of each node. Without a batch, that is graph 0."""
        if self.batch is not None:
            return self.batch.long()
        return torch.zeros(self.edges.num_dst, dtype=torch.long, device=self.edges.device)

    def num_graphs(self, mode: Mode) -> int:
        """Where the batch cannot be read, this is an upper bound."""
        if self.batch is None:
            return 1
        return validation.graph_count(self.batch, mode) if mode.readable else self.edges.num_dst


def find_held(
    tensors: tuple[Tensor | None, ...], kind: Kind, sizes: tuple[int, int]
) -> Graph | None:
    """The graph that a user holds, if these are its sources, destinations, weights and batch."""
    found = _held.get((_addresses(tensors), kind, *sizes))
    return None if found is None else found.held_copy(None)


def _addresses(tensors: tuple[Tensor | None, ...]) -> Hashable:
    return tuple(t if t is None else (t.data_ptr(), t.device) for t in tensors)


def _checked_copy(ids: Ids, mode: Mode, deferred: DeferredChecks | None = None) -> Graph:
    return Graph.of(reading.copy(ids, mode, deferred), origin=ids.origin)


def _snapshot(
    ids: Ids, given: Tensor | None, layout: WeightLayout, mode: Mode
) -> tuple[Graph, Followed | None]:
    """A graph that no later write reaches, and apart from it, weights that are to be followed."""
    if given is None:
        return Graph.read(ids, None, mode), None
    last = ids.tensors[-1]
    weight, followed = (
        weights.arranged(given, layout, last.size(-1), last.device),
        follow(given, layout),
    )
    per_feature = weight.ndim > 1 and weight.size(-1) > 1
    if (per_feature or followed) and mode.readable:
        checks.finite("edge_weight", weight)
    if followed:
        return Graph.read(ids, None, mode), followed
    return Graph.read(ids, weight.clone() if per_feature or not mode.eager else weight, mode), None


def _read_matrix(matrix: object) -> Graph:
    if not matrices.is_sparse(matrix):
        return _read_dense(validation.dense_matrix("matrix", matrices.from_numpy(matrix)))
    ids, values = matrices.read_sparse(matrix, "matrix")
    return Graph.read(ids, values, find_mode(ids.tensors[0].device), "matrix.values()")


def _read_dense(matrix: Tensor) -> Graph:
    mode, size = find_mode(matrix.device), matrix.size(-1)
    if follow(matrix, "matrix") or not mode.caches or type(matrix) not in PLAIN_TENSORS:
        graph = Graph.of(DenseEdges(size, matrix.device, mode), reusable=False)
        return graph.with_weight(matrix, mode, "matrix")

    def make() -> Graph:
        signed = weights.check_weight(matrix, "matrix", mode)
        if matrix.ndim > 2 or matrix.count_nonzero() >= SPARSE_BELOW * matrix.numel():
            return Graph.of(DenseEdges(size, matrix.device, mode), matrix.clone(), signed=signed)
        dst, src = matrix.nonzero().T.int().contiguous()
        edges = EdgeList(
            src, dst, (size, size), "square", bool((src == dst).any()), True, not mode.gpu
        )
        return Graph.of(edges, matrix[dst, src], signed=signed)

    key = "dense", cache.place(matrix, mode)
    return cache.get(key, (matrix,), (matrix,), make, mode)
