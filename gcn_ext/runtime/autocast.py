"""Ask about automatic mixed precision, and keep sums out of it."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from gcn_ext.runtime import private

T = TypeVar("T")

_ASKS_BY_DEVICE = hasattr(torch, "get_autocast_dtype")  # from torch 2.4


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    """The dtype to which autocast lowers products on the device of `like`, if it is on."""
    # This is the quickest way to ask, but it does not cover every device.
    if not private.is_any_autocast_on() and (like.is_cpu or like.is_cuda):
        return None
    if not _ASKS_BY_DEVICE:
        if like.is_cpu:
            return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    device = "cpu" if like.is_meta else like.device.type
    if device == "mps" and not torch.amp.is_autocast_available(device):  # asking would raise
        return None
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def full_precision(function: Callable[..., T]) -> Callable[..., T]:
    """`function(x, ...)`, with autocast off on the device of `x`."""

    @functools.wraps(function)
    def run(x: Tensor, *args: object) -> T:
        if autocast_dtype(x) is None or x.is_meta:
            return function(x, *args)
        with torch.autocast(x.device.type, enabled=False):
            return function(x, *args)

    return run
