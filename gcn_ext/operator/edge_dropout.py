"""Drop edges and added self-loops from a matrix that is normalised already."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gcn_ext.core.conventions import Convention
from gcn_ext.core.normalise import Factors
from gcn_ext.core.scatter import axis, column, scatter_sum
from gcn_ext.graph.graph import Graph
from gcn_ext.kernels.random import draw_mask
from gcn_ext.operator.matrix import Matrix
from gcn_ext.runtime.mode import Mode


class Draw(NamedTuple):
    """A factor for each edge and for each added loop, times `scale`. It is 0 if that is dropped."""

    edges: Tensor
    loops: Tensor
    scale: float = 1.0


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


def draw_as_builtin(matrix: Matrix, dropout: Callable[[Tensor], Tensor], mode: Mode) -> Draw:
    """What `dropout` draws for a list in PyG's order, so that one seed drops the same entries.

    That order is the edges between two nodes, and then one loop for each node.
    """
    edges, places = matrix.edges.as_list(), None
    if matrix.has_diagonal and edges.has_loops and mode.readable:
        places = edges.without_loops()[1]
    sizes = [edges.size if places is None else len(places), edges.num_dst * matrix.has_diagonal]
    shape = (*matrix.sample_shape[:-2], sum(sizes), *matrix.sample_shape[-1:])
    drawn = dropout(torch.ones(shape, dtype=matrix.dtype, device=edges.device))
    on_edges, on_loops = drawn.split(sizes, axis(drawn))
    return Draw(on_edges if places is None else scatter_sum(on_edges, places, edges.size), on_loops)


def apply(kept: Draw, matrix: Matrix, graph: Graph | None, rule: Convention, mode: Mode) -> Matrix:
    """What is left of `matrix`. It has the same edges, so that their sorted order serves it too.

    The own loops of its `graph` follow their edges' draws. With None, they follow their node's.
    """
    edges, dtype, diagonal = matrix.edges, matrix.dtype, matrix.factors.diagonal
    keeps_values = matrix.reused and mode.caches
    values = matrix.derived(Matrix.edge_values) if keeps_values else matrix.edge_values()
    on_edges, on_loops = (
        t.to(dtype) if kept.scale == 1 else t.to(dtype) * kept.scale for t in kept[:2]
    )
    if diagonal is not None and not rule.laplacian:
        diagonal = column(matrix.diagonal(), on_edges) * on_loops
    if diagonal is not None and edges.has_loops and graph is not None:
        if rule.laplacian:  # whose I or D stays
            change = matrix.loop_shares(graph.weight, rule, on_edges - 1)[0]
            diagonal = column(matrix.diagonal(), on_edges) + change
        else:
            own, has_loop = matrix.loop_shares(graph.weight, rule, on_edges)
            diagonal = torch.where(has_loop, own, diagonal)
    return Matrix(edges, dtype, Factors(values * on_edges, diagonal=diagonal))
