"""Where a graph's edges are, and the primitives over which normalisation is written."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import arrays, backend
from gcn_ext.kernels.arrays import Array

# In a block, the destination nodes are the first of the source nodes.
Kind = Literal["square", "block", "bipartite"]
Side = Literal["in", "out"]


class Pattern:
    """A list of edges, in the caller's order. Values on them are [E] or [..., E, k]."""

    local = True  # whether this process holds the whole graph
    zeros_count = True  # whether an edge of weight 0 is an edge

    def __init__(
        self, src: Array, dst: Array, num_src: int, num_dst: int, kind: Kind, loops: bool = True
    ) -> None:
        self.src, self.dst, self.num_src, self.num_dst, self.kind = src, dst, num_src, num_dst, kind
        self.loops = loops  # whether there may be self-loops
        self.twin: Pattern | None = None
        self.memo: dict[Any, Any] = {}  # whatever was worked out from these edges alone

    @property
    def num_rows(self) -> int:
        """The rows of features that a caller gives. A shard fetches its other sources itself."""
        return self.num_src if self.local else self.num_dst

    def tensors(self) -> "Pattern":
        """These edges in torch."""
        if self.twin is None:
            if isinstance(self.src, Tensor):
                return self
            with modes.lasting():
                twin = self.like(torch.from_numpy(self.src), torch.from_numpy(self.dst))
            if not modes.eager():  # a transform wraps the tensors that are made inside it
                return twin
            twin.memo, self.twin = self.memo, twin
        return self.twin

    def like(self, src: Array, dst: Array) -> "Pattern":
        """Other edges between these nodes, with an empty memo."""
        other = Pattern(src, dst, self.num_src, self.num_dst, self.kind, self.loops)
        other.zeros_count = self.zeros_count
        return other

    def is_per_feature(self, weight: Tensor | None) -> bool:
        return weight is not None and weight.ndim > 1 and weight.shape[-1] > 1

    def ones(self, dtype: torch.dtype) -> Array:
        return arrays.full(self.src.shape[0], 1, dtype, self.src)

    def total(self, side: Side, values: Array) -> Array:
        """The sum of `values` over each node's in-edges or out-edges."""
        if side == "in":
            return arrays.sum_by(self.dst, values, self.num_dst)
        return self.gather(arrays.sum_by(self.src, values, self.num_src))

    def count(self, side: Side, weight: Array, dtype: torch.dtype) -> Array:
        """The number of each node's in-edges or out-edges."""
        ends, size = (self.dst, self.num_dst) if side == "in" else (self.src, self.num_src)
        if not self.zeros_count:
            return self.total(side, (weight != 0).to(dtype))
        if type(ends) is np.ndarray:
            return np.bincount(ends, minlength=size).astype(arrays.NUMPY_TYPES[dtype])
        if (counts := self.memo.get(side)) is None:
            if modes.eager() and not backend.on_device(ends):  # twice as fast as summing ones
                counts = ends.bincount(minlength=size).int()
            else:
                counts = arrays.sum_by(ends, torch.ones_like(ends), size)
            counts = self.memo[side] = counts if side == "in" else self.gather(counts)
        return arrays.column(counts.to(dtype), weight)

    def largest_in(self, values: Tensor) -> Tensor:
        """The largest of 0 and `values` over each node's in-edges."""
        return arrays.max_by(self.dst, values, self.num_dst, 0)

    def at_dst(self, values: Array) -> Array:
        """For each edge, the value of its destination."""
        return arrays.take(values, self.dst)

    def at_src(self, values: Array) -> Array:
        """For each edge, the value of its source."""
        return arrays.take(values, self.src)

    def self_loops(self, weight: Array, last: bool) -> Array:
        """Which edges are self-loops, or with `last`, each node's last one."""
        is_loop = self.src == self.dst
        if last:
            place = arrays.where(is_loop, arrays.arange(self.dst.shape[0], self.dst), -1)
            is_loop = is_loop & (
                place == self.at_dst(arrays.max_by(self.dst, place, self.num_dst, 0))
            )
        return arrays.column(is_loop, weight)

    def without_loops(self, weight: Array) -> Array:
        """`weight` with zeros at the self-loops."""
        return arrays.where(self.self_loops(weight, False), 0, weight)

    def loop_weights(self, weight: Array, last: bool) -> tuple[Array, Array]:
        """The weight of each node's self-loops, or of its `last`, and whether it has one."""
        is_loop = self.self_loops(weight, last)
        own = self.total("in", arrays.where(is_loop, weight, 0))
        return own, (
            self.total("in", arrays.where(is_loop, 1.0, 0.0)) if self.zeros_count else own
        ) != 0

    def links(self) -> tuple["Pattern", Tensor]:
        """The edges between two nodes, and their places among all."""
        if "links" not in self.memo:
            modes.refuse_capture(self.src, "A hook or another `aggr`", "Run this layer eagerly.")
            with modes.lasting():
                places = (self.src != self.dst).nonzero().squeeze(1)
                links = self.like(self.src[places], self.dst[places])
            links.loops, self.memo["links"] = False, (links, places)
        return self.memo["links"]

    def entries(self, diagonal: bool) -> tuple[Array, Array]:
        """The rows and columns of a matrix with these edges, then its diagonal if it has one."""
        if not diagonal:
            return self.dst, self.src
        nodes = arrays.arange(self.num_dst, self.dst)
        return arrays.join(self.dst, nodes), arrays.join(self.src, nodes)

    # The rest matters only where other processes own some of the sources.

    def spread(self, values: Array, watched: bool = False) -> Array:
        """Values for all sources, from those of the nodes that this process owns.

        A filter whose messages are `watched` takes its steps in another order.
        """
        return values

    def gather(self, values: Array) -> Array:
        """The transpose of `spread`."""
        return values

    def peak(self, values: Tensor, owner: Tensor, num_graphs: int) -> Tensor:
        """The largest of 0 and the nodes' `values` in each graph."""
        return arrays.max_by(owner, values, num_graphs, 0)

    def meet(self, intent: object = None, flag: bool = False) -> bool:
        """Raise if another process has met bad input or has another `intent`.

        Returns whether any has set its `flag`.
        """
        return flag

    def fail(self, error: Exception) -> None:
        """Tell the other processes that this one has met bad input."""


