"""The primitives of normalisation in NumPy, for constant weights on graphs that are mostly small.

A call costs less in NumPy than in torch, and a loop over many edges costs more.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcn_ext.core.normalise import Factors, edge_values
from gcn_ext.core.protocols import Kind, Side, Values
from gcn_ext.graph.validation import MAX_SIZE
from gcn_ext.runtime.memory import bytes_of

Array = NDArray[Any]

NUMPY_BELOW = 4096  # edges
NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}
ID_TYPES = {torch.int64: np.uint64, torch.int32: np.uint32}


def read_ids(ids: tuple[Tensor, ...], reverse: bool, sizes: tuple[int, int]) -> Array | None:
    """The two rows of `ids`, one after the other. It is None if some id may be out of range."""
    if (unsigned := ID_TYPES.get(ids[0].dtype)) is None:
        return None
    both = np.frombuffer(b"".join(map(bytes_of, ids)) if ids[1:] else bytes_of(ids[0]), unsigned)
    # Read without a sign, a negative id is too large as well. `argmax` is quicker than `max`.
    largest, count = both.item(both.argmax()), len(both) // 2
    if not largest < max(sizes) <= MAX_SIZE - count:
        return None
    if largest < min(sizes):
        return both
    of_fewer = both[:count] if (sizes[0] < sizes[1]) != reverse else both[count:]
    return both if of_fewer.item(of_fewer.argmax()) < min(sizes) else None


def read_edges(
    ids: tuple[Tensor, ...], reverse: bool, sizes: tuple[int, int], kind: Kind
) -> "NumpyEdges | None":
    """A copy of one [2, E] tensor or its two rows, if `read_ids` takes them."""
    if (both := read_ids(ids, reverse, sizes)) is None:
        return None
    both, count = both.astype(np.int32), len(both) // 2
    src, dst = (both[count:], both[:count]) if reverse else (both[:count], both[count:])
    return NumpyEdges(src, dst, sizes, kind)


class NumpyEdges:
    """An `EdgesLike` over arrays of one dimension."""

    where: Any = staticmethod(np.where)
    zeros_are_edges = True

    def __init__(self, src: Array, dst: Array, sizes: tuple[int, int], kind: Kind) -> None:
        self.src, self.dst, (self.num_src, self.num_dst) = src, dst, sizes
        self.size, self.kind = len(src), kind
        self.memo: dict[str, bool] = {}
        self.has_loops = b"\1" in (src == dst).tobytes()  # several times as quick as `any`

    def ones(self, dtype: torch.dtype) -> Array:
        return np.ones(len(self.src), NUMPY_TYPES[dtype])

    def sum_over(self, side: Side, weight: Array) -> Array:
        ends, size = (self.dst, self.num_dst) if side == "in" else (self.src, self.num_src)
        return np.bincount(ends, weight, size).astype(weight.dtype)

    def count(self, side: Side, weight: Values, dtype: torch.dtype) -> Array:
        ends, size = (self.dst, self.num_dst) if side == "in" else (self.src, self.num_src)
        return np.bincount(ends, minlength=size).astype(NUMPY_TYPES[dtype])

    def at_dst(self, values: Array) -> Array:
        return values.take(self.dst)

    def at_src(self, values: Array) -> Array:
        return values.take(self.src)

    def fetch_boundary(self, values: Array) -> Array:
        return values

    def zero_loops(self, weight: Array) -> Array:
        return np.where(self.src == self.dst, 0, weight)

    def loop_weights(self, weight: Array, last: bool) -> tuple[Array, Array]:
        places = np.flatnonzero(self.src == self.dst)
        nodes, has_loop = self.dst.take(places), np.zeros(self.num_dst, bool)
        has_loop[nodes] = True
        if not last:
            return np.bincount(nodes, weight[places], self.num_dst).astype(weight.dtype), has_loop
        found = np.zeros(self.num_dst, weight.dtype)
        found[nodes] = weight[places]  # NumPy assigns in order, so the last of each node's stays
        return found, has_loop

    def fill_loops(self, weight: Values, fill: float) -> None:
        return None

    def entries(self, factors: Factors, dtype: torch.dtype) -> tuple[Array, Array, Array]:
        """Sources, destinations and values of the matrix. Its diagonal replaces the loops."""
        src, dst, diagonal = self.src, self.dst, factors.diagonal
        values = edge_values(self, factors, dtype)
        if diagonal is not None and self.has_loops:
            others = src != dst
            src, dst, values = src[others], dst[others], values[others]
        if diagonal is None or (isinstance(diagonal, float) and not diagonal):
            return src, dst, values
        nodes, count = np.arange(self.num_dst, dtype=np.int32), len(src)
        joined = np.empty(count + self.num_dst, values.dtype)
        joined[:count], joined[count:] = values, diagonal
        return np.concatenate((src, nodes)), np.concatenate((dst, nodes)), joined
