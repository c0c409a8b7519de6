"""Gather and scatter values of nodes and edges.

Such values are [n], or like features [..., n, k] where they differ by sample or by feature.
"""

from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return dtype if dtype is torch.float64 else torch.float32


def as_dense(x: Tensor) -> Tensor:
    """`x.to_dense()`. Compiled by torch 2.11, that drops the gradient of a dense `x`."""
    return x if x.layout == torch.strided else x.to_dense()


def axis(values: Tensor) -> int:
    """The dimension along which `values` has its nodes or edges."""
    return 0 if values.ndim == 1 else -2


def column(values: T, like: Tensor | None) -> T:
    """`values`, shaped to broadcast against `like`. A number stays as it is."""
    if isinstance(values, Tensor) and values.ndim == 1 and like is not None and like.ndim > 1:
        return values.unsqueeze(1)  # type: ignore[return-value]
    return values


def concatenate(first: Tensor, second: Tensor) -> Tensor:
    """One after the other along their nodes or edges. The other dimensions broadcast."""
    if first.ndim == second.ndim == 1:
        return torch.cat([first, second])
    parts = column(first, second), column(second, first)
    *samples, _, width = torch.broadcast_shapes(*[(*p.shape[:-2], 1, p.size(-1)) for p in parts])
    return torch.cat([part.expand(*samples, -1, width) for part in parts], -2)


def gather(values: Tensor, ids: Tensor) -> Tensor:
    """Row `ids[i]` of `values`, for each i."""
    if values.ndim == 1:
        return values.index_select(0, ids)
    if values.size(-1) == 1:  # `index_select` is slow on rows of one number
        flat = values.squeeze(-1)
        return flat.gather(-1, ids.long().expand(*flat.shape[:-1], -1)).unsqueeze(-1)
    return values.index_select(-2, ids.long())  # whose gradient is slow with 32-bit ids


def scatter_sum(values: Tensor, ids: Tensor, size: int, in_place: bool = False) -> Tensor:
    """Add row i of `values` to row `ids[i]` of `size` rows of zeros.

    Adding `in_place` spares a copy, but needs ordinary ids, which vmap has not batched.
    """
    if values.ndim == 1 and ids.dtype == torch.int32:
        zeros = values.new_zeros(size)
        return (zeros.index_add_ if in_place else zeros.index_add)(0, ids, values)
    # In ONNX, `index_add` would lose all but one of the rows that have the same id.
    zeros = _rows(values, size, 0)
    add = zeros.scatter_add_ if in_place else zeros.scatter_add
    return add(axis(values), _expanded(ids, values), values)


def scatter_max(values: Tensor, ids: Tensor, size: int, least: float) -> Tensor:
    """For each of `size` ids, the largest of `least` and of the rows of `values` with that id."""
    start = _rows(values, size, least)
    return start.scatter_reduce(axis(values), _expanded(ids, values), values, "amax")


def _rows(like: Tensor, size: int, value: float) -> Tensor:
    shape = (size,) if like.ndim == 1 else (*like.shape[:-2], size, like.size(-1))
    return like.new_full(shape, value)


def _expanded(ids: Tensor, like: Tensor) -> Tensor:
    return column(ids.long(), like).expand_as(like)
