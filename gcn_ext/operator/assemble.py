"""Make the matrix of a graph and a recipe, or find it among those that the graph keeps."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core.conventions import Convention
from gcn_ext.core.normalise import normalise
from gcn_ext.core.scatter import column
from gcn_ext.core.spectrum import rescale, scaled_laplacian
from gcn_ext.graph import cache
from gcn_ext.graph.graph import Graph
from gcn_ext.graph.weights import is_constant
from gcn_ext.kernels.sparse.numpy_matrix import NumpyMatrix
from gcn_ext.operator.lambda_max import Lambda, lambda_per_node, refuse_tiny, resolve_default
from gcn_ext.operator.matrix import Matrix
from gcn_ext.runtime.autograd import outside_inference_mode
from gcn_ext.runtime.mode import Mode

MOST_MATRICES = 8  # for one graph, since a λ or a `degree` may be new at every call


class Recipe(NamedTuple):
    """All that a matrix depends on, besides its graph and its dtype."""

    rule: Convention
    degree: Tensor | None = None  # of the graph that this one was sampled from
    lambda_max: Lambda | None = None  # with one, the matrix is the scaled Laplacian


def prepare(graph: Graph, recipe: Recipe, dtype: torch.dtype, mode: Mode) -> Matrix:
    """The matrix. A reusable graph keeps it for later calls, if the mode allows."""
    if not mode.eager:
        return assemble(graph, recipe, dtype, mode)
    has_tensors = recipe.degree is not None or (
        recipe.lambda_max is not None and isinstance(recipe.lambda_max, Tensor)
    )
    # A GPU sums degrees in any order, so those from before deterministic mode will not do in it.
    key = (_by_content(recipe, mode) if has_tensors else recipe), dtype, mode.ordered
    matrices = graph.matrices if key[0] is not None else None
    found = None if matrices is None else matrices.get(key)
    # Assembling a shard takes exchanges, so if any rank has to, then all do.
    must = graph.edges.barrier(found is None, recipe.rule, recipe.lambda_max, dtype, graph.weight)
    if found is not None and not must:
        return found
    if matrices is None or not mode.caches:
        return assemble(graph, recipe, dtype, mode)

    with outside_inference_mode():
        if has_tensors:  # copies, since the matrix must not follow later writes to them
            recipe = Recipe._make(
                t.detach().clone() if isinstance(t, Tensor) else t for t in recipe
            )
        matrix = assemble(graph, recipe, dtype, mode)
    # Only a weighted graph is likely to come again with other values on the same edges.
    matrix.reused, matrix.shares_layout = True, graph.weight is not None
    matrices[key] = matrix
    cache.keep_newest(matrices, MOST_MATRICES)
    edges, weight = graph.edges, graph.weight
    cache.note_growth(edges.num_src + (edges.size if weight is None else weight.numel()))
    return matrix


def _by_content(recipe: Recipe, mode: Mode) -> Hashable | None:
    """A key for a recipe that holds tensors, or None if its matrix cannot be kept."""
    tensors = [part for part in recipe if isinstance(part, Tensor)]
    if mode.gpu or not all(map(is_constant, tensors)):
        return None
    return tuple(
        (t.dtype, t.shape, cache.digest(t)) if isinstance(t, Tensor) else t for t in recipe
    )


def assemble(graph: Graph, recipe: Recipe, dtype: torch.dtype, mode: Mode) -> Matrix:
    """Check the weights in `dtype`, normalise them, and scale the result by λ if there is one."""
    rule, degree, lambda_max = recipe
    edges, weight, signed = graph.edges_for(mode), graph.weight, graph.signed
    if weight is not None:
        weight = weight if weight.dtype is dtype else weight.to(dtype)
        # Weights per feature are many. If they give no degrees, `GraphConv` checks its result.
        if signed and mode.readable and not (rule.counts_edges and graph.per_feature):
            checks.finite("edge_weight", weight)
    if degree is not None:
        degree = column(degree.to(dtype), weight)
        if mode.readable and not ((degree >= 0) & (degree < torch.inf)).all():
            checks.finite("degree", degree)
            signed = True
    if lambda_max is not None:
        lambda_max = resolve_default(lambda_max, rule, signed)

    # NumPy is the faster on a small graph, but it takes only constants of one dimension.
    is_simple = weight is None or (graph.matrices is not None and weight.ndim == 1)
    small = edges.in_numpy if is_simple and degree is None else None
    values = weight.numpy() if small and weight is not None else weight
    check = signed and mode.readable
    if isinstance(lambda_max, float):
        value, lambda_max = refuse_tiny(lambda_max, dtype), None
        factors = scaled_laplacian(small or edges, values, rule, dtype, value, check)
    else:
        factors = normalise(small or edges, values, rule, dtype, degree, check)

    matrix = Matrix(edges, dtype, factors)
    if lambda_max is not None:
        per_node = lambda_per_node(lambda_max, matrix, graph, rule, mode)
        matrix = Matrix(edges, dtype, rescale(matrix.factors, per_node))
    elif small is not None:
        matrix.in_numpy = NumpyMatrix(small.entries(factors, dtype), small)
    if weight is not None and mode.eager and graph.per_feature:  # such weights are not copied
        matrix.borrowed = not weight.is_inference()
    return matrix
