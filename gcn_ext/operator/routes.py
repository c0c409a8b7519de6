"""The routes by which a product can run, and the choice among them.

The choice follows the call's `Mode`, and asks `custom_ops` what compiled code can hand to it.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeGuard

import torch
from torch import Tensor

from gcn_ext.checks import FLOATS
from gcn_ext.core.scatter import axis, column
from gcn_ext.graph.numpy_edges import ID_TYPES
from gcn_ext.graph.weights import is_constant
from gcn_ext.kernels.buffers import is_large
from gcn_ext.kernels.sparse import cpu, csr, numpy_matrix
from gcn_ext.kernels.sparse.backend import Backend
from gcn_ext.operator import batched, custom_ops, dense, product
from gcn_ext.operator.matrix import Matrix
from gcn_ext.runtime.autograd import hooks_saved_tensors
from gcn_ext.runtime.mode import PLAIN_TENSORS, Mode, sizes_satisfy

if TYPE_CHECKING:
    from gcn_ext.operator.bound import BoundOperator

# A route gives `M @ x` as a new tensor, for `x` of [..., N, F] in the dtype of M.
Route = Callable[["BoundOperator", Tensor], Tensor]
Shortcut = Literal["sorted", "unsorted", "per_edge"]

SHORTCUT_BELOW = 2**15  # edges
# Edges times features. Fewer cost a CPU less than calling an autograd function or custom op.
TINY_BELOW = 2**15
_SORTS_FROM = 7  # features
_LEARNABLE_BELOW = 2**17  # edges times features
_DENSE_FROM = 4096  # edges
# A GPU sorts a graph whose messages have added up to so many times `GPU_FUSES_FROM`. By then, they
# have cost several times as much as the sort, so little is lost if the graph never comes again.
_SORTS_AFTER = 4
_PIECE = 2**24  # numbers in the messages that are made at once


def choose_shortcut(
    ids: Tensor,
    sizes: tuple[int, int],
    weight: object,
    x: Tensor,
    mode: Mode,
    lean_width: int | None,
) -> Shortcut | None:
    """How `small.py` serves a call, if it does. `choose_route` is then never asked.

    The mode must be `USUAL`, or on a GPU, that of a tiny graph. A layer gives its `lean_width` if
    it adds no loops and passes messages once. Its built-in is then so quick that more calls need
    the shortcut. It does not ask whether the graph is new, so that equal calls give equal bits.
    """
    if not (edges := ids.shape[-1]) or ids.dtype not in ID_TYPES or ids.device != x.device:
        return None
    if type(x) is not Tensor or x.layout is not torch.strided:
        return None
    if weight is not None and not _is_usual(weight, edges, x):
        return None
    if mode.gpu:
        return "per_edge"
    # The shortcut takes batch dimensions edge by edge.
    if x.ndim != 2 and not _has_few_messages(edges, x, TINY_BELOW):
        return None
    width = math.inf if lean_width is None else lean_width
    if weight is not None and not is_constant(weight):
        return "per_edge" if edges * width < _LEARNABLE_BELOW else None
    # On narrow features, the built-in would finish with a new graph before we had sorted it.
    if width < _SORTS_FROM and numpy_matrix.HAS_UNSORTED:
        return "unsorted"
    is_small = edges < SHORTCUT_BELOW and not is_large(x)
    return "sorted" if is_small and not _is_nearly_complete(edges, *sizes) else None


def choose_route(M: "BoundOperator", x: Tensor) -> Route:
    """The first route that applies. The manual's page on the architecture has them as a table."""
    mode = M.mode
    if M.observer is not None:
        return M.observer
    if mode.compiled:
        # A lean built-in would finish with a new graph before we had sorted it.
        limit = 16 * TINY_BELOW if M.builtin.lean and not M.graph.held else 2 * TINY_BELOW
        if _is_tiny(M, x, limit):
            return plain
        if M.graph.edges.is_list and custom_ops.takes_recipe(M):
            return custom_ops.multiply_by_recipe

    matrix = M.matrix or M.prepared()
    # The values of a matrix that is reused are our own plain copy, and have no say in the route.
    edges, values = matrix.edges, None if matrix.reused else matrix.factors.values
    if mode.compiled and edges.is_list and custom_ops.takes_values(matrix, mode):
        return compiled_values
    if type(x) not in PLAIN_TENSORS or (values is not None and type(values) not in PLAIN_TENSORS):
        return plain
    if not edges.checked or (mode.captured and not _is_loaded(M, x)):
        return plain
    if not edges.is_list:
        is_full = edges.size == edges.num_src**2 == edges.num_dst**2
        return dense_matrix if is_full and matrix.reused and mode.kernel != "per_edge" else plain
    if mode.kernel == "per_edge" or (mode.gpu and _is_small_for_gpu(M, x)):
        return plain_prepared if matrix.reused and mode.caches else plain

    per_feature = values is not None and edges.is_per_feature(values)
    if mode.kernel == "cpu" and not per_feature:
        if not matrix.reused and _is_tiny(M, x, 2 * TINY_BELOW):
            return plain_prepared
        if _is_nearly_complete(edges.size, edges.num_src, edges.num_dst):
            return dense_list
    if values is not None and (per_feature or x.numel() < 2 * values.numel()):
        return fused_values
    if mode.gpu and choose_backend(M).skips_ones:
        if matrix.factors.values is None:
            return fused_values
        if matrix.reused and M.graph.weight is None:  # its values only leave out the self-loops
            return fused_ones
    return fused


