"""The fused product on any backend, its transpose and their gradients.

The sparse product and the sampled dense product are each other's gradients, so gradients of any
order need nothing else, and none builds an [edges, features] tensor.
"""

from typing import Any

import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import arrays
from gcn_ext.kernels.backend import Backend, Layout
from gcn_ext.kernels.matrix import Matrix


def fused(x: Tensor, matrix: Matrix, backend: Backend, flipped: bool) -> Tensor:
    """`matrix @ x` or `matrix.T @ x` for `x` of [N, F], or of [N, C, F] for values of [E, C, 1]."""
    if torch.is_grad_enabled():
        # Values that are not kept may be the caller's own. Saved, they are checked for writes.
        if not matrix.kept and (matrix.learnable() or (x.requires_grad and _borrowed(matrix))):
            return _Product.apply(x, _entries(matrix), matrix, backend, flipped)
        if x.requires_grad:
            return _Product.apply(x, None, matrix, backend, flipped)
    return _multiply(x, matrix, backend, flipped)


def _borrowed(matrix: Matrix) -> bool:
    return isinstance(matrix.values, Tensor) and not matrix.values.is_inference()


def _entries(matrix: Matrix) -> arrays.Array:
    if (entries := matrix.memo.get("entries")) is not None:
        return entries
    if matrix.kept:
        entries = matrix.entries(matrix.has_diagonal())
    else:
        with modes.lasting(), torch.enable_grad():  # a later product may want their gradient
            entries = matrix.entries(matrix.has_diagonal())
    matrix.memo["entries"] = entries
    return entries


def _layout(matrix: Matrix, backend: Backend, flipped: bool) -> Layout:
    """The backend's storage, built on first use. Inference never needs the transpose."""
    edges, diagonal = matrix.edges, matrix.has_diagonal()
    loops = edges.src.shape[0] if edges.loops and matrix.diagonal is not None else 0
    key = backend.layout, flipped, diagonal, loops
    if (layout := edges.memo.get(key)) is None:
        rows, columns = edges.entries(diagonal)
        if flipped:
            layout = backend.layout(columns, rows, (edges.num_src, edges.num_dst), loops)
        else:
            layout = backend.layout(rows, columns, (edges.num_dst, edges.num_src), loops)
        if not matrix.alone:
            edges.memo[key] = layout
    return layout


def _load(matrix: Matrix, backend: Backend, flipped: bool) -> Any:
    """The matrix as `backend` holds it, or False if it has no entries."""
    entries = _entries(matrix)
    if isinstance(entries, Tensor):
        entries = entries.detach()
    loaded = entries.shape[0] > 0 and _layout(matrix, backend, flipped).load(entries)
    matrix.memo[backend.layout, flipped] = loaded
    if matrix.kept and (backend.layout, not flipped) in matrix.memo:
        matrix.memo.pop("entries", None)
    return loaded


def is_loaded(matrix: Matrix, backend: Backend, flipped: bool) -> bool:
    return (backend.layout, flipped) in matrix.memo


def _multiply(x: Tensor, matrix: Matrix, backend: Backend, flipped: bool) -> Tensor:
    if (loaded := matrix.memo.get((backend.layout, flipped))) is None:
        loaded = _load(matrix, backend, flipped)
    if not loaded or not x.numel():
        return x.new_zeros(matrix.edges.num_src if flipped else matrix.edges.num_dst, *x.shape[1:])
    return backend.multiply((x.detach() if x.requires_grad else x).contiguous(), loaded)


def _ends(matrix: Matrix) -> tuple[Tensor, Tensor]:
    rows, columns = matrix.edges.tensors().entries(matrix.has_diagonal())
    return rows.long(), columns.long()


def _transposed(grad: Tensor, matrix: Matrix, backend: Backend, flipped: bool) -> Tensor:
    if not modes.batched(grad):
        return fused(grad, matrix, backend, not flipped)
    # vmap over a backward pass, which no backend can serve
    rows, columns = _ends(matrix)[:: -1 if flipped else 1]
    entries = arrays.tensor(matrix.memo.get("entries"))
    entries = matrix.tensors().entries(matrix.has_diagonal()) if entries is None else entries
    size = matrix.edges.num_dst if flipped else matrix.edges.num_src
    messages = arrays.column(entries, grad) * grad.index_select(0, rows)
    return messages.new_zeros(size, *grad.shape[1:]).index_add(0, columns, messages)


def with_entries(matrix: Matrix, entries: Tensor) -> Matrix:
    """The matrix that these products see as having `entries`."""
    other = Matrix(matrix.edges.tensors(), matrix.dtype, entries, diagonal=matrix.diagonal)
    other.memo["entries"] = entries
    return other


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, entries: Tensor | None, *call: Any) -> Tensor:
        if entries is not None:
            ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, entries)
        ctx.call = call
        return _multiply(x, *call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, (matrix, backend, flipped) = ctx.saved_tensors, modes.last_use(ctx, "call")
        if not saved:
            return _transposed(grad, matrix, backend, flipped), None, None, None, None
        (x, entries), grad_x = saved, None
        if entries is not matrix.memo["entries"]:  # a hook has stored or recomputed them
            matrix = with_entries(matrix, entries)
        if ctx.needs_input_grad[0]:
            grad_x = _transposed(grad, matrix, backend, flipped)
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None, None, None
        left, right = (x, grad) if flipped else (grad, x)
        if modes.batched(grad):
            rows, columns = _ends(matrix)
            products = left.index_select(0, rows) * right.index_select(0, columns)
            return grad_x, products.sum(-1, keepdim=x.ndim > 2), None, None, None
        return grad_x, _Sample.apply(left, right, matrix, backend), None, None, None


@modes.full_precision
def sample(left: Tensor, right: Tensor, matrix: Matrix, backend: Backend) -> Tensor:
    """The entries of `left @ right.T` where `matrix` has its own."""
    count = matrix.edges.src.shape[0] + matrix.has_diagonal() * matrix.edges.num_dst
    if not count or not left.numel():
        return left.new_zeros((count,) if left.ndim == 2 else (count, left.size(1), 1))
    if left.shape[1:] == (1,):  # two gathers are faster than any sampled product
        rows, columns = matrix.edges.tensors().entries(matrix.has_diagonal())
        return left.flatten().index_select(0, rows) * right.flatten().index_select(0, columns)
    layout, left, right = _layout(matrix, backend, False), left.detach(), right.detach()
    # Edges often come sorted by source, and the transpose then gives them in that order.
    if layout.sorts and not (transposed := _layout(matrix, backend, True)).sorts:
        layout, left, right = transposed, right, left
    return layout.sample(left.contiguous(), right.contiguous())


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, *call: Any) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.call = call
        return sample(left, right, *call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), (matrix, backend) = ctx.saved_tensors, modes.last_use(ctx, "call")
        matrix = with_entries(matrix, grad)
        grad_left = _transposed(right, matrix, backend, True)
        return grad_left, _transposed(left, matrix, backend, False), None, None
