"""Turn a caller's graph into an operator, reusing whatever earlier calls have prepared.

There are two kinds of entry. A `Structure` depends on the edges alone, and is shared by all layers.
An `Operator` also depends on the weights and the recipe, and is kept unless those are learnable.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gcn_ext.core.eigen import spectral_radii
from gcn_ext.core.graph import Graph, GraphInput, Matrix
from gcn_ext.core.recipe import Recipe, assemble
from gcn_ext.core.spectrum import Solver
from gcn_ext.kernels import cache
from gcn_ext.kernels.product import Operator, Pattern


class Structure:
    """A checked copy of a graph's edges, and the patterns of the matrices made from it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._patterns: dict[tuple[bool, bool], Pattern] = {}

    def operator(self, matrix: Matrix) -> Operator:
        graph, diagonal = self.graph, matrix.diagonal is not None
        key = matrix.edges is graph.edges, diagonal
        if key not in self._patterns:
            self._patterns[key] = Pattern(matrix.edges, diagonal, (graph.num_dst, graph.num_src))
        return Operator(self._patterns[key], matrix.entries())


def prepare(given: GraphInput, recipe: Recipe, on_device: bool) -> tuple[Graph, Operator]:
    """The graph of `given`, and the operator of `recipe` on it.

    `on_device` takes a GPU's way: contents are compared where they are, and one flag comes back.
    """
    weight, degree, lambda_max = given.weight, recipe.degree, recipe.lambda_max
    numbers = [t for t in (weight, degree, lambda_max) if isinstance(t, Tensor)]
    options: Hashable = recipe
    if numbers:
        recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        if recording and any(t.requires_grad for t in numbers):
            return _prepare_learnable(given, recipe, numbers, on_device)
        options = (
            recipe._replace(degree=None, lambda_max=None),
            None if weight is None else weight.data_ptr(),
            degree is None,
            lambda_max.shape if isinstance(lambda_max, Tensor) else lambda_max,
            *[t.dtype for t in numbers],
        )
    key = _key(given, on_device), options
    entry = cache.find(key)
    if entry is not None and cache.matches(entry.records, (*numbers, *_tensors(given))):
        return entry.value

    with cache.lasting(), torch.no_grad():
        shared = _structure(given, on_device)
        records = [t.detach().clone() if on_device else cache.digest(t) for t in numbers]
        # The matrix may be the weights themselves, and must not follow later changes to them.
        matrix = assemble(
            shared.value.graph, None if weight is None else weight.clone(), recipe, True
        )
        if recipe.chebyshev and matrix.diagonal is not None and not matrix.diagonal.any():
            matrix = matrix._replace(diagonal=None)  # as for a normalised Laplacian with λ = 2
        value = matrix.graph, shared.value.operator(matrix)
    owners = [t.untyped_storage() for t in (given.ids[-1], weight) if t is not None]
    return cache.store(key, (*records, *shared.records), value, shared.size, owners).value


def _prepare_learnable(
    given: GraphInput, recipe: Recipe, numbers: list[Tensor], on_device: bool
) -> tuple[Graph, Operator]:
    structure, check = None, True
    entry = cache.find(_key(given, on_device)) if on_device else None
    if entry is not None and not isinstance(recipe.lambda_max, (str, tuple)):
        # No check can fail on finite positive numbers, so one flag covers them and the edges.
        values = [t.detach().to(recipe.dtype) for t in numbers]
        zero_is_fine = [t is not recipe.lambda_max for t in numbers]
        fine = [
            ((v >= 0 if z else v > 0) & (v < math.inf)).all() for v, z in zip(values, zero_is_fine)
        ]
        if cache.matches(entry.records, _tensors(given), doubt=~torch.stack(fine).all()):
            structure, check = entry.value, False
    structure = structure or prepare_structure(given, on_device)
    matrix = assemble(structure.graph, given.weight, recipe, check, cached_solver(given, recipe))
    return structure.graph, structure.operator(matrix)


def cached_solver(given: GraphInput, recipe: Recipe) -> Solver:
    """`spectral_radii` with a memory, for a matrix that is itself made anew at every call."""

    def solve(*problem: Any) -> tuple[Tensor, Tensor]:
        ids, records = given.ids[-1], tuple(map(cache.digest, problem[:4]))
        key = "radius", ids.data_ptr(), ids.device, recipe.convention, *problem[4:]
        entry = cache.find(key)
        if entry is None or entry.records != records:
            solved = spectral_radii(*problem)
            entry = cache.store(key, records, solved, len(solved[1]), [ids.untyped_storage()])
        return entry.value

    return solve


def prepare_structure(given: GraphInput, on_device: bool) -> Structure:
    """The structure of `given`, whatever its weights."""
    return _structure(given, on_device).value


def _structure(given: GraphInput, on_device: bool) -> cache.Entry:
    key, tensors = _key(given, on_device), _tensors(given)
    entry = cache.find(key)
    if entry is not None and cache.matches(entry.records, tensors):
        return entry
    given.check()
    with cache.lasting():
        copies = [
            t.to(torch.int32, copy=True, memory_format=torch.contiguous_format) for t in tensors
        ]
        batch = None if given.batch is None else copies[-1]
        graph = Graph(given._replace(ids=tuple(copies[: len(given.ids)]), batch=batch), torch.int32)
    records = copies if on_device else map(cache.digest, tensors)
    size = graph.edges.src.size(0) + graph.num_dst
    return cache.store(key, records, Structure(graph), size, [given.ids[-1].untyped_storage()])


def _tensors(given: GraphInput) -> tuple[Tensor, ...]:
    return given.ids if given.batch is None else (*given.ids, given.batch)


def _key(given: GraphInput, on_device: bool) -> Hashable:
    """Where the ids live, which outlasts the views that callers make anew for each call."""
    ids, batch = given.ids[-1], None if given.batch is None else given.batch.dtype
    # Work that is queued on one CUDA stream may not be finished for another.
    stream = torch.cuda.current_stream(ids.device) if ids.is_cuda else None
    sizes = ids.shape, given.num_src, given.num_dst
    return ids.data_ptr(), ids.dtype, given.form, sizes, batch, on_device, stream
