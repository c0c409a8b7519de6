"""Drop edges and added self-loops from a matrix that is normalised already."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gcn_ext.core.conventions import Convention
from gcn_ext.core.normalise import Factors
from gcn_ext.core.scatter import axis, column, concatenate, gather, scatter_sum
from gcn_ext.graph.graph import Graph
from gcn_ext.kernels.random import draw_mask
from gcn_ext.operator.matrix import Matrix
from gcn_ext.runtime.mode import Mode


class Draw(NamedTuple):
    """Which edges and which added loops are kept, and by how much those are scaled."""

    edges: Tensor
    loops: Tensor
    scale: float


def draw(graph: Graph, p: float, earlier: Draw | None, mode: Mode) -> Draw:
    """A draw for each edge of each sample, on top of an `earlier` one."""
    edges, weight = graph.edges, graph.weight
    shapes: tuple[tuple[int, ...], ...] = (edges.size,), (edges.num_dst,)
    if weight is not None and weight.ndim > 1:
        by_edge = (*weight.shape[:-1], 1) if graph.per_feature else tuple(weight.shape)
        shapes = by_edge, (*weight.shape[:-2], edges.num_dst, 1)
    on_edges, on_loops = (draw_mask(shape, p, edges.device, mode) for shape in shapes)
    scale = 1 / (1 - p) if p < 1 else 0.0
    if earlier is None:
        return Draw(on_edges, on_loops, scale)
    return Draw(on_edges & earlier.edges, on_loops & earlier.loops, scale * earlier.scale)


def apply(kept: Draw, matrix: Matrix, graph: Graph, rule: Convention, mode: Mode) -> Matrix:
    """What is left of `matrix`. It has the same edges, so that their sorted order serves it too."""
    edges, dtype, diagonal = matrix.edges, matrix.dtype, matrix.factors.diagonal
    factors, last = kept.edges.to(dtype) * kept.scale, rule.loops == "last"
    if diagonal is not None and not rule.laplacian:
        diagonal = column(matrix.diagonal(), factors) * (kept.loops.to(dtype) * kept.scale)
    if diagonal is not None and edges.has_loops:
        if rule.laplacian:  # whose I or D stays
            change = matrix.loop_shares(graph.weight, last, factors - 1)
            diagonal = column(matrix.diagonal(), factors) + change
        else:  # a node's own loop stands in place of an added one, and follows its edge's draw
            weight = edges.ones(dtype) if graph.weight is None else graph.weight.to(dtype)
            has_loop = edges.loop_weights(weight, last)[1]
            diagonal = torch.where(has_loop, matrix.loop_shares(weight, last, factors), diagonal)
    return Matrix(edges, dtype, Factors(_values(matrix, mode) * factors, diagonal=diagonal))


def apply_as_builtin(
    dropout: Callable[[Tensor], Tensor], matrix: Matrix, rule: Convention, mode: Mode
) -> Matrix:
    """As `apply`, but an APPNP's own `dropout` gets the entries of a list, in the built-in's order.

    That is the edges between two nodes, and then one loop for each node. So one seed drops the same
    entries as in the built-in, and a hook on `dropout` sees the same numbers.
    """
    edges, values = matrix.edges.listed(_values(matrix, mode), mode)
    if isinstance(diagonal := matrix.factors.diagonal, Tensor) and values.ndim == 1:
        diagonal = diagonal.flatten()  # a dense matrix has it as a column
    if not matrix.has_diagonal or rule.laplacian:
        return Matrix(edges, matrix.dtype, Factors(dropout(values), diagonal=diagonal))
    places = edges.without_loops()[1] if edges.has_loops and mode.readable else None
    others = values if places is None else gather(values, places)
    left = dropout(
        concatenate(others, diagonal if isinstance(diagonal, Tensor) else matrix.diagonal())
    )
    values, diagonal = left.split([others.size(axis(others)), edges.num_dst], axis(left))
    values = values if places is None else scatter_sum(values, places, edges.size)
    return Matrix(edges, matrix.dtype, Factors(values, diagonal=diagonal))


def _values(matrix: Matrix, mode: Mode) -> Tensor:
    keeps = matrix.reused and mode.caches
    return matrix.derived(Matrix.edge_values) if keeps else matrix.edge_values()
