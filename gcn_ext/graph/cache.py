"""The one store of what was made from a caller's tensors. It serves all layers and threads.

An entry is found by its key, which says where those tensors are. It is used only if their contents
are as they were, since NumPy, DGL and `.data` all write to a tensor without torch noticing.

An entry goes when one of its owners dies, or when it is the least recently used and space is short.
Each step here is one atomic dict operation, so there is no lock for an interrupt or a fork to keep.

All else that is kept is in the `memo` or the `matrices` of the object that it was made from, and
goes with that object.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor

from gcn_ext.graph.deferred import DeferredChecks, all_equal
from gcn_ext.runtime.autograd import outside_inference_mode
from gcn_ext.runtime.memory import bytes_of, count_bytes
from gcn_ext.runtime.mode import Mode

T = TypeVar("T")

MAX_BYTES = 2**29  # past this, older entries go
_KEEP_NEWEST = 16  # the newest stay whatever their size, or large graphs would never be reused
# Mini-batches are often slices of one long tensor, whose storage never dies, and most never come
# again. So entries that share a storage with a newer entry have this tighter budget too.
_MAX_SLICE_BYTES, _KEEP_NEWEST_SLICES = 2**25, 3
_ENTRY_OVERHEAD = 4096  # bytes of Python objects


class _Entry:
    def __init__(self, contents: Any, value: Any, owners: list[weakref.ref[object]]) -> None:
        self.contents = contents  # of the tensors: their hashes, or on a GPU their copies
        self.value = value
        self.owners = owners  # a weak reference calls back only while it is itself alive
        self.last_use = next(_clock)
        self.size = 0  # in bytes, if it has been measured since its last use


_entries: dict[Hashable, _Entry] = {}
_clock = itertools.count()
_unmeasured = 0  # about how many bytes have come since the entries were last measured


def get(
    key: Hashable,
    tensors: Sequence[Tensor],
    owners: Sequence[object],
    make: Callable[[], T],
    mode: Mode,
    deferred: DeferredChecks | None = None,
    only_if_repeated: bool = False,
) -> T:
    """What `make` returns, or what it returned for this `key` if `tensors` are unchanged since.

    Args:
        key: All that the result depends on, besides the contents of `tensors`. It must
            also tell their dtypes and `queue(...)`, as `place` does.
        tensors: Those whose contents it depends on.
        owners: It is kept while all of these live, so it must not refer to any of them. A tensor
            stands for its storage, which all its views share.
        make: Makes it.
        mode: The call's mode, which must allow caching.
        deferred: Takes the comparison on a GPU. A new result is kept only once that has passed.
        only_if_repeated: Only note a new key, for tensors that are large and usually come once.
    """
    contents: object = None
    if (entry := _entries.get(key)) is not None:
        entry.last_use, entry.size = next(_clock), 0
        if not mode.gpu:
            if entry.contents == (contents := digest(*tensors)):
                return entry.value
        elif entry.contents is not None and all_equal([*zip(entry.contents, tensors)], deferred):
            return entry.value
    elif only_if_repeated:
        _store(key, None, None, owners, 0)
        return make()

    with outside_inference_mode():
        value = make()  # first, as it refuses tensors that are too large to read
    contents = [t.detach().clone() for t in tensors] if mode.gpu else contents or digest(*tensors)
    numbers = tensors[-1].numel() if tensors else 0
    if deferred is None:
        _store(key, contents, value, owners, numbers)
    else:
        deferred.if_passed.append(lambda: _store(key, contents, value, owners, numbers))
    return value


def place(tensor: Tensor, mode: Mode) -> Hashable:
    """The part of a key that stands for `tensor`."""
    return tensor.data_ptr(), tensor.shape, tensor.dtype, mode.gpu and queue(tensor, mode)


def queue(tensor: Tensor, mode: Mode) -> Hashable:
    """On a GPU, the stream. Work that is queued on one may not be finished for another."""
    if not mode.gpu:
        return None
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else tensor.device


def digest(*tensors: Tensor) -> bytes:
    """A 128-bit hash of each CPU tensor. It reads half the memory that a comparison would."""
    found = b""
    for tensor in tensors:
        found += xxhash.xxh3_128_digest(bytes_of(tensor))
    return found


def _store(
    key: Hashable, contents: object, value: object, owners: Sequence[object], numbers: int
) -> None:
    def forget(_: object, entries: dict[Hashable, _Entry] = _entries) -> None:
        entries.pop(key, None)  # by its own reference, as globals are gone when Python exits

    refs = [
        weakref.ref(o.untyped_storage() if isinstance(o, Tensor) else o, forget) for o in owners
    ]
    _entries[key] = _Entry(contents, value, refs)
    note_growth(numbers)


def note_growth(numbers: int) -> None:
    """Note that something is now kept for so many edges or nodes, and drop what no longer fits.

    Measuring the entries takes time, so it waits until several megabytes may have come.
    """
    global _unmeasured
    _unmeasured += _ENTRY_OVERHEAD + 32 * numbers  # about the bytes that a graph keeps for each
    is_due = _unmeasured >= min(MAX_BYTES // 8, _MAX_SLICE_BYTES // 2)
    if not is_due or len(_entries) <= _KEEP_NEWEST_SLICES:
        return
    _unmeasured, arrays, owners = 0, set[int](), set[int]()
    total = slice_total = slices = 0
    newest_first = sorted(_entries.copy().items(), key=lambda item: -item[1].last_use)
    for age, (key, entry) in enumerate(newest_first):
        size = entry.size or _ENTRY_OVERHEAD + count_bytes(entry, arrays)
        is_slice = (owner := id(entry.owners[-1]())) in owners
        owners.add(owner)
        slices, slice_total = slices + is_slice, slice_total + is_slice * size
        if is_slice and slices > _KEEP_NEWEST_SLICES and slice_total > _MAX_SLICE_BYTES:
            _entries.pop(key, None)
        elif (total := total + size) > MAX_BYTES and age >= _KEEP_NEWEST:
            _entries.pop(key, None)
        elif age >= _KEEP_NEWEST:  # a newer one may still be in use, and growing
            entry.size = size


def trim(keys: list[Hashable], beside: object, limit: int) -> None:
    """Drop the first of `keys` until their entries and the object `beside` fit in `limit` bytes."""
    keys[:] = [key for key in keys if key in _entries]
    spared = 2 if limit < 2**18 else 0  # such small entries are quicker to keep than to measure
    while len(keys) > spared and count_bytes([beside, *map(_entries.get, keys)], set()) > limit:
        for key in keys[:1]:  # another thread may have emptied the list by now
            _entries.pop(key, None)
        del keys[:1]


def keep_newest(kept: dict[Any, Any], count: int) -> bool:
    """Drop all but the `count` items that came last, and return whether there were more."""
    older = list(kept)[:-count]  # a copy, as other threads may add and drop items too
    for key in older:
        kept.pop(key, None)
    return bool(older)


def clear_cache() -> None:
    """Free every prepared graph that no `Graph` holds. No result depends on this."""
    _entries.clear()
