"""Read a CPU tensor's bytes, and count the bytes that an object holds."""

import ctypes
import sys

import numpy as np
import torch
from torch import Tensor

# The whole address space. Slicing it takes a quarter of the time of a new view from ctypes.
_MEMORY = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0))
_ARRAY_OVERHEAD = 512  # bytes of Python and C++ objects around an array's numbers


def bytes_of(values: Tensor) -> memoryview:
    """The bytes of a CPU tensor in row-major order, valid for as long as the caller holds it.

    `numpy()` would forbid ever resizing the tensor, which reversible networks do to free memory.
    """
    if (address := values.data_ptr()) and values.is_contiguous() and not values.is_neg():
        return _MEMORY[address : address + values.nbytes]
    if values.numel() and not values.untyped_storage().nbytes():
        raise ValueError("An input's storage has been freed. Restore it before this call.")
    # Autograd's all-zero tensors have no memory, and a negated view's holds other values.
    copy = values.new_empty(values.shape).copy_(values.detach())
    return copy.flatten().view(torch.uint8).numpy().data


def count_bytes(value: object, seen: set[int]) -> int:
    """The bytes in the arrays that `value` holds, less those whose address is in `seen`."""
    if isinstance(value, Tensor) and value.layout == torch.sparse_csr:
        value = [value.crow_indices(), value.col_indices(), value.values()]
    if isinstance(value, (Tensor, np.ndarray)):
        address = value.data_ptr() if isinstance(value, Tensor) else value.ctypes.data
        size = 0 if address in seen else value.nbytes + _ARRAY_OVERHEAD
        seen.add(address)
        return size
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return sum(count_bytes(item, seen) for item in value)
    if type(value).__module__.partition(".")[0] == "gcn_ext" and hasattr(value, "__dict__"):
        return count_bytes(vars(value), seen) + getattr(value, "hidden_bytes", 0)
    return 0