class Complete(Pattern):
    """Every pair of nodes. Values on them are a matrix [..., dst, src], where 0 is no edge."""

    zeros_count = False

    def __init__(self, num_nodes: int, device: torch.device) -> None:
        none = torch.empty(0, dtype=torch.int32, device=device)
        super().__init__(none, none, num_nodes, num_nodes, "square")

    def like(self, src: Tensor, dst: Tensor) -> "Complete":
        return Complete(self.num_dst, src.device)

    def is_per_feature(self, weight: Tensor | None) -> bool:
        return False

    def total(self, side: Side, values: Tensor) -> Tensor:
        return values.sum(-1 if side == "in" else -2).unsqueeze(-1)

    def largest_in(self, values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, 1)).amax(-1, keepdim=True)

    def at_dst(self, values: Tensor) -> Tensor:
        return values

    def at_src(self, values: Tensor) -> Tensor:
        return values.mT

    def without_loops(self, weight: Tensor) -> Tensor:
        return weight.diagonal_scatter(weight.new_zeros(weight.shape[:-1]), 0, -2, -1)

    def loop_weights(self, weight: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        own = weight.diagonal(0, -2, -1).unsqueeze(-1)
        return own, own != 0

    def filled(self, weight: Tensor, fill: float) -> Tensor:
        """`weight`, with `fill` at the zeros of its diagonal."""
        own = weight.diagonal(0, -2, -1)
        if modes.eager() and not backend.on_device(weight) and own.all():
            return weight
        return weight.diagonal_scatter(own.masked_fill(own == 0, fill), 0, -2, -1)

    def listed(self, weight: Tensor) -> tuple[Pattern, Tensor]:
        """The same graph as a list of edges. A learnable matrix lists its zeros too."""
        if weight.requires_grad or not modes.readable(weight):
            nodes = torch.arange(self.num_dst, device=weight.device)
            dst, src = (ids.flatten() for ids in torch.meshgrid(nodes, nodes, indexing="ij"))
        else:
            dst, src = (weight if weight.ndim == 2 else weight.any(0)).nonzero().T.contiguous()
        edges = Pattern(src, dst, self.num_src, self.num_dst, "square")
        edges.zeros_count = False
        values = weight[..., dst, src]
        return edges, values if weight.ndim == 2 else values.unsqueeze(-1)
