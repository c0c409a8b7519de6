"""X Wᵀ + b, by the fastest means for dense or sparse features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gcn_ext.core import modes
from gcn_ext.core.filters import contiguous_grad
from gcn_ext.core.graph import Matrix, read_sparse
from gcn_ext.core.recipe import wide
from gcn_ext.kernels import cpu, csr, large
from gcn_ext.kernels.prepare import prepare_structure
from gcn_ext.kernels.product import Product

_LARGE_FROM = 2**25  # multiplications
_COPY_FROM = 1024  # rows; fewer do not repay a copy of the weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and bias.dtype != weight.dtype:
        bias = bias.to(weight.dtype)
    if x.layout != torch.strided:
        out = _sparse_linear(x, weight)
        return out if bias is None else out + bias
    if x.is_cpu and x.dtype in (torch.float32, torch.float64) and modes.eager():
        is_large = x.numel() * weight.size(0) >= _LARGE_FROM and not modes.autocasting()
        if x.numel() >= _COPY_FROM * x.size(-1) and not (is_large and large.convolves(x, weight)):
            weight = _long_rows(weight)
        if is_large:
            return large.linear(x, weight, bias)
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
