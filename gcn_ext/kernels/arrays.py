"""The few operations on per-node and per-edge values that NumPy and torch spell differently.

Small constant graphs are prepared in NumPy, whose calls cost less. Its arrays are always [n].
Tensors are [n], or like features [..., n, k], which holds values per sample or per feature.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any
NUMPY_TYPES = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.int32: np.int32,
    torch.int64: np.int64,
}
_COUNTING = np.arange(2**14, dtype=np.int32)
_MEMORY = ctypes.c_char * 2**46


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which features of `dtype` are summed."""
    return dtype if dtype == torch.float64 else torch.float32


def memory(values: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, for as long as the caller holds it.

    `numpy()` would forbid ever resizing the tensor, which reversible networks do to free memory.
    """
    if (address := values.data_ptr()) and not values.is_neg():
        return memoryview(_MEMORY.from_address(address))[: values.nbytes]
    if values.numel() and not values.untyped_storage().nbytes():
        raise ValueError("An input's storage has been freed. Restore it before this call.")
    # Its numbers lie nowhere yet, as in the zeros that autograd makes.
    return (
        values.new_empty(values.numel())
        .copy_(values.detach().flatten())
        .view(torch.uint8)
        .numpy()
        .data
    )


def tensor(values: Array) -> Any:
    """A NumPy array as a tensor, and anything else as it is."""
    return torch.from_numpy(values) if type(values) is np.ndarray else values


def column(values: Array, like: Array) -> Array:
    """`values`, shaped to broadcast against `like`."""
    if isinstance(values, Tensor) and values.ndim == 1 and like is not None and like.ndim > 1:
        return values.unsqueeze(1)
    return values


def axis(values: Array) -> int:
    return 0 if values.ndim == 1 else -2


def full(size: int, value: float, dtype: torch.dtype, like: Array) -> Array:
    if type(like) is not np.ndarray:
        return torch.full((size,), value, dtype=dtype, device=like.device)
    return np.full(size, value, NUMPY_TYPES[dtype])


def arange(size: int, like: Array) -> Array:
    """The ids below `size`, which are not to be written over."""
    if type(like) is not np.ndarray:
        return torch.arange(size, dtype=like.dtype, device=like.device)
    return _COUNTING[:size] if size <= len(_COUNTING) else np.arange(size, dtype=np.int32)


def where(condition: Array, yes: Array, no: Array) -> Array:
    return (torch.where if isinstance(condition, Tensor) else np.where)(condition, yes, no)


def join(first: Array, second: Array) -> Array:
    if type(first) is np.ndarray:
        return np.concatenate((first, second))
    parts = [column(first, second), column(second, first)]
    if parts[0].ndim > 1:
        *samples, _, width = torch.broadcast_shapes(
            *[(*p.shape[:-2], 1, p.size(-1)) for p in parts]
        )
        parts = [part.expand(*samples, -1, width) for part in parts]
    return torch.cat(parts, axis(parts[0]))


def take(values: Array, ids: Array) -> Array:
    if type(values) is np.ndarray:
        return values.take(ids)
    if values.ndim > 1 and values.size(-1) == 1:  # much faster than copying rows of one
        flat = values.squeeze(-1)
        return flat.gather(-1, ids.long().expand(*flat.shape[:-1], -1)).unsqueeze(-1)
    return values.index_select(axis(values), ids)


def sum_by(ids: Array, values: Array, size: int) -> Array:
    """Add row i of `values` to row `ids[i]` of `size` rows of zeros."""
    if type(values) is np.ndarray:
        return np.bincount(ids, values, size).astype(values.dtype)
    if values.ndim == 1 and ids.dtype == torch.int32:
        return values.new_zeros(size).index_add(0, ids, values)
    # Of the two, only scatter_add keeps duplicate indices apart in ONNX.
    return _rows(values, size, 0).scatter_add(axis(values), _spread(ids, values), values)


def max_by(ids: Array, values: Array, size: int, least: float) -> Array:
    """The largest of `least` and of the rows i of `values` that have each `ids[i]`."""
    if type(values) is np.ndarray:
        np.maximum.at(out := np.full(size, least, values.dtype), ids, values)
        return out
    return _rows(values, size, least).scatter_reduce(
        axis(values), _spread(ids, values), values, "amax"
    )


def _rows(like: Tensor, size: int, value: float) -> Tensor:
    return like.new_full(
        (size,) if like.ndim == 1 else (*like.shape[:-2], size, like.size(-1)), value
    )


def _spread(ids: Tensor, like: Tensor) -> Tensor:
    return column(ids.long(), like).expand_as(like)
