"""A process-wide store of what was made from tensors, with a record of their contents.

An entry is found by where its tensors live, but trusted only once their contents match its record,
since NumPy, DGL and `.data` all write without torch noticing. Each step here is one atomic dict
operation, so there is no lock for an interrupt or a fork to leave held.
"""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from gcn_ext.kernels import arrays

MAX_BYTES = 2**29
MIN_ENTRIES = 16  # the newest stay whatever their size, or large graphs would never be reused
# Slices of one long tensor never die, and most never come again. So an entry that shares its
# storage with a newer one has these limits too.
_MAX_OLDER_BYTES, _MIN_OLDER_ENTRIES = 2**25, 3
_OVERHEAD = 4096  # bytes of Python objects in an entry
_ARRAY_OVERHEAD = 512  # the same for each array in it
_SMALL = 2**18  # bytes; less is quicker to keep than to measure

# A record, a value, and references to the owners, which call back only while they are alive.
Entry = tuple[Any, Any, list[weakref.ref[Any]]]

_entries: dict[Hashable, Entry] = {}  # from least to most recently used
_sizes: dict[Hashable, int] = {}  # of the entries that have not been used since they were measured
_unswept = 0  # about how many bytes have come since the entries were last measured


def find(key: Hashable) -> Entry | None:
    """The entry under `key`. It may be stale, so check its record."""
    entry = _entries.pop(key, None)
    if entry is not None:
        _entries[key] = entry
        _sizes.pop(key, None)
    return entry


def store(key: Hashable, record: Any, value: Any, edges: int, owners: Iterable[object]) -> None:
    """Keep `value`, made from so many edges, until one of `owners` dies or it is pushed out."""

    def forget(_: object, entries: dict[Hashable, Entry] = _entries) -> None:
        entries.pop(key, None)

    _entries[key] = record, value, [weakref.ref(owner, forget) for owner in owners]
    _sizes.pop(key, None)
    grown(edges)


def grown(numbers: int) -> None:
    """Note that something is now kept for so many edges or nodes, and drop what no longer fits."""
    global _unswept, _sizes
    _unswept += _OVERHEAD + 32 * numbers
    if _unswept < min(MAX_BYTES // 8, _MAX_OLDER_BYTES // 2) or len(_entries) <= _MIN_OLDER_ENTRIES:
        return
    _unswept, sizes, seen, storages = 0, dict[Hashable, int](), set[int](), set[int]()
    total = older_total = older_count = 0
    for age, (key, entry) in enumerate(reversed(_entries.copy().items())):
        size = _sizes.get(key) or _OVERHEAD + nbytes(entry[:2], seen)
        older = (storage := id(entry[2][-1]())) in storages
        storages.add(storage)
        older_count, older_total = older_count + older, older_total + older * size
        if older and older_count > _MIN_OLDER_ENTRIES and older_total > _MAX_OLDER_BYTES:
            _entries.pop(key, None)
        elif (total := total + size) > MAX_BYTES and age >= MIN_ENTRIES:
            _entries.pop(key, None)
        elif age >= MIN_ENTRIES:  # a newer one may still be in use, and growing
            sizes[key] = size
    _sizes = sizes


def trim(keys: list[Hashable], beside: object, limit: int) -> None:
    """Drop the first of `keys` until their entries and `beside` fit in `limit` bytes."""
    keys[:] = [key for key in keys if key in _entries]
    spared = 2 if limit < _SMALL else 0
    while len(keys) > spared and nbytes([beside, *map(_entries.get, keys)], set()) > limit:
        for key in keys[:1]:
            _entries.pop(key, None)
        del keys[:1]


def nbytes(value: Any, seen: set[int]) -> int:
    """The bytes in the arrays that `value` holds, each counted once."""
    if isinstance(value, Tensor) and value.layout == torch.sparse_csr:
        value = [value.crow_indices(), value.col_indices(), value.values()]
    if isinstance(value, (Tensor, np.ndarray)):
        place = value.data_ptr() if isinstance(value, Tensor) else value.ctypes.data
        size = 0 if place in seen else value.nbytes + _ARRAY_OVERHEAD
        seen.add(place)
        return size
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return sum(nbytes(item, seen) for item in value)
    if type(value).__module__.startswith("gcn_ext.") and hasattr(value, "__dict__"):
        return nbytes(vars(value), seen) + getattr(value, "hidden_bytes", 0)
    return 0


def digest(tensor: Tensor) -> bytes:
    """A 128-bit hash of a CPU tensor, which reads half the memory that a comparison would."""
    if not tensor.is_contiguous():
        tensor = tensor.contiguous()
    return xxhash.xxh3_128_digest(arrays.memory(tensor))


def clear_cache() -> None:
    """Free every prepared graph that no `Graph` holds. No result depends on this."""
    _entries.clear()
