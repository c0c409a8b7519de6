"""Large dense products on the CPU, and their gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from gcn_ext.kernels import buffers
from gcn_ext.runtime.autocast import autocast_dtype
from gcn_ext.runtime.autograd import Context, Gradients, is_batched

# With AVX-512, oneDNN's 1×1 convolution is twice as fast as MKL's product on AMD processors. With
# AVX2 it gains too little to repay the code that it generates for each new shape.
HAS_FAST_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_DILATION = 2  # changes nothing in a 1×1 kernel, but makes torch choose oneDNN on one thread too
_BATCH = 16
_LEAST = 256  # rows


def convolves(x: Tensor, weight: Tensor) -> bool:
    """Whether to use oneDNN. It repacks the weight at each call, which few rows do not repay."""
    return (
        HAS_FAST_ONEDNN
        and x.dtype == torch.float32
        and x.numel() > x.size(-1) * max(min(weight.shape), _LEAST)
        and bool(torch.backends.mkldnn.enabled)
    )


def _rounded(count: int) -> int:
    """`count`, rounded down to one of 16 values between two powers of two.

    oneDNN keeps code and buffers for every shape that it meets, so it is shown only these.
    """
    step = max(1 << count.bit_length() >> 5, 128)
    return count // step * step


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # In inference mode with gradients enabled, a `Function` would record, and fail to save `x`.
    return (product if torch.is_inference_mode_enabled() else _Linear.apply)(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        (x, weight), rows, grad_x = ctx.saved_tensors, _rows(grad), None
        if ctx.needs_input_grad[0] and _needs_plain_torch(grad):
            grad_x = grad @ weight
        elif ctx.needs_input_grad[0]:
            grad_x = product(rows.view(grad.shape), weight.T, None)
        grad_weight = None if x is None else weight_gradient(_rows(x), rows, weight)
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


def _needs_plain_torch(grad: Tensor) -> bool:
    return torch.is_grad_enabled() or is_batched(grad) or autocast_dtype(grad) is not None


def weight_gradient(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """`grad.T @ x` for contiguous matrices, in a backward pass."""
    found = grad.T @ x if _needs_plain_torch(grad) else _weight_gradient(x, grad, weight)
    # Callers expect the weight's own layout: see `contiguous_grad`.
    if not is_batched(grad) and found.stride() != weight.stride():
        return torch.empty_like(weight).copy_(found)
    return found


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """X Wᵀ + b, without gradients."""
    out = (_convolve if convolves(x, weight) else _multiply)(_rows(x), weight, bias)
    # Detached, the result is not a view, so the caller may change it in place.
    return out.view(*x.shape[:-1], -1).detach()


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = buffers.empty(len(x), len(weight), x)
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    kernel = weight.contiguous()[:, :, None, None]

    def whole(start: int, stop: int) -> Tensor:
        out = F.conv2d(_images(x[start:stop]), kernel, bias, dilation=_DILATION)
        return out.permute(0, 2, 3, 1).reshape(-1, len(weight))

    def piece(start: int, stop: int) -> Tensor:
        """A row count that oneDNN may not see is covered by two that overlap."""
        if (count := stop - start) < _LEAST:
            return _multiply(x[start:stop], weight, bias)
        if not (rest := count - _rounded(count)):
            return whole(start, stop)
        last = whole(stop - max(1 << (rest - 1).bit_length(), _LEAST), stop)
        return torch.cat([whole(start, stop - rest), last[-rest:]])

    return buffers.by_rows(piece, len(x), len(weight), x)


def _weight_gradient(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """`grad.T @ x`. As a batch, the threads share out the rows and read each once."""
    (count, inputs), outputs = x.shape, grad.size(1)
    even, tall = _rounded(count), count > 128 * min(inputs, outputs)
    if even and convolves(x, weight):
        # oneDNN is faster with the wide side as its output, but only many rows repay the transpose.
        if inputs > outputs and tall:
            return _weight_gradient(grad, x, weight).T
        images = _images(x[:even], _BATCH), (outputs, inputs, 1, 1), _images(grad[:even], _BATCH)
        out = conv2d_weight(*images, dilation=_DILATION).flatten(1)
    elif tall:  # or the partial sums would outweigh the inputs
        out = (grad[:even].view(_BATCH, -1, outputs).mT @ x[:even].view(_BATCH, -1, inputs)).sum(0)
    else:  # in the weight's own layout
        return grad.T @ x if weight.stride(1) == 1 else (x.T @ grad).T
    return out.addmm_(grad[even:].T, x[even:])


def _images(rows: Tensor, count: int = 1) -> Tensor:
    """Rows as the pixels of `count` channels-last images."""
    return rows.view(count, 1, -1, rows.size(1)).permute(0, 3, 1, 2)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.size(-1)).contiguous()
