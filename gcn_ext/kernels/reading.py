"""Turn a caller's ids into checked copies, or find the copies that an earlier call made.

On the CPU, unchanged contents are known by their hash. On a device they are compared where they
are, and that shares one flag with all the checks, so a call makes the host wait at most once.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.kernels import arrays, backend, cache
from gcn_ext.kernels.pattern import Kind, Pattern
from gcn_ext.kernels.snapshot import PLAIN, Snapshot
from gcn_ext.kernels.weights import Doubt, attach, differences, stream

# How ids lie: as one [2, E] tensor or its two rows, or compressed, with an optional permutation.
Form = Literal["src_dst", "dst_src", "csr", "csc"]

_NUMPY_BELOW = 4096  # edges; NumPy's calls cost less than torch's, and its loops more
_UNSIGNED = {torch.int64: np.uint64, torch.int32: np.uint32}


def live(like: Tensor) -> bool:
    """Whether `like` holds values now, which may be read, and what is made of them kept."""
    if not modes.eager() or type(like) not in PLAIN:
        return False
    return not (like.is_meta or modes.capturing(like))


def read(
    ids: tuple[Tensor, ...],
    form: Form,
    sizes: tuple[int, int] | None,
    kind: Kind = "square",
    weight: Tensor | None = None,
    batch: Tensor | None = None,
    name: str = "edge_index",
) -> Snapshot:
    """The graph of `ids` on `sizes` sources and destinations, by default as many as they name."""
    last = ids[len(ids) > 1]
    if not (modes.eager() and type(last) is Tensor and not backend.on_device(last)):
        otherwise = _read_on_device if live(last) and backend.on_device(last) else _unchecked
        return otherwise(ids, form, sizes, kind, weight, batch, name)
    key = last.data_ptr(), last.shape, last.dtype, form, sizes, kind
    if (entry := cache.find(key)) is None:
        checks.size(name, last.shape[-1] + (max(sizes) if sizes else 0))
    record = cache.digest(last) if len(ids) == 1 else [cache.digest(part) for part in ids]
    if entry is not None and entry[0] == record:
        graph = entry[1]
    else:
        graph = Snapshot(_copy(ids, form, sizes or _sizes(ids, name), kind, name))
        cache.store(key, record, graph, last.shape[-1], [last.untyped_storage()])
    return graph if weight is None and batch is None else attach(graph, weight, batch)


def _ends(ids: tuple[Tensor, ...], form: Form) -> tuple[Tensor, Tensor]:
    """The source and the destination of each edge."""
    first, second, *order = ids if len(ids) > 1 else ids[0].unbind()
    if form in ("csr", "csc"):
        first = torch.repeat_interleave(first.diff(), output_size=second.size(0))
    for places in order:
        first, second = (t.new_empty(len(t)).scatter(0, places.long(), t) for t in (first, second))
    return (second, first) if form in ("dst_src", "csr") else (first, second)


def _sizes(ids: tuple[Tensor, ...], name: str) -> tuple[int, int]:
    (index,) = ids
    modes.refuse_recording(index, "Counting the nodes in `edge_index`", "Pass `num_nodes`.")
    count = max(int(index.max()) + 1, 0) if index.numel() else 0
    checks.size(name, index.size(1) + count)
    return count, count


def _check_ids(ends: Sequence[Tensor], sizes: tuple[int, int], name: str) -> None:
    for ids, size in zip(ends, sizes):
        checks.node_ids(name, ids, size)


def _copy(
    ids: tuple[Tensor, ...], form: Form, sizes: tuple[int, int], kind: Kind, name: str
) -> Pattern:
    """Checked 32-bit copies of ids on the CPU."""
    last = ids[len(ids) > 1]
    count = last.shape[-1]
    if 0 < count < _NUMPY_BELOW and last.dtype in _UNSIGNED and form in ("src_dst", "dst_src"):
        if len(ids) == 1:
            both = np.frombuffer(arrays.memory(last := last.contiguous()), _UNSIGNED[last.dtype])
            rows = [both[:count], both[count:]]
        else:
            ids = ids[0].contiguous(), last.contiguous()
            rows = [np.frombuffer(arrays.memory(part), _UNSIGNED[part.dtype]) for part in ids]
        src, dst = rows if form == "src_dst" else rows[::-1]
        # Read without a sign, a negative id is too large as well.
        if src[src.argmax()] < sizes[0] and dst[dst.argmax()] < sizes[1]:
            src, dst = src.astype(np.int32), dst.astype(np.int32)
            return Pattern(src, dst, *sizes, kind, b"\1" in (src == dst).tobytes())
    _check_ids(ends := _ends(ids, form), sizes, name)
    first, second = _narrowed(ends)
    return Pattern(first, second, *sizes, kind, bool((first.numpy() == second.numpy()).any()))


def _narrowed(tensors: Sequence[Tensor]) -> list[Tensor]:
    with modes.lasting():
        return [
            t.to(torch.int32, copy=True, memory_format=torch.contiguous_format) for t in tensors
        ]


def _read_on_device(
    ids: tuple[Tensor, ...],
    form: Form,
    sizes: tuple[int, int] | None,
    kind: Kind,
    weight: Tensor | None,
    batch: Tensor | None,
    name: str,
) -> Snapshot:
    last = ids[len(ids) > 1]
    key = last.data_ptr(), last.shape, last.dtype, form, sizes, kind, len(ids), stream(last)
    if (entry := cache.find(key)) is not None:
        try:
            return attach(entry[1], weight, batch, differences(entry[0], ids))
        except Doubt:
            pass
    checks.size(name, last.size(-1) + (max(sizes) if sizes else 0))
    sizes, copies = sizes or _sizes(ids, name), _narrowed(ids)
    with modes.lasting():
        graph = Snapshot(Pattern(*_ends(tuple(copies), form), *sizes, kind))
    ends = _ends(ids, form)
    if len(ids) == 1 and sizes[0] == sizes[1]:
        ends = ids  # type: ignore[assignment]
    outside = [(part.long().clamp(0, n - 1) != part).any() for part, n in zip(ends, sizes)]
    if 0 in sizes:
        _check_ids(ends, sizes, name)
    try:
        found = attach(graph, weight, batch, outside)
    except Doubt:
        _check_ids(ends, sizes, name)
        raise
    cache.store(key, copies, graph, last.size(-1), [last.untyped_storage()])
    return found


def _unchecked(
    ids: tuple[Tensor, ...],
    form: Form,
    sizes: tuple[int, int] | None,
    kind: Kind,
    weight: Tensor | None,
    batch: Tensor | None,
    name: str,
) -> Snapshot:
    sizes, ends = sizes or _sizes(ids, name), _ends(ids, form)
    if modes.readable(ids[-1]):
        _check_ids(ends, sizes, name)
    return attach(Snapshot(Pattern(*ends, *sizes, kind), checked=False), weight, batch)