def choose_backend(M: "BoundOperator") -> Backend:
    """The library whose sparse kernels the fused routes call."""
    if M.builtin.backend is None:
        return cpu.BACKEND if M.mode.kernel == "cpu" else csr.BACKEND
    # Only DGL takes weights per feature, and it has the best kernel for them.
    if M.mode.kernel == "cpu" and not M.per_feature:
        return cpu.BACKEND
    return M.builtin.backend(M.graph.edges.device, M.mode)


def _is_usual(weight: object, edges: int, x: Tensor) -> TypeGuard[Tensor]:
    """Whether it is a plain tensor on the device of `x`, with one float for each edge."""
    if not (isinstance(weight, Tensor) and type(weight) in PLAIN_TENSORS):
        return False
    found = weight.shape, weight.layout, weight.device
    return found == ((edges,), torch.strided, x.device) and weight.dtype in FLOATS


def _is_nearly_complete(edges: int, num_src: int, num_dst: int) -> bool:
    """Whether a list of so many edges is faster as a dense matrix, on a CPU."""
    return edges >= _DENSE_FROM and 2 * edges > num_src * num_dst


def _has_few_messages(edges: int, x: Tensor, limit: int) -> bool:
    """Whether all the messages together hold fewer numbers than `limit`."""
    return edges * x.numel() < limit * x.shape[-2]


def _is_tiny(M: "BoundOperator", x: Tensor, limit: int) -> bool:
    is_tiny = _has_few_messages(M.graph.edges.size, x, limit)
    return not M.mode.gpu and (sizes_satisfy(is_tiny) if M.mode.compiled else is_tiny)


def _is_small_for_gpu(M: "BoundOperator", x: Tensor) -> bool:
    """Whether sorting may not pay. It does on a `Graph` that is held, or on one that keeps coming.

    A GPU's last bits vary anyway, so here alone, the route may depend on earlier calls.
    """
    graph, edges, mode = M.graph, M.edges, M.mode
    numbers = edges.size * x.numel() // max(x.shape[-2], 1)
    builtin_fuses = M.builtin.fuses or graph.origin != "edge_index"
    if graph.held or not mode.is_small_for_gpu(numbers, builtin_fuses):
        return False
    # A checkpoint's two runs must save the same tensors.
    if mode.is_tiny_for_gpu(numbers) or hooks_saved_tensors():
        return True
    so_far = edges.memo["numbers in messages"] = edges.memo.get("numbers in messages", 0) + numbers
    return mode.is_small_for_gpu(so_far / _SORTS_AFTER)


def _is_loaded(M: "BoundOperator", x: Tensor) -> bool:
    """Whether nothing is left to prepare. What is prepared under capture is not yet computed."""
    both = x.requires_grad and torch.is_grad_enabled()
    matrix, sides = M.prepared(), [False, True] if both else [M.transposed]
    return matrix.reused and all(product.is_loaded(matrix, s, choose_backend(M)) for s in sides)


