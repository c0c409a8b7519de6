"""Choose how a product runs: fused, dense, compiled or per edge. Nothing else does."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import arrays, backend, compiled, cpu, csr, product, samples
from gcn_ext.kernels.backend import Backend
from gcn_ext.kernels.forms import SPARSE_BELOW
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.pattern import Complete, Pattern
from gcn_ext.kernels.snapshot import PLAIN

Framework = Callable[[Tensor], Backend] | None  # a layer's backend, given the features
Product = Callable[..., Tensor]

_DENSE_FROM = 0.5  # the share of entries from which a dense product is faster


def multiply(x: Tensor, matrix: Matrix, flipped: bool, framework: Framework, eager: bool) -> Tensor:
    """`matrix @ x` or `matrix.T @ x`, as a new tensor, for `x` of [..., N, F] in its dtype."""
    edges, kernel = matrix.edges, backend.chosen() if eager else "per_edge"
    if type(edges) is Complete:
        return _dense_graph(x, matrix, flipped, framework, kernel)
    if (
        kernel == "per_edge"
        or type(x) not in PLAIN
        or not (matrix.kept or matrix.values is None or type(matrix.values) in PLAIN)
    ):
        raw = compiled.product if compiled.fuses(edges, matrix.values, x) else _per_edge
        return _around(raw, x, matrix, flipped)

    shape = () if matrix.values is None else matrix.samples()
    per_feature = bool(shape) and shape[-1] > 1
    if x.is_cpu and kernel == "auto" and not (per_feature and framework):
        if edges.src.shape[0] > _DENSE_FROM * edges.num_dst * edges.num_src and not per_feature:
            return _nearly_complete(x, matrix.derived(Matrix.to_dense), matrix, flipped)
        fused = cpu.BACKEND
    elif x.is_cpu or x.is_cuda:
        fused = framework(x) if framework else csr.BACKEND
        if modes.capturing(x) and not _is_ready(matrix, fused, flipped, x):
            return _around(_per_edge, x, matrix, flipped)
    else:
        return _around(_per_edge, x, matrix, flipped)

    if not matrix.kept and (per_feature or _scales_features(matrix, x)):
        return _around(_unscaled, x, matrix, flipped, fused)
    if x.ndim == 2 and not shape:
        return product.fused(x, matrix, fused, flipped)
    return samples.multiply(x, matrix, fused, flipped)


def _scales_features(matrix: Matrix, x: Tensor) -> bool:
    """Whether it is cheaper to divide the features by the degrees than the edges."""
    return matrix.values is not None and x.numel() < 2 * matrix.values.numel()


def _is_ready(matrix: Matrix, fused: Backend, flipped: bool, x: Tensor) -> bool:
    """Whether nothing is left to prepare. What is prepared under capture is not yet computed."""
    needed = [flipped, not flipped] if x.requires_grad and torch.is_grad_enabled() else [flipped]
    return all(product.is_loaded(matrix, fused, side) for side in needed)


def _around(raw: Product, x: Tensor, matrix: Matrix, flipped: bool, *args: object) -> Tensor:
    """The product, from `raw(x, matrix, flipped)`, which multiplies by the values alone."""
    matrix = matrix.tensors()
    before, after = (matrix.dst, matrix.src) if flipped else (matrix.src, matrix.dst)
    out = raw(x if before is None else x / arrays.column(before, x), matrix, flipped, *args)
    out = out if after is None else out / arrays.column(after, x)
    if not matrix.has_diagonal():
        return out
    size, surplus = matrix.edges.num_dst, matrix.edges.num_src - matrix.edges.num_dst
    own = arrays.column(matrix.diagonal, x) * (x.narrow(-2, 0, size) if surplus else x)
    return out + (torch.nn.functional.pad(own, (0, 0, 0, surplus)) if flipped and surplus else own)


def _per_edge(x: Tensor, matrix: Matrix, flipped: bool) -> Tensor:
    """Plain message passing: gather, scale and sum."""
    edges = matrix.edges
    src, dst, size = (
        (edges.dst, edges.src, edges.num_src) if flipped else (edges.src, edges.dst, edges.num_dst)
    )
    messages = x.index_select(-2, src)
    if matrix.values is not None:
        messages = arrays.column(matrix.values, x) * messages
    return arrays.sum_by(dst, messages, size)


def _bare(matrix: Matrix) -> Matrix:
    return Matrix(matrix.edges, matrix.dtype, matrix.values)


def _unscaled(x: Tensor, matrix: Matrix, flipped: bool, fused: Backend) -> Tensor:
    return samples.multiply(x, matrix.derived(_bare), fused, flipped)


@modes.full_precision
def _dense(x: Tensor, dense: Tensor, flipped: bool) -> Tensor:
    return (dense.mT if flipped else dense) @ x


def _nearly_complete(x: Tensor, dense: Tensor, matrix: Matrix, flipped: bool) -> Tensor:
    """The product with the `dense` form of a list of edges.

    Its zeros would carry a NaN or an infinity to every node, so those take the sparse kernel.
    """
    if (x.requires_grad or dense.requires_grad) and modes.recording():
        return _NearlyComplete.apply(x, dense, matrix, flipped)
    out = _dense(x, dense, flipped)
    return out if math.isfinite(out.sum()) else samples.multiply(x, matrix, cpu.BACKEND, flipped)


class _NearlyComplete(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dense: Tensor, *call: Any) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, dense)
        ctx.call = call
        return _nearly_complete(x, dense, *call).detach()  # no view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, dense), (matrix, flipped) = ctx.saved_tensors, modes.last_use(ctx, "call")
        grad_x = grad_dense = None
        if ctx.needs_input_grad[0] and modes.batched(grad):
            grad_x = _dense(grad, dense, not flipped)
        elif ctx.needs_input_grad[0]:
            grad_x = _nearly_complete(grad, dense, matrix, not flipped)
        if x is not None:
            grad_dense = _dense(grad.mT, x, False) if flipped else _dense(x.mT, grad, False)
        return grad_x, grad_dense, None, None


def _dense_graph(
    x: Tensor, matrix: Matrix, flipped: bool, framework: Framework, kernel: str
) -> Tensor:
    if not matrix.kept or kernel == "per_edge" or modes.capturing(x):
        return _around(lambda h, *_: _dense(h, matrix.values, flipped), x, matrix, flipped)
    found = matrix.derived(_dense_or_blocks)
    if isinstance(found, Tensor):
        return _dense(x, found, flipped)
    if matrix.values.ndim == 2:
        return multiply(x, found, flipped, framework, True)
    x = x.expand(torch.broadcast_shapes(x.shape, (len(matrix.values), 1, 1)))
    out = multiply(x.flatten(-3, -2), found, flipped, framework, True)
    return out.unflatten(-2, x.shape[-3:-1])


def _dense_or_blocks(matrix: Matrix) -> Tensor | Matrix:
    """A constant matrix, or if it is mostly zeros, a sparse one with a block for each sample."""
    dense, size = matrix.to_dense(), matrix.edges.num_dst
    if not dense.is_cpu or dense.count_nonzero() >= SPARSE_BELOW * dense.numel():
        return dense
    dense = dense.flatten(0, -2)
    rows, columns = dense.nonzero().T
    src, total = rows // size * size + columns, len(dense)
    edges = Pattern(src.int(), rows.int(), total, total, "square")
    blocks = Matrix(edges, matrix.dtype, dense[rows, columns])
    blocks.kept = blocks.alone = True
    return blocks
