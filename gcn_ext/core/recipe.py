"""What a layer asks for, and the matrix that this makes of a graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcn_ext.core import checks, spectrum
from gcn_ext.core.eigen import spectral_radii
from gcn_ext.core.graph import Graph, GraphInput, Matrix
from gcn_ext.core.spectrum import LambdaMax, Solver
from gcn_ext.core.variants import CONVENTIONS, LAPLACIANS, VARIANTS, normalise


class Recipe(NamedTuple):
    """Everything besides the graph that decides a layer's matrix."""

    convention: str
    dtype: torch.dtype  # of degrees and sums
    degree: Tensor | None = None
    chebyshev: bool = False
    lambda_max: LambdaMax = None


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which features of `dtype` are summed."""
    return dtype if dtype == torch.float64 else torch.float32


def gcn_recipe(
    given: GraphInput, x: Tensor, variant: str | None, builtin: str, degree: Any
) -> Recipe:
    """The recipe for M: that of `variant`, or without one the convention named `builtin`."""
    if variant is None:
        if degree is not None:
            raise ValueError(
                "`degree` needs a `variant`. Construct the layer with `variant='sym'`."
            )
        return Recipe(builtin, wide(x.dtype))
    checks.choice("variant", variant, VARIANTS)
    if given.kind == "bipartite" and variant != "sum":
        raise ValueError(
            f"`variant={variant!r}` needs each node's own features, but a pair of features or a "
            "bipartite graph has two sets of nodes. Use `variant='sum'` or `variant=None`."
        )
    if degree is not None:
        if given.kind == "bipartite":
            raise ValueError("`degree` is for subgraphs and blocks, but this graph is bipartite.")
        degree = checks.vector("degree", degree, given.num_src, "input node", x.device)
    elif given.kind == "block" and VARIANTS[variant].src_power:
        raise ValueError(
            f"`variant={variant!r}` on a block needs the degrees of its input nodes. Pass "
            "`degree=gcn_ext.degree(full_edge_index, num_nodes=N, variant=variant)[input_nodes]`."
        )
    return Recipe(variant, wide(x.dtype), degree)


def chebyshev_recipe(
    given: GraphInput, x: Tensor, variant: str | None, builtin: str, lambda_max: Any
) -> Recipe:
    """The recipe for L̃: that of `variant`, or without one the convention named `builtin`."""
    if variant is not None:
        checks.choice("variant", variant, LAPLACIANS)
    if given.kind != "square":
        raise ValueError(
            f"A Chebyshev layer walks several steps, so `{given.name}` must join a set of nodes to "
            f"itself, but it is a {given.kind} graph. Pass a whole graph or a subgraph."
        )
    convention, lambda_max = variant or builtin, spectrum.read_lambda(lambda_max)
    if isinstance(lambda_max, Tensor):
        lambda_max = lambda_max.to(x.device)
    elif lambda_max is None and spectrum.default_is_two(
        CONVENTIONS[convention], weighted=given.weight is not None
    ):
        lambda_max = 2.0
    return Recipe(convention, wide(x.dtype), None, True, lambda_max)


def assemble(
    graph: Graph, weight: Tensor | None, recipe: Recipe, check: bool, solve: Solver = spectral_radii
) -> Matrix:
    """The matrix of `recipe`. Without `check`, no value is read, and bad ones give NaN."""
    rule, exact = CONVENTIONS[recipe.convention], isinstance(recipe.lambda_max, str)
    weighted = weight is not None
    if weight is None:
        weight = torch.ones_like(graph.edges.src, dtype=recipe.dtype)
    weight = weight.to(recipe.dtype)
    degree = None if recipe.degree is None else recipe.degree.to(recipe.dtype)
    if check and weighted:
        checks.finite("edge_weight", weight)
    if check and degree is not None:
        checks.finite("degree", degree)
    weight = weight.double() if exact else weight
    matrix = normalise(graph, weight, rule, degree, check, unit=not weighted)
    if recipe.chebyshev:
        matrix = spectrum.rescale(matrix, rule, recipe.lambda_max, check, solve)
    if exact:
        parts = [None if part is None else part.to(recipe.dtype) for part in matrix[3:]]
        return Matrix(graph, matrix.edges, matrix.values.to(recipe.dtype), *parts)
    return matrix
