"""Dropout's draws. On the CPU, comparing raw random bits is several times as fast as torch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gcn_ext.runtime.mode import Mode

RAW_BITS_FROM = 2**13  # draws; fewer do not repay a generator of their own


def new_generator() -> np.random.SFC64:
    """It is seeded by one draw from torch, and so follows `torch.manual_seed` and checkpointing."""
    return np.random.SFC64(int(torch.randint(2**62, (), device="cpu")))


def draw_kept(generator: np.random.SFC64, count: int, p: float) -> Tensor:
    """So many flags, each of which is false with probability `p`, to within 2⁻³²."""
    bits = next((bits for bits in (8, 16) if (p * 2**bits).is_integer()), 32)
    numbers = generator.random_raw(-(-count * bits // 64)).view(f"uint{bits}")[:count]
    return torch.from_numpy(numbers >= min(round(p * 2**bits), 2**bits - 1))


def draw_mask(shape: Sequence[int], p: float, device: torch.device, mode: Mode) -> Tensor:
    """Such flags in a `shape`. Where raw bits cannot serve, or would not pay, torch draws."""
    if mode.caches and not mode.gpu and p < 1 and math.prod(shape) >= RAW_BITS_FROM:
        return draw_kept(new_generator(), math.prod(shape), p).view(*shape)
    return torch.rand(*shape, dtype=torch.float32, device=device) >= p
