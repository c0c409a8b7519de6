"""A process-wide store of what was computed from tensors, beside copies of those tensors.

An entry is found by where its tensors live, but trusted only once their contents equal its copies,
since NumPy, DGL and `.data` all write without torch noticing. Entries never change and each step
here is one atomic dict operation, so there is no lock for a thread, an interrupt or a fork to trip on.
"""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_ENTRIES = 256
MAX_NUMBERS = 2**25  # in the copies of all entries together
MIN_ENTRIES = 16  # the newest stay whatever their size


class Entry(NamedTuple):
    copies: tuple[Tensor, ...]
    value: Any
    size: int
    watchers: list[weakref.ref[Any]]


_entries: dict[Hashable, Entry] = {}  # from least to most recently used


def find(key: Hashable) -> Entry | None:
    """The entry under `key`. It may be stale: see `same`."""
    entry = _entries.pop(key, None)
    if entry is not None:
        _entries[key] = entry
    return entry


def store(key: Hashable, copies: tuple[Tensor, ...], value: Any, owners: Iterable[object]) -> Entry:
    """Keep `value` until one of `owners` dies, or newer entries push it out."""

    def forget(_: object, entries: dict[Hashable, Entry] = _entries) -> None:
        entries.pop(key, None)

    size = sum(copy.numel() for copy in copies)
    _entries[key] = entry = Entry(copies, value, size, [weakref.ref(o, forget) for o in owners])
    if len(_entries) > MIN_ENTRIES:
        total = 0
        for age, (other, held) in enumerate(reversed(_entries.copy().items())):
            total += held.size
            if age >= MAX_ENTRIES or (age >= MIN_ENTRIES and total > MAX_NUMBERS):
                _entries.pop(other, None)
    return entry


def same(
    copies: Sequence[Tensor], tensors: Sequence[Tensor], one_read: bool, doubt: Tensor | None = None
) -> bool:
    """Whether `tensors` equal their copies, and the flag `doubt` is not set.

    With `one_read`, a single flag comes back from the device.
    """
    if one_read and (len(tensors) > 1 or doubt is not None):
        flags = [(copy != tensor).any() for copy, tensor in zip(copies, tensors)]
        return not torch.stack(flags if doubt is None else [*flags, doubt]).any()
    return all(map(torch.equal, copies, tensors)) and not doubt


def copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def clear_cache() -> None:
    """Free every prepared graph. No result depends on this: it only returns memory."""
    _entries.clear()
