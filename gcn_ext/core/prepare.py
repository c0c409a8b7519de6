"""When an operator's matrix is assembled, and how long it is kept, in each of torch's modes."""

import weakref
from collections import OrderedDict
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from gcn_ext import modes
from gcn_ext.core.assemble import assemble
from gcn_ext.kernels import cache, compiled, forms, routes
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.snapshot import Snapshot
from gcn_ext.kernels.weights import is_constant

Self = TypeVar("Self", bound="Preparing")

_MOST = 8  # matrices for one graph, since a λ or a `degree` may be new at every call


class Preparing:
    """The inside of an `Operator`: a graph, a recipe for its matrix, and the product with that."""

    _flipped = False
    _fixed: Matrix | None = None  # a matrix that no recipe gives, as after dropout

    def __init__(
        self,
        graph: Snapshot,
        convention: str,
        dtype: torch.dtype,
        degree: Tensor | None = None,
        lambda_max: Any = None,
        framework: routes.Framework = None,
    ) -> None:
        dtype = dtype if dtype is torch.float64 else torch.float32
        self.graph, self._dtype, self._framework = graph, dtype, framework
        self._recipe = convention, degree, lambda_max
        self._matrices: dict[torch.dtype, Matrix] = {}
        self._ready = None  # within a layer's call, the mode and the matrix stay as they are now
        if graph.checked and modes.eager():
            self._ready = prepared(graph, convention, dtype, degree, lambda_max)
            self._matrices[dtype] = self._ready

    def is_constant(self) -> bool:
        """Whether no gradient flows into the matrix."""
        return not self._learnable()

    def _learnable(self) -> list[Tensor]:
        numbers = self.graph.weight, *self._recipe
        return [t for t in numbers if isinstance(t, Tensor) and t.requires_grad]

    def _hold(self: Self) -> Self:
        """Let a user keep this through other modes, and backward passes that free its matrix."""
        self._matrices, self._ready = OrderedDict(self._matrices), None
        matrices = weakref.ref(self._matrices)
        for t in self._learnable() if modes.recording() else []:
            t.register_hook(unserializable_hook(lambda _: (matrices() or {}).clear()))
        return self

    @property
    def _edges(self) -> Any:
        return self.graph.edges

    def _copy(self: Self) -> Self:
        other = object.__new__(type(self))
        other.graph, other._dtype, other._framework = self.graph, self._dtype, self._framework
        other._recipe, other._matrices = self._recipe, self._matrices
        other._flipped, other._fixed, other._ready = self._flipped, self._fixed, None
        return other

    def _matrix(self, dtype: torch.dtype) -> Matrix:
        graph, recipe = self.graph, (self._recipe[0], dtype, *self._recipe[1:])
        if self._fixed is not None:
            return self._fixed
        if (graph.checked or type(self._matrices) is OrderedDict) and not modes.eager():
            return assemble(graph.unkept(), *recipe)
        if graph.checked and self._learnable() and modes.saving_hooked():
            return assemble(graph, *recipe)  # a checkpoint's two runs must save alike
        if dtype in self._matrices:
            return self._matrices[dtype]
        if not graph.checked:
            return self._matrices.setdefault(dtype, assemble(graph, *recipe))
        if modes.capturing(graph.edges.tensors().src):
            return prepared(graph, *recipe)
        with modes.lasting(), torch.enable_grad():
            return self._matrices.setdefault(dtype, prepared(graph, *recipe))

    def _product(self, x: Tensor) -> Tensor:
        graph, matrix = self.graph, self._ready
        if matrix is not None and matrix.dtype is x.dtype and graph.edges.local:
            return routes.multiply(x, matrix, False, self._framework, True)
        eager = graph.checked and modes.eager() and not modes.batched(x)
        if not eager and self._fixed is None and (self.is_constant() or not modes.recording()):
            if compiled.fuses(graph.edges, graph.weight, x, graph.held):
                return compiled.propagate(x, graph.unkept(), *self._recipe, self._flipped)
        matrix, edges = self._matrix(x.dtype), graph.edges
        if self._flipped:
            return edges.gather(routes.multiply(x, matrix, True, self._framework, eager))
        return routes.multiply(edges.spread(x), matrix, False, self._framework, eager)

    def __getstate__(self) -> dict[str, Any]:
        variant, _, lambda_max = self._recipe
        recipe = {"variant": variant, "lambda_max": lambda_max, "dtype": self._dtype}
        return forms.stored(self.graph) | recipe | {"flipped": self._flipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        recipe = state["variant"], state["dtype"], None, state["lambda_max"]
        Preparing.__init__(self, forms.restored(state), *recipe)
        self._hold()._flipped = state["flipped"]


def prepared(graph: Snapshot, convention: str, dtype: torch.dtype, degree: Any, λ: Any) -> Matrix:
    """`assemble`, for an eager call."""
    memo, key = graph.memo, (convention, dtype, λ)
    if extras := degree is not None or (λ is not None and isinstance(λ, Tensor)):
        given = [t for t in (degree, λ) if isinstance(t, Tensor)]
        if graph.edges.local and all(is_constant(t) and t.is_cpu for t in given):
            key = convention, dtype, (_content(λ), _content(degree))
        else:
            memo = None
    matrix = None if memo is None else memo.get(key)
    if not graph.edges.local:  # assembling takes exchanges, so all ranks do it or none
        intent = convention, dtype, _outline(graph.weight), _outline(λ)
        matrix = None if graph.edges.meet(intent, matrix is None) else matrix
    if matrix is not None:
        return matrix
    if type(ids := graph.edges.src) is not np.ndarray and modes.capturing(ids):
        return assemble(graph.unkept(), convention, dtype, degree, λ)
    if memo is None:
        return assemble(graph, convention, dtype, degree, λ)
    with modes.lasting():
        if extras:  # the matrix must not follow later changes to them
            degree, λ = (t.detach().clone() if isinstance(t, Tensor) else t for t in (degree, λ))
        matrix = assemble(graph, convention, dtype, degree, λ)
    matrix.kept, matrix.alone = True, graph.weight is None
    size = graph.edges.src.shape[0] if graph.weight is None else graph.weight.numel()
    cache.grown(size + graph.edges.num_src + graph.edges.num_dst)
    if len(memo) >= _MOST:
        memo.pop(list(memo)[0], None)  # noqa: RUF015 (one step, so safe across threads)
    memo[key] = matrix
    return matrix


def _outline(value: Any) -> Any:
    """What must be the same on every rank of a shard. The number of edges need not be."""
    if not isinstance(value, Tensor):
        return value
    return value.ndim > 1 and (value.shape[:-2], value.shape[-1]), is_constant(value)


def _content(value: Any) -> Any:
    return (value.dtype, value.shape, cache.digest(value)) if isinstance(value, Tensor) else value
