"""A process-wide store of what was computed from tensors, with a record of their contents.

An entry is found by where its tensors live, but trusted only once their contents match its record,
since NumPy, DGL and `.data` all write without torch noticing. Entries never change, and each step
here is one atomic dict operation, so there is no lock for an interrupt or a fork to leave held.
"""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

MAX_ENTRIES = 256
MAX_SIZE = 2**24  # nodes and edges, over all entries
MIN_ENTRIES = 16  # the newest stay whatever their size

# A 128-bit hash on the CPU, where it reads half the memory of a comparison. A copy on a GPU.
Record = bytes | Tensor


class Entry(NamedTuple):
    records: tuple[Record, ...]
    value: Any
    size: int
    watchers: list[weakref.ref[Any]]  # a reference calls back only while it is itself alive


_entries: dict[Hashable, Entry] = {}  # from least to most recently used


def find(key: Hashable) -> Entry | None:
    """The entry under `key`. It may be stale: see `matches`."""
    entry = _entries.pop(key, None)
    if entry is not None:
        _entries[key] = entry
    return entry


def store(
    key: Hashable, records: Iterable[Record], value: Any, size: int, owners: Iterable[object]
) -> Entry:
    """Keep `value` until one of `owners` dies, or newer entries push it out."""

    def forget(_: object, entries: dict[Hashable, Entry] = _entries) -> None:
        entries.pop(key, None)

    entry = Entry(tuple(records), value, size, [weakref.ref(owner, forget) for owner in owners])
    _entries[key] = entry
    if len(_entries) > MIN_ENTRIES:
        total = 0
        for age, (other, held) in enumerate(reversed(_entries.copy().items())):
            total += held.size
            if age >= MAX_ENTRIES or (age >= MIN_ENTRIES and total > MAX_SIZE):
                _entries.pop(other, None)
    return entry


def lasting() -> AbstractContextManager[Any]:
    """Make tensors that a later call can use in any grad mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def digest(tensor: Tensor) -> bytes:
    if not tensor.is_contiguous():
        tensor = tensor.contiguous()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type
        tensor = tensor.detach().view(torch.int16)
    return xxhash.xxh3_128_digest(tensor.numpy(force=True).data)


def matches(
    records: Sequence[Record], tensors: Sequence[Tensor], doubt: Tensor | None = None
) -> bool:
    """Whether `tensors` are as recorded, and `doubt` is not set. It reads back at most one flag."""
    flags = [] if doubt is None else [doubt]
    for record, tensor in zip(records, tensors):
        if isinstance(record, Tensor):
            flags.append((record != tensor).any())
        elif record != digest(tensor):
            return False
    return not flags or not (flags[0] if len(flags) == 1 else torch.stack(flags).any())


def clear_cache() -> None:
    """Free every prepared graph. No result depends on this: it only returns memory."""
    _entries.clear()
