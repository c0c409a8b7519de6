"""What a `Graph` holds."""

from typing import Any

import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.kernels.pattern import Complete, Kind, Pattern

PLAIN = (Tensor, torch.nn.Parameter)  # a subclass expects to see, and may lack, each operation


class Snapshot:
    """What a `Graph` holds: edges, weights and batch, and the matrices made from them.

    In a trace it holds the caller's own tensors, and is not `checked`. It also holds learnable
    weights themselves, for one call. Either way it has no `memo`.
    """

    held = False  # whether a user's `Graph` has held it

    def __init__(
        self,
        edges: Pattern,
        weight: Tensor | None = None,
        batch: Tensor | None = None,
        checked: bool = True,
        signed: bool = False,
    ) -> None:
        self.edges, self.weight, self.batch, self.checked = edges, weight, batch, checked
        # Whether some weight, in any process, may be negative or past float32's range.
        self.signed = signed or (not edges.local and weight is not None)
        self.memo: dict[Any, Any] | None = {} if checked else None
        self.earlier: list[Any] = []  # the cache's keys for these edges with other weights

    def unkept(self) -> "Snapshot":
        """This graph for a trace or a transform, in which nothing may be stored."""
        edges = self.edges.tensors()
        edges = edges.like(edges.src, edges.dst)
        return Snapshot(edges, self.weight, self.batch, False, self.signed)

    def weighted(self, weight: Tensor) -> "Snapshot":
        """This graph with other weights, which are not kept."""
        other = Snapshot(self.edges, weight, self.batch, self.checked, self.signed)
        other.memo = None
        return other

    def viewed(self, kind: Kind, reverse: bool) -> "Snapshot":
        """This graph as another kind, or with its edges reversed."""
        if not self.edges.local:
            raise ValueError(
                "A shard holds the edges that end at its nodes, so it takes neither a pair of "
                "features nor the reversed `flow`. Shard `edge_index.flip(0)`, and use "
                "`flow='source_to_target'`."
            )
        edges, weight = self.edges.tensors(), self.weight
        other = edges.like(*(edges.src, edges.dst)[:: -1 if reverse else 1])
        other.kind = kind
        if reverse:
            other.num_src, other.num_dst = edges.num_dst, edges.num_src
            weight = weight.mT if weight is not None and isinstance(edges, Complete) else weight
        found = Snapshot(other, weight, self.batch, self.checked and modes.eager(), self.signed)
        return found if self.memo is not None or weight is None else found.weighted(weight)

    def listed(self) -> "Snapshot":
        """This graph as a list of edges."""
        if not isinstance(self.edges, Complete):
            return self
        assert self.weight is not None
        return Snapshot(*self.edges.listed(self.weight), self.batch, False, self.signed)

    def owners(self) -> Tensor:
        """The graph of each node. Without a batch, that is graph 0."""
        if self.batch is not None:
            return self.batch.to(torch.long, copy=True)  # `read_batch` writes to its own
        return self.edges.tensors().dst.new_zeros(self.edges.num_dst, dtype=torch.long)

    def without_empty_graphs(self) -> "Snapshot":
        """This graph, with the ids in its batch renumbered if there are more of them than nodes."""
        batch = self.batch
        if batch is None or not (len(batch) and modes.readable(batch)) or batch.max() < len(batch):
            return self
        batch = batch.unique(return_inverse=True)[1]
        return Snapshot(self.edges, self.weight, batch, False, self.signed)

    def num_graphs(self) -> int:
        """Where `batch` cannot be read, the number of nodes bounds it."""
        if self.batch is None:
            return 1
        readable = modes.readable(self.batch)
        return checks.graph_count(self.batch) if readable else self.edges.num_dst
