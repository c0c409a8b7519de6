"""Edges as a list of sources and destinations."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gcn_ext.core.protocols import Kind, Side, Values
from gcn_ext.core.scatter import axis, column, concatenate, gather, scatter_max, scatter_sum
from gcn_ext.graph.edges import Edges
from gcn_ext.runtime.autograd import remember
from gcn_ext.runtime.mode import Mode


class EdgeList(Edges):
    """Edges in the caller's order. Values on them are [E] or [..., E, k].

    Ids that are `checked` have 32 bits.
    """

    is_list = True

    def __init__(
        self,
        src: Tensor,
        dst: Tensor,
        sizes: tuple[int, int],
        kind: Kind,
        has_loops: bool = True,
        checked: bool = False,
        on_host: bool = False,
    ) -> None:
        self.src, self.dst = self.tensors = src, dst
        (self.num_src, self.num_dst), self.size = sizes, src.shape[0]
        self.num_rows, self.kind, self.device, self.memo = self.num_src, kind, src.device, {}
        self.has_loops, self.checked, self.on_host = has_loops, checked, on_host
        self.sums_in_place = checked  # never if vmap may have batched the ids

    def ones(self, dtype: torch.dtype) -> Tensor:
        return torch.ones(self.size, dtype=dtype, device=self.device)

    def sum_over(self, side: Side, weight: Tensor) -> Tensor:
        ends, size = (self.dst, self.num_dst) if side == "in" else (self.src, self.num_src)
        sums = scatter_sum(weight, self._as_index(ends), size, self.sums_in_place)
        return sums if side == "in" else self.return_boundary(sums)

    def count(self, side: Side, weight: Values, dtype: torch.dtype) -> Tensor:
        if not self.zeros_are_edges:
            return super().count(side, weight, dtype)
        if (counts := self.memo.get(side)) is None:
            ends, size = (self.dst, self.num_dst) if side == "in" else (self.src, self.num_src)
            if self.on_host:  # twice as fast as summing ones, but it reads the largest id
                counts = ends.bincount(minlength=size).int()
            else:
                counts = scatter_sum(torch.ones_like(ends), ends, size, self.sums_in_place)
            counts = self.memo[side] = counts if side == "in" else self.return_boundary(counts)
        return column(counts.to(dtype), weight)

    def at_dst(self, values: Tensor) -> Tensor:
        return gather(values, self._as_index(self.dst))

    def at_src(self, values: Tensor) -> Tensor:
        return gather(values, self._as_index(self.src))

    def _as_index(self, ids: Tensor) -> Tensor:
        """Under vmap, where edges are never `checked`, an older torch refuses 32-bit ids."""
        return ids if self.checked else ids.long()

    def _loop_places(self) -> Tensor:
        """Where the self-loops are among edges that are `on_host`. They are usually few."""
        return torch.from_numpy(np.flatnonzero(self.src.numpy() == self.dst.numpy()))

    def zero_loops(self, weight: Tensor) -> Tensor:
        if self.on_host:
            return weight.index_fill(axis(weight), self._loop_places(), 0)
        return weight.masked_fill(column(self.src == self.dst, weight), 0)

    def loop_weights(self, weight: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        if self.on_host and weight.ndim == 1 and not weight.requires_grad:
            places = self._loop_places()
            loops = self.with_ends(self.src[places], self.dst[places]).uncached()
            return loops.loop_weights(weight[places], last)

        def find() -> tuple[Tensor, Tensor, Tensor | None]:
            is_loop = self.src == self.dst
            if not last:
                return is_loop, self.sum_over("in", is_loop.float()) != 0, None
            # The place of each node's last loop, counted from 1, or 0 if it has none.
            places = torch.arange(1, self.size + 1, dtype=self.dst.dtype, device=self.device)
            places = self._as_index(self.max_over_in_edges(places * is_loop))
            return is_loop, places != 0, places

        # Learnable weights are normalised at every call, but their loops stay where they are.
        keeps = self.checked and weight.requires_grad
        is_loop, has_loop, latest = remember(self.memo, ("loops", last), find) if keeps else find()
        if latest is None:
            total = self.sum_over("in", torch.where(column(is_loop, weight), weight, 0))
        else:
            total = gather(F.pad(weight, (1, 0) if weight.ndim == 1 else (0, 0, 1, 0)), latest)
        return total, column(has_loop, weight) if self.zeros_are_edges else total != 0

    def max_over_in_edges(self, values: Tensor) -> Tensor:
        return scatter_max(values, self.dst, self.num_dst, 0)

    def multiply(self, values: Tensor | None, x: Tensor, transposed: bool) -> Tensor:
        src, dst = (self.dst, self.src) if transposed else (self.src, self.dst)
        # With 32-bit ids, a CPU takes ten times as long over the gradient.
        messages = x.index_select(-2, src.long() if self.on_host else self._as_index(src))
        if values is not None:
            messages = column(values, x) * messages
        return scatter_sum(
            messages, dst, self.num_src if transposed else self.num_dst, self.sums_in_place
        )

    def to_dense(self, values: Tensor, diagonal: Tensor | None) -> Tensor:
        src, dst = self.ends(diagonal is not None)
        values = values if diagonal is None else concatenate(values, diagonal)
        flat = scatter_sum(values, dst.long() * self.num_src + src, self.num_dst * self.num_src)
        return flat.view(*values.shape[:-2], self.num_dst, self.num_src)

    def listed(self, values: Values, mode: Mode) -> tuple["EdgeList", Values]:
        return self, values

    def is_per_feature(self, weight: Tensor | None) -> bool:
        return weight is not None and weight.ndim > 1 and weight.shape[-1] > 1

    def ends(self, diagonal: bool) -> tuple[Tensor, Tensor]:
        """The sources and the destinations, followed with `diagonal` by a loop on each node."""
        if not diagonal:
            return self.src, self.dst
        nodes = torch.arange(self.num_dst, dtype=self.dst.dtype, device=self.device)
        return torch.cat([self.src, nodes]), torch.cat([self.dst, nodes])

    def with_ends(self, src: Tensor, dst: Tensor) -> "EdgeList":
        """Other edges between the same nodes, which are as well known as these."""
        known = self.has_loops, self.checked, self.on_host
        other = EdgeList(src, dst, (self.num_src, self.num_dst), self.kind, *known)
        other.zeros_are_edges, other.sums_in_place = self.zeros_are_edges, self.sums_in_place
        return other

    def uncached(self) -> "EdgeList":
        other = self.with_ends(self.src, self.dst)
        other.checked = other.on_host = other.sums_in_place = False
        return other

    def to(self, device: torch.device, mode: Mode) -> "EdgeList":
        other = self.with_ends(self.src.to(device), self.dst.to(device))
        other.on_host = self.checked and not mode.gpu
        return other

    def viewed(self, kind: Kind, reverse: bool) -> "EdgeList":
        order = -1 if reverse else 1
        src, dst = (self.src, self.dst)[::order]
        num_src, num_dst = (self.num_src, self.num_dst)[::order]
        other = self.with_ends(src, dst)
        other.num_src, other.num_dst, other.num_rows, other.kind = num_src, num_dst, num_src, kind
        return other

    def without_loops(self) -> tuple["EdgeList", Tensor]:
        """The edges that are not self-loops, and their places among all. It reads the ids."""

        def find() -> tuple[EdgeList, Tensor]:
            places = (self.src != self.dst).nonzero().squeeze(1)
            others = self.with_ends(self.src[places], self.dst[places])
            others.has_loops = False
            return others, places

        return remember(self.memo, "without loops", find)

    def repeated(self, count: int, diagonal: bool) -> "EdgeList":
        """`count` disjoint copies of `ends(diagonal)`, laid out as PyG batches graphs."""
        src, dst = self.ends(diagonal)
        copy = torch.arange(count, dtype=src.dtype, device=self.device).unsqueeze(1)
        src, dst = (src + copy * self.num_src).flatten(), (dst + copy * self.num_dst).flatten()
        sizes = count * self.num_src, count * self.num_dst
        return EdgeList(src, dst, sizes, self.kind, True, self.checked, self.on_host)
