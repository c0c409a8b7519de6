"""The fused product on any backend, its transpose and their gradients.

The sparse product and the sampled dense product (SDDMM) are each other's gradients, so gradients
of any order need nothing else, and none builds an [edges, features] tensor.
"""

import torch
from torch import Tensor

from gcn_ext.core.scatter import column
from gcn_ext.kernels.sparse import cpu
from gcn_ext.kernels.sparse.backend import Backend, Layout, Positions
from gcn_ext.operator.matrix import Matrix
from gcn_ext.runtime.autocast import full_precision
from gcn_ext.runtime.autograd import Context, Gradients, is_batched, release


def multiply(x: Tensor, matrix: Matrix, transposed: bool, backend: Backend) -> Tensor:
    """`matrix @ x` or `matrix.T @ x` for `x` of [N, F], or of [N, C, F] for entries of [E, C]."""
    if torch.is_grad_enabled():
        if not matrix.reused and (matrix.is_learnable() or (x.requires_grad and matrix.borrowed)):
            return _Product.apply((matrix, transposed, backend), x, matrix.derived(Matrix.entries))
        if x.requires_grad:
            return _Product.apply((matrix, transposed, backend), x)
    if matrix.in_numpy is not None and backend is cpu.BACKEND and x.numel():
        return matrix.in_numpy.multiply(x, transposed)
    if (loaded := matrix.memo.get((backend.layout, transposed))) is None:
        loaded = _load(matrix, transposed, backend)
    if not loaded or not x.numel():
        size = matrix.edges.num_src if transposed else matrix.edges.num_dst
        return x.new_zeros(size, *x.shape[1:])
    return backend.multiply((x.detach() if x.requires_grad else x).contiguous(), loaded)


def _load(matrix: Matrix, transposed: bool, backend: Backend) -> object:
    """Hand the matrix to the backend, and keep the result. That is False if it has no entries."""
    edges = matrix.edges
    loaded: object
    if backend.skips_ones and matrix.is_unweighted():
        loaded = edges.size > 0 and _layout(matrix, transposed, backend).load(None)
    elif not len(entries := matrix.derived(Matrix.entries).detach()):
        loaded = False
    elif backend is cpu.BACKEND and not matrix.shares_layout:
        loaded = cpu.load_once(_positions(matrix, transposed), entries)
    else:
        loaded = _layout(matrix, transposed, backend).load(entries)
    matrix.memo[backend.layout, transposed] = loaded
    if matrix.reused and (backend.layout, not transposed) in matrix.memo:
        matrix.memo.pop(Matrix.entries, None)  # each direction has its own copy of them now
    return loaded


def is_loaded(matrix: Matrix, transposed: bool, backend: Backend) -> bool:
    """Whether the backend has this matrix, or all those that were derived to stand for it."""
    if (backend.layout, transposed) in matrix.memo:
        return True
    derived = [m for kept in matrix.memo.values() for m in (kept if type(kept) is list else [kept])]
    parts = [part for part in derived if isinstance(part, Matrix)]
    return bool(parts) and all(is_loaded(part, transposed, backend) for part in parts)


def _positions(matrix: Matrix, transposed: bool) -> Positions:
    edges = matrix.edges
    src, dst = edges.tensors
    diagonal = edges.num_dst if matrix.has_diagonal else 0
    zero_loops = edges.has_loops and matrix.factors.diagonal is not None
    if transposed:
        return Positions(src, dst, (edges.num_src, edges.num_dst), diagonal, zero_loops)
    return Positions(dst, src, (edges.num_dst, edges.num_src), diagonal, zero_loops)


def _layout(matrix: Matrix, transposed: bool, backend: Backend) -> Layout:
    """The entries' sorted order, made on first use. Inference never needs the transpose's."""
    positions, memo = _positions(matrix, transposed), matrix.edges.memo
    key = backend.layout, transposed, positions.diagonal, positions.zero_loops
    if (layout := memo.get(key)) is None:
        layout = backend.layout(positions)
        if matrix.shares_layout:
            memo[key] = layout
    return layout


def _multiply_gradient(grad: Tensor, matrix: Matrix, transposed: bool, backend: Backend) -> Tensor:
    """`multiply` in a backward pass. That may run under vmap, where no kernel can."""
    if not is_batched(grad):
        return multiply(grad, matrix, transposed, backend)
    positions, entries = _positions(matrix, transposed), matrix.derived(Matrix.entries)
    rows, columns = positions.listed()
    factors = column(entries, grad) if grad.ndim == 2 else entries.unsqueeze(-1)
    messages = factors * grad.index_select(0, columns.long())
    zeros = messages.new_zeros(positions.shape[0], *grad.shape[1:])
    return zeros.index_add(0, rows.long(), messages)


class _Product(torch.autograd.Function):
    """`entries` are the matrix's own. They are passed if autograd has to know of them."""

    @staticmethod
    def forward(
        ctx: Context, call: tuple[Matrix, bool, Backend], x: Tensor, entries: Tensor | None = None
    ) -> Tensor:
        if entries is not None:
            ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, entries)
        ctx.call = call
        return multiply(x, *call)  # autograd is off here, so this runs the kernel

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        saved, (matrix, transposed, backend) = ctx.saved_tensors, release(ctx, "call")
        if not saved:
            return None, _multiply_gradient(grad, matrix, not transposed, backend)
        (x, entries), grad_x, grad_entries = saved, None, None
        if entries is not matrix.memo[Matrix.entries]:
            matrix = matrix.with_entries(entries)  # a hook has stored or recomputed them
        if ctx.needs_input_grad[1]:
            grad_x = _multiply_gradient(grad, matrix, not transposed, backend)
        if x is not None:
            left, right = (x, grad) if transposed else (grad, x)
            if is_batched(grad):
                grad_entries = _sddmm_per_edge(left, right, matrix)
            else:
                grad_entries = _Sddmm.apply(left, right, matrix, backend)
        return None, grad_x, grad_entries


@full_precision
def sddmm(left: Tensor, right: Tensor, matrix: Matrix, backend: Backend) -> Tensor:
    """The entries of `left @ right.T` where `matrix` has its own."""
    positions = _positions(matrix, False)
    count = len(positions.rows) + positions.diagonal
    if not count or not left.numel():
        return left.new_zeros(count, *left.shape[1:-1])
    if left.shape[1:] == (1,):  # two gathers are faster than any sampled product
        rows, columns = positions.listed()
        return left.flatten().index_select(0, rows) * right.flatten().index_select(0, columns)
    layout, left, right = _layout(matrix, False, backend), left.detach(), right.detach()
    # Edges often come sorted by source, and the transpose then has them in their own order.
    if layout.reorders and not (of_transpose := _layout(matrix, True, backend)).reorders:
        layout, left, right = of_transpose, right, left
    return layout.sddmm(left.contiguous(), right.contiguous())


def _sddmm_per_edge(left: Tensor, right: Tensor, matrix: Matrix) -> Tensor:
    rows, columns = _positions(matrix, False).listed()
    return (left.index_select(0, rows.long()) * right.index_select(0, columns.long())).sum(-1)


class _Sddmm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, left: Tensor, right: Tensor, matrix: Matrix, backend: Backend
    ) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.call = matrix, backend
        return sddmm(left, right, matrix, backend)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        (left, right), (matrix, backend) = ctx.saved_tensors, release(ctx, "call")
        matrix = matrix.with_entries(grad)
        grad_left = _multiply_gradient(right, matrix, False, backend)
        return grad_left, _multiply_gradient(left, matrix, True, backend), None, None
