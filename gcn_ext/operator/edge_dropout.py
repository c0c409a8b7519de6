"""Drop edges and added self-loops from a matrix that is normalised already."""

from typing import NamedTuple

import torch
from torch import Tensor

from gcn_ext.core.conventions import Convention
from gcn_ext.core.normalise import Factors, edge_values
from gcn_ext.core.scatter import column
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
    """It has the same edges as `matrix`, so that their sorted order serves it too."""
    edges, dtype, diagonal = matrix.edges, matrix.dtype, matrix.factors.diagonal
    keeps_values = matrix.reused and mode.caches
    values = matrix.derived(Matrix.edge_values) if keeps_values else matrix.edge_values()
    factors = kept.edges.to(dtype) * kept.scale
    if diagonal is not None and not rule.laplacian:
        diagonal = column(matrix.diagonal(), factors) * (kept.loops.to(dtype) * kept.scale)
    if diagonal is not None and edges.has_loops:  # the graph's own loops have shares in it
        weight = edges.ones(dtype) if graph.weight is None else graph.weight.to(dtype)
        shares = edge_values(edges, matrix.factors._replace(values=weight), dtype)
        if rule.laplacian:  # whose I or D stays
            change = edges.loop_weights(shares * (factors - 1), last=False)[0]
            diagonal = column(matrix.diagonal(), factors) + change
        else:
            has_loop = edges.loop_weights(weight, last=False)[1]
            own = edges.loop_weights(shares * factors, last=False)[0]
            diagonal = torch.where(has_loop, own, diagonal)
    return Matrix(edges, dtype, Factors(values * factors, diagonal=diagonal))
