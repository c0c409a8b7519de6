"""The fused product for features with batch dimensions, and for weights that differ along them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import arrays, product
from gcn_ext.kernels.backend import Backend
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.pattern import Pattern

_ALONE_FROM = 2**16  # edges; a sample with so many repays a call of its own
_UNVIEWED_FROM = 2**14  # numbers


def in_order(
    x: Tensor, first: Sequence[int], function: Callable[[Tensor], Tensor], last: bool = True
) -> Tensor:
    """`function` of `x` with the dimensions `first` moved to the front, and then moved back.

    The others go in the order in which they lie in memory, so that flattening them copies nothing.
    """
    rest = [dim for dim in range(x.ndim - last) if dim not in first]
    order = [*first, *sorted(rest, key=x.stride().__getitem__, reverse=True), *[x.ndim - 1] * last]
    out, back = function(x.permute(order)), [order.index(dim) for dim in range(x.ndim)]
    if out.requires_grad and out.numel() >= _UNVIEWED_FROM and modes.recording():
        return _Permuted.apply(out, back, order)
    return out.permute(back)


class _Permuted(torch.autograd.Function):
    """`permute`, but no view to autograd, which copies the gradient of a write to a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: list[int], back: list[int]) -> Tensor:
        ctx.back = back
        return x.permute(order).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.permute(ctx.back), None, None


def multiply(x: Tensor, matrix: Matrix, backend: Backend, flipped: bool) -> Tensor:
    """The product with `x` of [..., N, F], which broadcasts against `matrix.samples()`."""
    edges, shape = matrix.edges, matrix.samples()
    if x.ndim == 2 and not shape:
        return product.fused(x, matrix, backend, flipped)
    x = x.expand(torch.broadcast_shapes(x.shape, shape)) if shape else x
    nodes, height = x.ndim - 2, edges.num_src if flipped else edges.num_dst
    own = [dim + x.ndim - len(shape) for dim, size in enumerate(shape) if size != 1]
    count, last = math.prod(shape), x.ndim - 1 not in own

    def nodes_first(h: Tensor) -> Tensor:
        width = math.prod(h.shape[1 + len(own) :])
        flat = h.reshape(len(h), count, width) if shape else h.reshape(len(h), width)
        out = product.fused(
            flat, matrix.derived(_edges_first) if shape else matrix, backend, flipped
        )
        return out.view(height, *h.shape[1:])

    def samples_first(h: Tensor) -> Tensor:
        trailing = h.shape[len(own) + 1 :]
        flat, parts = h.reshape(count, x.size(-2), math.prod(trailing)), matrix.derived(_parts)
        if len(parts) == 1:
            out = product.fused(flat.flatten(0, 1), parts[0], backend, flipped)
        else:
            out = torch.cat([product.fused(*pair, backend, flipped) for pair in zip(flat, parts)])
        return out.view(*h.shape[: len(own)], height, *trailing)

    if not shape or backend.broadcasts:
        return in_order(x, [nodes, *own], nodes_first, last)
    return in_order(x, [*own, nodes], samples_first, last)


def _flat_entries(matrix: Matrix) -> Tensor:
    """[samples, entries]."""
    entries = matrix.entries(matrix.has_diagonal()).movedim(-2, -1)
    return entries.reshape(math.prod(matrix.samples()), entries.size(-1))


def _edges_first(matrix: Matrix) -> Matrix:
    """The matrix with entries of [E, samples, 1]."""
    return product.with_entries(matrix, _flat_entries(matrix).T.unsqueeze(-1).contiguous())


def _parts(matrix: Matrix) -> list[Matrix]:
    """A matrix for each sample, or for small ones a single block-diagonal matrix."""
    entries, edges, diagonal = _flat_entries(matrix), matrix.edges, matrix.has_diagonal()
    if entries.size(1) >= _ALONE_FROM and len(entries):
        return [product.with_entries(matrix, row) for row in entries]
    count, blocks = edges.memo.get(("blocks", diagonal), (None, None))
    if count != len(entries):  # only the latest is kept, as batch sizes may vary
        blocks = block_diagonal(edges, diagonal, len(entries))
        edges.memo["blocks", diagonal] = len(entries), blocks
    return [Matrix(blocks, matrix.dtype, entries.flatten())]


def block_diagonal(edges: Pattern, diagonal: bool, count: int) -> Pattern:
    """The entries of `count` copies of a matrix on `edges`, one after the other."""
    rows, columns = edges.entries(diagonal)
    copy = arrays.arange(count, rows).unsqueeze(1)
    src, dst = (columns + copy * edges.num_src).flatten(), (rows + copy * edges.num_dst).flatten()
    return Pattern(src, dst, count * edges.num_src, count * edges.num_dst, edges.kind)
