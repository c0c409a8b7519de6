"""X Wᵀ + b on dense features in eager mode, by the fastest means for their size."""

import torch.nn.functional as F
from torch import Tensor

from gcn_ext.core.weights import contiguous_grad
from gcn_ext.kernels.dense import large
from gcn_ext.kernels.dense.strides import in_memory_order
from gcn_ext.runtime.autocast import autocast_dtype
from gcn_ext.runtime.mode import PLAIN_TENSORS

_TUNED_FROM = 2**17  # multiplications; with fewer, nothing here repays its own cost
LARGE_FROM = 2**25
COPY_FROM = 1024  # rows; fewer do not repay a copy of the weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gpu: bool) -> Tensor:
    if x.ndim > 2 and not x.is_contiguous():
        return in_memory_order(x, [], lambda h: linear(h.contiguous(), weight, bias, gpu))
    work = x.numel() * weight.shape[0]
    if work < _TUNED_FROM or gpu or x.itemsize < 4:
        return F.linear(x, weight, bias)
    if type(x) in PLAIN_TENSORS and type(weight) in PLAIN_TENSORS:
        is_large = work >= LARGE_FROM and autocast_dtype(x) is None
        if x.numel() >= COPY_FROM * x.size(-1) and not (is_large and large.convolves(x, weight)):
            weight = _with_long_rows(weight)
        if is_large and (bias is None or bias.shape == weight.shape[:1]):
            return large.linear(x, weight, bias)
    return F.linear(x, weight, bias)


def transposed(weight: Tensor) -> Tensor:
    """`weight.T`, contiguous if `weight` is, and with a gradient that is laid out like `weight`."""
    is_contiguous = weight.stride() == (weight.size(1), 1)
    return _copy_of_transpose(weight) if is_contiguous else weight.T


def _with_long_rows(weight: Tensor) -> Tensor:
    """MKL takes twice as long when the rows of the weight, as stored, are very short."""
    outputs, inputs = weight.shape
    if weight.stride(1) == 1:
        return _copy_of_transpose(weight).T if inputs < min(outputs, 16) else weight
    return _copy_of_transpose(weight.T) if outputs < min(inputs, 16) else weight


def _copy_of_transpose(weight: Tensor) -> Tensor:
    return contiguous_grad(weight).T.contiguous()
