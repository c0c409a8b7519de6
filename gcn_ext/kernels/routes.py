"""Choose how a call propagates its features: fused, compiled or per edge."""

import torch
from torch import Tensor

from gcn_ext.core import modes
from gcn_ext.core.filters import Propagate
from gcn_ext.core.graph import Graph, GraphInput, Matrix
from gcn_ext.core.recipe import Recipe, assemble
from gcn_ext.kernels import compiled, cpu
from gcn_ext.kernels.backend import Kernel, uses_framework
from gcn_ext.kernels.prepare import cached_solver, prepare
from gcn_ext.kernels.product import Product


def readable(x: Tensor) -> bool:
    """Whether this call may look at the values in its tensors."""
    if not modes.readable() or x.is_meta:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def propagator(
    given: GraphInput, recipe: Recipe, x: Tensor, framework: Kernel
) -> tuple[Graph | None, Propagate]:
    """The product with the matrix of `recipe`, by the fastest route that is right for this call."""
    given = _needed(given, recipe)
    if _fused(given, x):
        on_framework = uses_framework(x)
        graph, operator = prepare(given, recipe, on_device=on_framework)
        return graph, Product(operator, framework if on_framework else cpu.KERNEL).apply
    if compiled.applies(given, recipe, x):
        return None, compiled.propagator(given, recipe)
    matrix = per_edge_matrix(given, recipe, x)
    return matrix.graph, matrix.pass_messages


def surplus(given: GraphInput, x: Tensor) -> float:
    """Sources beyond the destinations, per edge. Off the fused route, 0 keeps messages narrow."""
    if given.kind == "square" or not _fused(given, x):
        return 0
    return max(given.num_src - given.num_dst, 0) / max(given.ids[-1].size(-1), 1)


def per_edge_matrix(given: GraphInput, recipe: Recipe, x: Tensor, padded: bool = True) -> Matrix:
    """The matrix of `recipe`, made from the caller's own tensors.

    In a trace it is `padded`: loops stay among the edges as zeros, so no shape depends on data.
    """
    given, check = _needed(given, recipe), readable(x)
    if not check:
        return assemble(Graph(given, padded=padded), given.weight, recipe, check)
    given.check()
    return assemble(Graph(given), given.weight, recipe, check, cached_solver(given, recipe))


def _fused(given: GraphInput, x: Tensor) -> bool:
    scalar = given.weight is None or given.weight.dim() == 1
    return scalar and readable(x) and not modes.transformed() and (x.is_cpu or x.is_cuda)


def _needed(given: GraphInput, recipe: Recipe) -> GraphInput:
    """Leave out the batch where all graphs share one λ."""
    if given.batch is not None and isinstance(recipe.lambda_max, float):
        return given._replace(batch=None)
    return given
