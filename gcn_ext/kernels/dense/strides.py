"""Work on a tensor with batch dimensions in the order in which it lies in memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gcn_ext.runtime.autograd import Context, Gradients, is_recording

_OWN_GRADIENT_FROM = 2**14  # numbers; on fewer, an autograd function costs more than it saves


def in_memory_order(
    x: Tensor, first: Sequence[int], function: Callable[[Tensor], Tensor], last: bool = True
) -> Tensor:
    """`function` of `x` with the dimensions `first` moved to the front, and then moved back.

    With `last`, the last dimension stays last. The others go in the order in which they lie in
    memory, so that flattening them copies nothing.
    """
    rest = [dim for dim in range(x.ndim - last) if dim not in first]
    order = [*first, *sorted(rest, key=x.stride().__getitem__, reverse=True), *[x.ndim - 1] * last]
    out, back = function(x.permute(order)), [order.index(dim) for dim in range(x.ndim)]
    if out.requires_grad and out.numel() >= _OWN_GRADIENT_FROM and is_recording():
        return _Permuted.apply(out, back, order)
    return out.permute(back)


class _Permuted(torch.autograd.Function):
    """`permute`, hidden from autograd, which would copy the gradient of each write to a view."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, order: list[int], back: list[int]) -> Tensor:
        ctx.back = back
        return x.permute(order).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        return grad.permute(ctx.back), None, None
