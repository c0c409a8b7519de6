"""Turn a caller's graph into an operator, reusing whatever earlier calls have prepared.

There are two kinds of entry. A `Structure` depends on the edges alone, and is shared by all layers.
An `Operator` also depends on the weights and the recipe, and is kept unless those are learnable.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gcn_ext.core.eigen import spectral_radii
from gcn_ext.core.graph import Graph, GraphInput, Matrix
from gcn_ext.core.recipe import Recipe, assemble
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


def prepare(given: GraphInput, recipe: Recipe, one_read: bool) -> tuple[Graph, Operator]:
    """The graph of `given`, and the operator of `recipe` on it."""
    weight, degree, lambda_max = given.weight, recipe.degree, recipe.lambda_max
    numbers = [t for t in (weight, degree, lambda_max) if isinstance(t, Tensor)]
    if numbers and torch.is_grad_enabled() and any(t.requires_grad for t in numbers):
        return _prepare_learnable(given, recipe, one_read)

    key: Hashable = _key(given), recipe
    if numbers:
        scalar = lambda_max.shape if isinstance(lambda_max, Tensor) else lambda_max
        place = None if weight is None else weight.data_ptr()
        options = recipe._replace(degree=None, lambda_max=None)
        key = _key(given), options, place, degree is None, scalar, *[t.dtype for t in numbers]
    entry = cache.find(key)
    if entry is not None and cache.same(entry.copies, (*numbers, *_tensors(given)), one_read):
        return entry.value

    with _lasting():
        shared = _structure(given, one_read)
        structure, copies = shared.value, [cache.copy(t) for t in numbers]
        matrix = assemble(
            structure.graph, None if weight is None else copies[0], recipe, check=True
        )
        if recipe.chebyshev and matrix.diagonal is not None and not matrix.diagonal.any():
            matrix = matrix._replace(diagonal=None)  # as for a normalised Laplacian with λ = 2
        value = structure.graph, structure.operator(matrix)
    owners = [_owner(given)] if weight is None else [_owner(given), weight.untyped_storage()]
    return cache.store(key, (*copies, *shared.copies), value, owners).value


def _prepare_learnable(given: GraphInput, recipe: Recipe, one_read: bool) -> tuple[Graph, Operator]:
    exact = isinstance(recipe.lambda_max, str)
    if one_read and not exact and (entry := cache.find(_key(given))) is not None:
        # Work first and check afterwards, so that one flag covers the edges and the values.
        operator = entry.value.operator(
            assemble(entry.value.graph, given.weight, recipe, check=False)
        )
        sums = [
            t.detach().sum()
            for t in (operator.values, given.weight, recipe.degree)
            if t is not None
        ]
        doubt = ~sum(sums[1:], sums[0]).isfinite()
        if cache.same(entry.copies, _tensors(given), one_read, doubt):
            return entry.value.graph, operator
    structure = prepare_structure(given, one_read)

    def solve(values: Tensor, *problem: Any) -> tuple[Tensor, Tensor]:
        edges = structure.graph.edges.src
        key = "radius", id(edges), recipe.convention
        entry = cache.find(key)
        if entry is None or not cache.same(entry.copies, [values], one_read):
            entry = cache.store(
                key, (cache.copy(values),), spectral_radii(values, *problem), [edges]
            )
        return entry.value

    matrix = assemble(structure.graph, given.weight, recipe, True, solve)
    return structure.graph, structure.operator(matrix)


def prepare_structure(given: GraphInput, one_read: bool) -> Structure:
    """The structure of `given`, whatever its weights."""
    with _lasting():
        return _structure(given, one_read).value


def _structure(given: GraphInput, one_read: bool) -> cache.Entry:
    key, tensors = _key(given), _tensors(given)
    entry = cache.find(key)
    if entry is not None and cache.same(entry.copies, tensors, one_read):
        return entry
    given.check_size()
    copies = tuple(cache.copy(t) for t in tensors)
    batch = None if given.batch is None else copies[-1]
    graph = Graph(given._replace(index=copies[: len(given.index)], batch=batch))
    return cache.store(key, copies, Structure(graph), [_owner(given)])


@contextmanager
def _lasting() -> Iterator[None]:
    """Make tensors that a later call can use in any grad mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _tensors(given: GraphInput) -> tuple[Tensor, ...]:
    return given.index if given.batch is None else (*given.index, given.batch)


def _owner(given: GraphInput) -> object:
    # A storage outlives the views, such as `adj.indices()`, that callers make anew for each call.
    return given.index[-1].untyped_storage() if given.owner is None else given.owner


def _key(given: GraphInput) -> Hashable:
    ids = given.index[-1]
    place = ids.data_ptr() if given.owner is None else id(given.owner)
    # Work that is queued on one CUDA stream may not be finished for another.
    stream = torch.cuda.current_stream(ids.device) if ids.is_cuda else None
    batched = given.batch is not None
    return place, stream, ids.shape, ids.dtype, given.form, given.num_src, given.num_dst, batched
