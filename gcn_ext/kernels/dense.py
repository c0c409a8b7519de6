"""X Wᵀ + b, by the fastest means for dense or sparse features."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from gcn_ext.core import modes
from gcn_ext.core.graph import Matrix, read_sparse
from gcn_ext.core.recipe import wide
from gcn_ext.kernels import cpu, csr
from gcn_ext.kernels.prepare import prepare_structure

# With AVX-512, oneDNN's 1×1 convolution is twice as fast as MKL's product on AMD processors. It
# generates code for each new shape, which only a large product repays.
_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_ONEDNN_FROM = 2**25  # multiplications


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.layout != torch.strided:
        out = _sparse_linear(x, weight)
        return out if bias is None else out + bias
    if x.dtype != weight.dtype:
        # `x` holds float32 sums, which may lie outside the range of float16.
        dtype = x.dtype if weight.dtype == torch.float16 else weight.dtype
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32 and modes.eager():
        if x.numel() * len(weight) >= _ONEDNN_FROM and not modes.autocasting():
            return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def _sparse_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Sparse features are a weighted graph from features to nodes, and share its kernel and cache."""
    if not modes.eager():
        return F.linear(x.to_dense(), weight)
    given = read_sparse(x, "x")
    assert given.weight is not None
    structure = prepare_structure(given, one_read=not x.is_cpu)
    matrix = Matrix(structure.graph, structure.graph.edges, given.weight.to(wide(x.dtype)))
    return structure.operator(matrix)(cpu.KERNEL if x.is_cpu else csr.KERNEL, weight.T)


def _image(x: Tensor) -> Tensor:
    """Rows as the pixels of a channels-last image."""
    return x.reshape(1, -1, 1, x.size(-1)).permute(0, 3, 1, 2)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = F.conv2d(_image(x.contiguous()), weight[:, :, None, None], bias)
    # Detached, the result is not a view, so the caller may change it in place.
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1).detach()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        plain = torch.is_grad_enabled() or modes.batched(grad)
        grad = grad.contiguous()
        rows = grad.reshape(-1, grad.size(-1))
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ weight if plain else _convolve(grad, weight.T, None)
        if x is not None and plain:
            grad_weight = rows.T @ x.reshape(-1, x.size(-1))
        elif x is not None:
            images = _image(x.contiguous()), (*weight.shape, 1, 1), _image(grad)
            grad_weight = conv2d_weight(*images).flatten(1)
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None