def fused(M: "BoundOperator", x: Tensor) -> Tensor:
    """One sparse matrix, with the degrees, the loops and λ multiplied in."""
    matrix = M.matrix or M.prepared()
    is_flat = x.ndim == 2 and not matrix.sample_shape
    return (product if is_flat else batched).multiply(x, matrix, M.transposed, choose_backend(M))


def fused_values(M: "BoundOperator", x: Tensor) -> Tensor:
    """The edges' own values, where scaling `x` costs less than scaling each edge."""
    values, backend = M.prepared().derived(_values_alone), choose_backend(M)
    return _with_factors(M, x, lambda h: batched.multiply(h, values, M.transposed, backend))


def fused_ones(M: "BoundOperator", x: Tensor) -> Tensor:
    """As `fused_values`, with self-loops counted as edges and taken off the diagonal again."""
    return fused_values(M.replace(M.prepared().derived(_with_ones), M.transposed, M.mode), x)


def compiled_values(M: "BoundOperator", x: Tensor) -> Tensor:
    """The compiler traces the normalisation, and a custom operator multiplies by the values."""
    multiply = functools.partial(custom_ops.multiply_by_values, M.prepared(), M.transposed)
    return _with_factors(M, x, multiply)


def plain(M: "BoundOperator", x: Tensor) -> Tensor:
    """Ordinary torch operations: gather, scale and sum on a list, or `matmul` on a matrix."""
    edges, values = M.prepared().edges, M.prepared().factors.values
    return _with_factors(M, x, lambda h: edges.multiply(values, h, M.transposed))


def plain_prepared(M: "BoundOperator", x: Tensor) -> Tensor:
    """As `plain` on a list, but with the degrees and the loops multiplied in once for all calls.

    Deterministic mode brings graphs of any size here, so their messages are made in pieces.
    """
    edges, entries = M.prepared().derived(Matrix.as_one_list)
    step = max(_PIECE * x.shape[-2] // max(x.numel(), 1), 1)
    if edges.size <= step:
        return edges.multiply(entries, x, M.transposed)

    def piece(start: int) -> Tensor:
        src, dst = (ids[start : start + step] for ids in edges.tensors)
        values = None if entries is None else entries.narrow(axis(entries), start, len(src))
        return edges.with_ends(src, dst).multiply(values, x, M.transposed)

    return functools.reduce(torch.add, map(piece, range(0, edges.size, step)))


def dense_matrix(M: "BoundOperator", x: Tensor) -> Tensor:
    return dense.multiply_matrix(x, M.prepared(), M.transposed, choose_backend(M))


def dense_list(M: "BoundOperator", x: Tensor) -> Tensor:
    return dense.multiply_list(x, M.prepared(), M.transposed, choose_backend(M))


def _with_ones(matrix: Matrix) -> Matrix:
    diagonal = matrix.diagonal() - matrix.loop_shares(None, last=False)
    return Matrix(
        matrix.edges, matrix.dtype, matrix.factors._replace(values=None, diagonal=diagonal)
    )


def _values_alone(matrix: Matrix) -> Matrix:
    return matrix.with_values(matrix.edges, matrix.factors.values)


def _with_factors(M: "BoundOperator", x: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    """`M @ x`, where `multiply` applies the edges' values but not the degrees or the diagonal."""
    matrix = M.prepared()
    _, dst, src, diagonal = matrix.factors
    before, after = (dst, src) if M.transposed else (src, dst)
    if before is not None and before is after:
        # A product has the cheaper gradient, and the reciprocal of a square root does not overflow.
        scale = column(before.reciprocal(), x)
        out = multiply(x * scale) * scale
    else:
        out = multiply(x if before is None else x / column(before, x))
        out = out if after is None else out / column(after, x)
    if not matrix.has_diagonal:
        return out
    # A block or a shard has more sources than destinations, and the diagonal covers the first.
    size, surplus = matrix.edges.num_dst, matrix.edges.num_src - matrix.edges.num_dst
    own = column(diagonal, x) * (x.narrow(-2, 0, size) if surplus else x)
    if M.transposed and surplus:
        own = torch.nn.functional.pad(own, (0, 0, 0, surplus))
    return out + own
