"""The fused product for features with batch dimensions, and for weights that differ along them."""

import math

import torch
from torch import Tensor

from gcn_ext.kernels.dense.strides import in_memory_order
from gcn_ext.kernels.sparse.backend import Backend
from gcn_ext.operator import product
from gcn_ext.operator.matrix import Matrix

_OWN_PRODUCT_FROM = 2**16  # entries; a sample with so many repays a product of its own


def multiply(x: Tensor, matrix: Matrix, transposed: bool, backend: Backend) -> Tensor:
    """The product with `x` of [..., N, F], which broadcasts against `matrix.sample_shape`."""
    edges, shape = matrix.edges, matrix.sample_shape
    if x.ndim == 2 and not shape:
        return product.multiply(x, matrix, transposed, backend)
    x = x.expand(torch.broadcast_shapes(x.shape, shape)) if shape else x
    nodes, height = x.ndim - 2, edges.num_src if transposed else edges.num_dst
    # The dimensions of `x` along which the weights differ. The others are folded into the features.
    varying = [dim + x.ndim - len(shape) for dim, size in enumerate(shape) if size != 1]
    count, keeps_last = math.prod(shape), x.ndim - 1 not in varying

    def nodes_first(h: Tensor) -> Tensor:
        width = math.prod(h.shape[1 + len(varying) :])
        flat = h.reshape(len(h), count, width) if shape else h.reshape(len(h), width)
        columns = matrix.derived(_with_a_column_per_sample) if shape else matrix
        return product.multiply(flat, columns, transposed, backend).view(height, *h.shape[1:])

    def samples_first(h: Tensor) -> Tensor:
        trailing = h.shape[len(varying) + 1 :]
        flat, parts = h.reshape(count, x.size(-2), math.prod(trailing)), matrix.derived(_parts)
        if len(parts) == 1:
            out = product.multiply(flat.flatten(0, 1), parts[0], transposed, backend)
        else:
            out = torch.cat([product.multiply(*p, transposed, backend) for p in zip(flat, parts)])
        return out.view(*h.shape[: len(varying)], height, *trailing)

    if not shape or backend.broadcasts:
        return in_memory_order(x, [nodes, *varying], nodes_first, keeps_last)
    return in_memory_order(x, [*varying, nodes], samples_first, keeps_last)


def _entries_by_sample(matrix: Matrix) -> Tensor:
    """[samples, entries]."""
    entries = matrix.entries().movedim(-2, -1)
    return entries.reshape(math.prod(matrix.sample_shape), entries.size(-1))


def _with_a_column_per_sample(matrix: Matrix) -> Matrix:
    return matrix.with_entries(_entries_by_sample(matrix).T.contiguous())


def _parts(matrix: Matrix) -> list[Matrix]:
    """A matrix for each sample, or for small ones a single block-diagonal matrix."""
    entries, edges = _entries_by_sample(matrix).contiguous(), matrix.edges.as_list()
    if entries.size(1) >= _OWN_PRODUCT_FROM and len(entries):
        return [matrix.with_entries(row) for row in entries]
    key = "repeated", matrix.has_diagonal
    count, repeated = edges.memo.get(key, (None, None))
    if count != len(entries):  # only the latest is kept, as batch sizes may vary
        repeated = edges.repeated(len(entries), matrix.has_diagonal)
        edges.memo[key] = len(entries), repeated
    return [matrix.with_values(repeated, entries.flatten())]
