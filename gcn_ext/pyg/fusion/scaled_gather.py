"""Messages that are neighbours' features times factors, kept as those parts."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gcn_ext.core.conventions import UNNORMALISED
from gcn_ext.core.scatter import sum_dtype
from gcn_ext.graph import cache
from gcn_ext.graph.graph import Graph
from gcn_ext.graph.ids import Ids, copy
from gcn_ext.operator.assemble import Recipe
from gcn_ext.operator.bound import BoundOperator
from gcn_ext.runtime.mode import Mode

_LEAST_DIVISOR = 1e-12  # the reciprocal of a smaller one, or its gradient, could overflow


class Step(NamedTuple):
    """One operation that the layer has applied to the messages: a reshape, or a scaling."""

    apply: Callable[..., Tensor]  # takes the messages, and then `factor` if that is a tensor
    factor: Tensor | float | None = None
    divides: bool = False
    # The factor is the same within each of so many equal parts of a message, such as its heads.
    heads: int = 1
    factor_shape: tuple[int, ...] = ()  # to expand it to, which leaves out the parts' own features


class ScaledGather(NamedTuple):
    """`features.index_select(dim, index)` after `steps`. Nobody else can write to its tensors."""

    features: Tensor
    dim: int  # of the nodes, and then of the edges
    index: Tensor  # type: ignore[assignment]
    layer: weakref.ref[object]  # that gathers them
    shape: torch.Size
    dtype: torch.dtype
    steps: tuple[Step, ...] = ()

    @property
    def heads(self) -> int:
        return math.lcm(*[step.heads for step in self.steps])

    @property
    def matrices(self) -> int:
        """How many sparse matrices the factors make: one for each head, and perhaps each sample."""
        batches = [step.factor_shape[: self.dim] for step in self.steps]
        return self.heads * max([1, *map(math.prod, batches)])

    def tensors(self) -> list[Tensor]:
        """Those that may get a gradient."""
        return [self.features, *[s.factor for s in self.steps if isinstance(s.factor, Tensor)]]

    def compute(self, tensors: Sequence[Tensor]) -> Tensor:
        """The real messages, made as the layer made them, from these in place of `tensors()`."""
        rest = iter(tensors)
        out = next(rest).index_select(self.dim, self.index)
        for step in self.steps:
            out = (
                step.apply(out, next(rest)) if isinstance(step.factor, Tensor) else step.apply(out)
            )
        return out

    def reshaped(self, apply: Callable[[Tensor], Tensor]) -> "ScaledGather | None":
        """The messages after `apply`, if that only regroups the features of each."""
        try:
            found = apply(blank := torch.empty(self.shape, dtype=self.dtype, device="meta"))
        except (RuntimeError, TypeError, IndexError):  # the real messages will give the error
            return None
        if found.dtype != self.dtype or found.shape[: self.dim + 1] != self.shape[: self.dim + 1]:
            return None
        if found is blank:
            return self
        return self._replace(shape=found.shape, steps=(*self.steps, Step(apply)))

    def scaled(
        self, apply: Callable[..., Tensor], factor: Tensor | float, divides: bool
    ) -> "ScaledGather | None":
        """The messages after `apply`, if `factor` has one number per edge, or per edge and head."""
        shape, dim = self.shape, self.dim
        if not isinstance(factor, Tensor):
            step = Step(apply, factor, divides)
            return (
                None
                if divides and not abs(factor) > _LEAST_DIVISOR
                else self._replace(steps=(*self.steps, step))
            )
        pairs = zip(reversed(factor.shape), reversed(shape))
        if factor.ndim > len(shape) or any(a not in (1, b) for a, b in pairs):
            return None
        if factor.ndim and factor.stride(-1) == 0:  # it was expanded to the messages' shape
            factor = factor[..., :1]
        sizes = (1,) * (len(shape) - factor.ndim) + factor.shape
        stop = max([dim, *[i for i, size in enumerate(sizes) if size > 1]]) + 1
        if (
            stop == len(shape) > dim + 1 or factor.is_complex()
        ):  # it differs from feature to feature
            return None
        if factor.device != self.features.device and (factor.ndim or not factor.is_cpu):
            return None
        if divides and not factor.detach().float().abs().min() > _LEAST_DIVISOR:
            return None
        # It is as the messages are in type promotion, which ranks tensors of no dimensions lower.
        dtype = torch.result_type(torch.empty(1, dtype=self.dtype, device="meta"), factor)
        heads, spread = math.prod(shape[dim + 1 : stop]), (*sizes[:dim], *shape[dim:stop])
        step = Step(apply, factor.clone(), divides, heads, spread + sizes[stop:])
        return self._replace(dtype=dtype, steps=(*self.steps, step))

    def sum(self, dst: Tensor, size: int, mode: Mode) -> Tensor:
        """The sum of the messages to each of `size` nodes. It raises if `dst` is out of range."""
        batch, heads = self.shape[: self.dim], self.heads
        nodes, dtype = self.features.size(self.dim), sum_dtype(self.dtype)
        graph = _read(
            Ids((self.index, dst), "src_dst", (nodes, size), "bipartite"), self.layer(), mode
        )
        x = self.features.reshape(*batch, nodes, heads, -1).movedim(-2, -3)
        if (weight := self._weight(dtype)) is not None:  # which may be NaN, so it is not checked
            weight = weight.mT.unsqueeze(-1)
            is_flat = weight.numel() == len(dst)
            graph = Graph.of(graph.edges, weight.reshape(-1) if is_flat else weight, reusable=False)
        M = BoundOperator(graph, Recipe(UNNORMALISED), dtype, mode)
        out = (
            M.step(x.squeeze(-3)) if heads == 1 and not M.per_sample else M.step(x).movedim(-3, -2)
        )
        return out.reshape(*batch, size, *self.shape[self.dim + 1 :]).to(self.dtype)

    def _weight(self, dtype: torch.dtype) -> Tensor | None:
        """The product of the factors, as [..., edges, heads]."""
        count, heads, weight = len(self.index), self.heads, None
        for step in self.steps:
            if (factor := step.factor) is None:
                continue
            if isinstance(factor, Tensor):
                factor = factor.to(self.features.device, dtype).expand(step.factor_shape)
                factor = factor.reshape(*step.factor_shape[: self.dim], count, step.heads)
                if 1 < step.heads < heads:
                    factor = factor.repeat_interleave(heads // step.heads, -1)
            if weight is None and isinstance(factor, Tensor) and not step.divides:
                weight = factor
                continue
            weight = self.features.new_ones(count, 1, dtype=dtype) if weight is None else weight
            weight = weight / factor if step.divides else weight * factor
        return weight


def _read(ids: Ids, layer: object, mode: Mode) -> Graph:
    """The graph of `ids`, which the cache finds by their address, or else as the layer's last one.

    A layer that adds self-loops makes the same ids at each call, but in new memory.
    """

    def check_and_copy() -> Graph:
        return Graph.of(copy(ids, mode, None))

    def last_or_new() -> Graph:
        key = "last graph", id(layer), ids.tensors[-1].dtype, cache.queue(ids.tensors[-1], mode)
        last = cache.get(key, ids.tensors, (layer,), check_and_copy, mode, only_if_repeated=True)
        return last if (last.edges.num_src, last.edges.num_dst) == ids.sizes else check_and_copy()

    key = "messages", cache.place(ids.tensors[-1], mode), ids.sizes
    return cache.get(key, ids.tensors, (ids.tensors[-1],), last_or_new, mode)
