"""Products through a dense matrix, for a graph that came as one or that joins most pairs."""

import math

import torch
from torch import Tensor

from gcn_ext.core.normalise import Factors
from gcn_ext.graph.dense_edges import SPARSE_BELOW, dense_product
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.kernels.sparse.backend import Backend
from gcn_ext.operator import batched
from gcn_ext.operator.matrix import Matrix
from gcn_ext.runtime.autograd import Context, Gradients, is_batched, is_recording, release


def multiply_matrix(x: Tensor, matrix: Matrix, transposed: bool, backend: Backend) -> Tensor:
    """The product with a constant dense matrix. One that is mostly zeros takes `backend`."""
    found = matrix.derived(_dense_or_blocks)
    if isinstance(found, Tensor):
        return dense_product(x, found, transposed)
    if (values := matrix.factors.values) is None or values.ndim < 3:  # one matrix for all samples
        return batched.multiply(x, found, transposed, backend)
    x = x.expand(torch.broadcast_shapes(x.shape, (len(values), 1, 1)))
    out = batched.multiply(x.flatten(-3, -2), found, transposed, backend)
    return out.unflatten(-2, x.shape[-3:-1])


def _dense_or_blocks(matrix: Matrix) -> Tensor | Matrix:
    """The matrix, or if it is mostly zeros, a sparse one with a block for each sample."""
    dense, size = matrix.to_dense(), matrix.edges.num_dst
    if not matrix.edges.on_host or dense.count_nonzero() >= SPARSE_BELOW * dense.numel():
        return dense
    dense = dense.flatten(0, -2)
    rows, columns = dense.nonzero().T
    src, sizes = rows // size * size + columns, (len(dense), len(dense))
    edges = EdgeList(src.int(), rows.int(), sizes, "square", checked=True, on_host=True)
    blocks = Matrix(edges, matrix.dtype, Factors(dense[rows, columns]))
    blocks.reused, blocks.shares_layout = True, False
    return blocks


def multiply_list(x: Tensor, matrix: Matrix, transposed: bool, backend: Backend) -> Tensor:
    """The product with the dense form of a list of edges.

    Its zeros would carry a NaN or an infinity to nodes that no edge leads to. So if the result is
    not finite, in either pass, `backend` works it out again.
    """
    return _guarded(x, matrix.derived(Matrix.to_dense), matrix, transposed, backend)


def _guarded(
    x: Tensor, dense: Tensor, matrix: Matrix, transposed: bool, backend: Backend
) -> Tensor:
    if (x.requires_grad or dense.requires_grad) and is_recording():
        return _Guarded.apply(x, dense, matrix, transposed, backend)
    out = dense_product(x, dense, transposed)
    return out if math.isfinite(out.sum()) else batched.multiply(x, matrix, transposed, backend)


class _Guarded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, dense: Tensor, matrix: Matrix, transposed: bool, backend: Backend
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, dense)
        ctx.call = matrix, transposed, backend
        # Detached, the result is not a view, so the caller may change it in place.
        return _guarded(x, dense, matrix, transposed, backend).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        (x, dense), (matrix, transposed, backend) = ctx.saved_tensors, release(ctx, "call")
        grad_x = grad_dense = None
        if ctx.needs_input_grad[0] and is_batched(grad):
            grad_x = dense_product(grad, dense, not transposed)
        elif ctx.needs_input_grad[0]:
            grad_x = _guarded(grad, dense, matrix, not transposed, backend)
        if x is not None:
            left, right = (x, grad) if transposed else (grad, x)
            grad_dense = dense_product(right.mT, left, False)
        return grad_x, grad_dense, None, None, None
