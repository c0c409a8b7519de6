"""A caller's node ids, and how they become a list of edges."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gcn_ext.core.protocols import Kind
from gcn_ext.graph import validation
from gcn_ext.graph.deferred import Check, DeferredChecks, all_equal
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.numpy_edges import NUMPY_BELOW, read_edges
from gcn_ext.runtime.mode import PLAIN_TENSORS, Mode

# "src_dst" and "dst_src" are one [2, E] tensor or its two rows. "csr" and "csc" are pointers and
# indices of a matrix [dst, src], and perhaps the place of each entry among the edges.
Form = Literal["src_dst", "dst_src", "csr", "csc"]
# PyG adds self-loops differently to each of these, so a graph remembers which one it came as.
Origin = Literal["edge_index", "torch.sparse", "SparseTensor"]


class Ids(NamedTuple):
    """The caller's own tensors, with all that is needed to read them."""

    tensors: tuple[Tensor, ...]  # in the last of them, the last dimension runs over the edges
    form: Form
    sizes: tuple[int, int] | None  # sources and destinations; by default, as many as the ids name
    kind: Kind = "square"
    name: str = "edge_index"  # of the argument, for errors
    origin: Origin = "edge_index"


def borrow(ids: Ids, mode: Mode) -> EdgeList:
    """Edges on the caller's own tensors, for one call. They are checked if they can be read."""
    sizes, ends = ids.sizes or _count_nodes(ids, mode), _ends(ids)
    if mode.readable:
        _check(ends, sizes, ids.name)
    if ends[0].dtype not in (torch.int64, torch.int32):  # torch does not index by narrower integers
        ends = ends[0].long(), ends[1].long()
    edges = EdgeList(*ends, sizes, ids.kind)
    edges.sums_in_place = mode.eager and type(ends[0]) in PLAIN_TENSORS
    return edges


def copy(ids: Ids, mode: Mode, deferred: DeferredChecks | None) -> EdgeList:
    """Edges on checked 32-bit copies."""
    count = ids.tensors[-1].shape[-1]
    sizes = ids.sizes or _count_nodes(ids, mode)
    validation.size(ids.name, count + max(sizes))
    is_small = not mode.gpu and 0 < count < NUMPY_BELOW and ids.form in ("src_dst", "dst_src")
    if is_small and (small := read_edges(ids.tensors, ids.form == "dst_src", sizes, ids.kind)):
        ends = torch.from_numpy(small.src), torch.from_numpy(small.dst)
        edges = EdgeList(*ends, sizes, ids.kind, small.has_loops, True, True)
        edges.in_numpy = small
        return edges
    ends = _ends(ids)
    if not mode.gpu or 0 in sizes or not all_equal(_range_checks(ids, ends, sizes), deferred):
        _check(ends, sizes, ids.name)
    src, dst = [t.clone() if t.dtype is torch.int32 else t.int() for t in ends]
    has_loops = mode.gpu or bool((src.numpy() == dst.numpy()).any())
    return EdgeList(src, dst, sizes, ids.kind, has_loops, checked=True, on_host=not mode.gpu)


def _ends(ids: Ids) -> tuple[Tensor, Tensor]:
    """The source and the destination of each edge."""
    first, second, *order = ids.tensors if len(ids.tensors) > 1 else ids.tensors[0].unbind()
    if ids.form in ("csr", "csc"):
        first = torch.repeat_interleave(first.diff(), output_size=second.size(0))
    for places in order:
        first, second = (t.new_empty(len(t)).scatter(0, places.long(), t) for t in (first, second))
    return (second, first) if ids.form in ("dst_src", "csr") else (first, second)


def _count_nodes(ids: Ids, mode: Mode) -> tuple[int, int]:
    (index,) = ids.tensors
    mode.refuse_recording("Counting the nodes in `edge_index`", "Pass `num_nodes`.")
    validation.size(ids.name, index.size(1))
    count = max(int(index.max()) + 1, 0) if index.numel() else 0
    return count, count


def _check(ends: Sequence[Tensor], sizes: tuple[int, int], name: str) -> None:
    for part, size in zip(ends, sizes):
        validation.node_ids(name, part, size)


def _range_checks(ids: Ids, ends: Sequence[Tensor], sizes: tuple[int, int]) -> list[Check]:
    """What `_check` asks, in a form that a GPU answers with one wait."""
    parts = ids.tensors if len(ids.tensors) == 1 and sizes[0] == sizes[1] else ends
    wide = [part.long() for part in parts]  # a size may not fit a narrower dtype
    return [(part, part.clamp(0, size - 1)) for part, size in zip(wide, sizes)]
