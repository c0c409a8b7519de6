"""Checked edges, from which operators are made."""

from typing import Any

import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.core.conventions import LAPLACIANS, VARIANTS
from gcn_ext.core.operator import Operator
from gcn_ext.core.spectrum import LambdaMax, read_lambda
from gcn_ext.core.stale import refuse_changes
from gcn_ext.kernels import arrays, compiled, dgl_arrays, forms, reading, weights
from gcn_ext.kernels.call import entry
from gcn_ext.kernels.pattern import Complete, Kind
from gcn_ext.kernels.snapshot import Snapshot


class Graph:
    """A checked snapshot of a graph, which every layer takes in place of its framework's own.

    Later writes to the caller's tensors do not reach it, so it keeps what it has prepared, and
    using it hashes nothing. The exception is weights that are a `Parameter` or require a gradient,
    which it reads afresh at each use. Making it again from unchanged tensors costs only a content
    check.

    Args:
        edge_index: Sources and destinations, [2, E].
        edge_weight: [E], or [B, E] for weights of each sample's own.
        num_nodes: By default, the length of `batch`, or else the largest id plus one.
        batch: The graph of each node, so that each graph has its own λ.
    """

    __module__ = "gcn_ext"

    _origin = "edge_index"  # PyG adds self-loops differently to each form of graph
    _batch_size: int | None = None  # DGL knows it, even where the last graphs are empty
    _followed: Any = None  # weights to read afresh, and the name of their reader

    @entry
    def __init__(
        self,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        *,
        num_nodes: int | None = None,
        batch: Tensor | None = None,
    ) -> None:
        edge_index = forms.edge_index(edge_index)
        if num_nodes is None and isinstance(batch, Tensor):
            num_nodes = batch.numel()
        if num_nodes is not None and modes.readable(edge_index):  # a traced size stays symbolic
            num_nodes = checks.count("num_nodes", num_nodes, least=0)
        batch = checks.batch(batch, num_nodes or 0, edge_index.device)
        weight = self._follow(edge_weight, "samples", edge_index.size(1), edge_index.device)
        if not modes.eager():  # `read` will keep the very tensors that it is given
            edge_index = edge_index.clone()
            weight, batch = (t if t is None else t.clone() for t in (weight, batch))
        sizes = None if num_nodes is None else (num_nodes, num_nodes)
        self._hold(reading.read((edge_index,), "src_dst", sizes, "square", weight, batch))

    @classmethod
    @entry
    def from_matrix(cls, matrix: Any) -> "Graph":
        """The graph of `matrix[dst, src]`: torch dense or sparse, NumPy or SciPy.

        A dense one is [N, N], or [B, N, N] for a graph per sample. Its zeros are no edges, but a
        learnable one gets a gradient there too.
        """
        graph = object.__new__(cls)
        found, graph._origin = forms.read_matrix(matrix, "matrix", learnable=_is_followed(matrix))
        if _is_followed(matrix):
            graph._followed = matrix, "matrix"
            found = Snapshot(found.edges, checked=found.checked)
        return graph._hold(found)

    @classmethod
    @entry
    def from_dgl(cls, graph: Any, edge_weight: Tensor | None = None) -> "Graph":
        """A DGL graph with one edge type, a batch or a block. Weights per sample are [E, B, 1]."""
        ours, (ids, form, sizes, kind) = object.__new__(cls), dgl_arrays.read_ids(graph)
        weight = ours._follow(edge_weight, "dgl", ids[1].size(0), ids[1].device)
        batch, ours._batch_size = dgl_arrays.read_batch(graph, kind, sizes[1])
        return ours._hold(reading.read(ids, form, sizes, kind, weight, batch, "graph"))

    @property
    def num_nodes(self) -> int:
        """The rows of features that it takes: a block's sources, or a shard's own nodes."""
        return self._edges.num_rows

    @property
    def num_edges(self) -> int:
        """In a dense matrix, the entries that are not zero."""
        if isinstance(self._edges, Complete):
            return int(torch.count_nonzero(self._now().weight))  # type: ignore[arg-type]
        return self._edges.src.shape[0]

    @entry
    def operator(self, variant: str = "sym") -> Operator:
        """The matrix M of a variant, with the values that the weights have now."""
        checks.choice("variant", variant, VARIANTS)
        return self._operator(variant, None)

    @entry
    def scaled_laplacian(
        self, variant: str = "laplacian_sym", lambda_max: LambdaMax = None
    ) -> Operator:
        """L̃ = 2L/λ - I. `lambda_max` is a number, one per graph, `"exact"` or None."""
        checks.choice("variant", variant, LAPLACIANS)
        checks.square("Graph", self._edges.kind, "A scaled Laplacian")
        value = read_lambda(lambda_max, samples=True)
        return self._operator(variant, "default" if value is None else value)

    def to(self, device: torch.device | str | int) -> "Graph":
        """This graph on `device`. Learnable weights are still followed."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"`device` must name a device, but got {device}.")
        edges, graph = self._edges.tensors(), self._snapshot
        if (src := edges.src.to(device)).device == edges.src.device:
            return self
        other, weight = object.__new__(type(self)), graph.weight
        if weight is not None and src.device.type == "mps":
            weight = weight.float()
        weight, batch = (t if t is None else t.to(device) for t in (weight, graph.batch))
        found = Snapshot(
            edges.like(src, edges.dst.to(device)), weight, batch, graph.checked, graph.signed
        )
        vars(other).update(vars(self))
        return other._hold(found)

    def _may_be_signed(self) -> bool:
        return self._followed is not None or self._snapshot.signed

    def _listed_edges(self) -> int:
        """How many weights may come beside this graph."""
        if self._followed or self._snapshot.weight is not None:
            raise ValueError(
                "`edge_weight` was given beside a `Graph` that holds its own weights. Leave it "
                "out, or make the `Graph` without weights."
            )
        return self._edges.tensors().src.size(0)

    def _follow(self, weight: Any, reader: str, count: int, device: torch.device) -> Tensor | None:
        """The weights to copy into the snapshot, which are none if they are to be followed."""
        if weight is None:
            return None
        checked = forms.WEIGHTS[reader](weight, count, device)
        per_feature = checked.ndim > 1 and checked.size(-1) > 1
        if (per_feature or _is_followed(weight)) and modes.readable(weight):
            checks.finite("edge_weight", weight)
        if not _is_followed(weight):
            return checked.clone() if per_feature else checked
        self._followed = weight, reader
        return None

    def _hold(self, graph: Snapshot) -> "Graph":
        self._snapshot, self._edges = graph, graph.edges
        self._views: dict[Any, Snapshot] = {}
        if graph.checked:
            compiled.hold(graph)
        return self

    def _now(
        self, weight: Tensor | None = None, batch: Tensor | None = None, view: Any = None
    ) -> Snapshot:
        """The snapshot for one call, with what came beside it, and seen as (kind, reversed)."""
        graph = self._snapshot
        if self._followed:
            source, reader = self._followed
            ids = graph.edges.tensors().src
            source = source.to(ids.device)
            if reader == "matrix" and not isinstance(graph.edges, Complete):
                graph = forms.read_matrix(source, "matrix", learnable=True)[0]
            elif reader == "matrix":
                weight = source.mT if view is not None and view[1] else source
            else:
                weight = forms.WEIGHTS[reader](source, len(ids), ids.device)
        if view is not None:
            graph = self._view(graph, *view)
        return weights.attach(graph, weight, batch)

    def _view(self, graph: Snapshot, kind: Kind, reverse: bool) -> Snapshot:
        keep = graph is self._snapshot and graph.checked and modes.eager()
        if keep and (kind, reverse) in self._views:
            return self._views[kind, reverse]
        found = graph.viewed(kind, reverse)
        if keep:
            self._views[kind, reverse] = found
        return found

    def _operator(self, variant: str, lambda_max: Any) -> Operator:
        graph = self._now()
        if self._followed and graph.weight is not None and graph.memo is None:
            graph = graph.weighted(graph.weight.clone())
        copy = lambda_max.clone() if isinstance(lambda_max, Tensor) else lambda_max
        dtype = torch.float32 if graph.weight is None else arrays.wide(graph.weight.dtype)
        operator = Operator(graph, variant, dtype, None, copy)
        if not modes.eager():
            return operator
        operator._hold()
        if self._followed:
            source, reader = self._followed
            refuse_changes("weights", source, graph.weight, graph.edges, reader)
        if isinstance(copy, Tensor):
            refuse_changes("values of `lambda_max`", lambda_max, copy, graph.edges)
        return operator

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"

    def __getstate__(self) -> dict[str, Any]:
        extras = {
            "batch_size": self._batch_size,
            "origin": self._origin,
            "followed": self._followed,
        }
        return forms.stored(self._snapshot) | extras

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._origin, self._followed = state["origin"], state["followed"]
        self._batch_size = state["batch_size"]
        if state["ids"] is None and self._followed:
            self._hold(Snapshot(Complete(state["sizes"][0], self._followed[0].device)))
        else:
            self._hold(forms.restored(state))


def _is_followed(weight: Any) -> bool:
    return isinstance(weight, Tensor) and (
        weight.requires_grad or isinstance(weight, torch.nn.Parameter)
    )
