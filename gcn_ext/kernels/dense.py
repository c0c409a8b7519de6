"""X Wᵀ + b, by the fastest means for dense or sparse features."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from gcn_ext.core import modes
from gcn_ext.core.filters import contiguous_grad
from gcn_ext.core.graph import Matrix, read_sparse
from gcn_ext.core.recipe import wide
from gcn_ext.kernels import cpu, csr
from gcn_ext.kernels.buffers import by_rows
from gcn_ext.kernels.prepare import prepare_structure
from gcn_ext.kernels.product import Product

# With AVX-512, oneDNN's 1×1 convolution is twice as fast as MKL's product on AMD processors. It
# generates code for each new shape, which only a large product repays.
_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_ONEDNN_FROM = 2**25  # multiplications
_DILATION = 2  # changes nothing in a 1×1 kernel, but makes torch choose oneDNN on one thread too
_BATCH = 16
_ROUND = 128  # rows; mini-batches of about one size then share their generated code
_COPY_FROM = 1024  # rows; fewer do not repay a copy of the weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.layout != torch.strided:
        out = _sparse_linear(x, weight)
        return out if bias is None else out + bias
    if x.is_cpu and x.dtype in (torch.float32, torch.float64) and modes.eager():
        large = x.dtype == torch.float32 and x.numel() * weight.size(0) >= _ONEDNN_FROM
        if large and _ONEDNN and not modes.autocasting():
            return _Linear.apply(x, weight, bias)
        if x.numel() >= _COPY_FROM * x.size(-1):
            weight = _long_rows(weight)
    return F.linear(x, weight, bias)


def _long_rows(weight: Tensor) -> Tensor:
    """MKL takes twice as long when the rows of the weight, as stored, are very short."""
    outputs, inputs = weight.shape
    if weight.stride(1) == 1:
        return _transposed(weight).T if inputs < min(outputs, 16) else weight
    return _transposed(weight.T) if outputs < min(inputs, 16) else weight


def _transposed(weight: Tensor) -> Tensor:
    return contiguous_grad(weight).T.contiguous()


def _sparse_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Sparse features are a graph from features to nodes, so they use a graph's kernel."""
    if not modes.eager():
        return F.linear(x.to_dense(), weight)
    given = read_sparse(x, "x")
    assert given.weight is not None
    structure = prepare_structure(given, on_device=not x.is_cpu)
    matrix = Matrix(structure.graph, structure.graph.edges, given.weight.to(wide(x.dtype)))
    product = Product(structure.operator(matrix), cpu.KERNEL if x.is_cpu else csr.KERNEL)
    return product.apply(_transposed(weight) if weight.stride() == (x.size(1), 1) else weight.T)


def _images(rows: Tensor, count: int = 1) -> Tensor:
    """Rows as the pixels of `count` channels-last images."""
    return rows.view(count, 1, -1, rows.size(1)).permute(0, 3, 1, 2)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.size(-1)).contiguous()


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, kernel = _rows(x), weight.contiguous()[:, :, None, None]

    def piece(start: int, stop: int) -> Tensor:
        out = F.conv2d(_images(rows[start:stop]), kernel, bias, dilation=_DILATION)
        return out.permute(0, 2, 3, 1).reshape(stop - start, -1)

    out = by_rows(piece, len(rows), len(weight), x)
    # Detached, the result is not a view, so the caller may change it in place.
    return out.view(*x.shape[:-1], -1).detach()


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """`grad.T @ x`. As a batch of images, the threads share out the rows and read each once."""
    (count, inputs), outputs = x.shape, grad.size(1)
    if count < _ROUND:
        return grad.T @ x
    # oneDNN is faster with the wide side as its output, but only many rows repay the transpose.
    if inputs > outputs and count > 128 * outputs:
        return _weight_gradient(grad, x).T
    even = count // _ROUND * _ROUND
    images = _images(x[:even], _BATCH), (outputs, inputs, 1, 1), _images(grad[:even], _BATCH)
    out = conv2d_weight(*images, dilation=_DILATION).flatten(1)
    return out.addmm_(grad[even:].T, x[even:])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        plain = torch.is_grad_enabled() or modes.batched(grad) or modes.autocasting()
        rows, grad_x, grad_weight = _rows(grad), None, None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ weight if plain else _convolve(rows.view(grad.shape), weight.T, None)
        if x is not None:
            grad_weight = rows.T @ _rows(x) if plain else _weight_gradient(_rows(x), rows)
            # Callers expect the weight's own layout: see `contiguous_grad`.
            if not modes.batched(grad) and grad_weight.stride() != weight.stride():
                grad_weight = torch.empty_like(weight).copy_(grad_weight)
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None
