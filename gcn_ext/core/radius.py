"""Exact λ: solved in float64 on the CPU, with a first-order gradient in the weights."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.core.conventions import Convention
from gcn_ext.core.eigen import spectral_radii
from gcn_ext.core.normalise import normalise
from gcn_ext.kernels import arrays, samples
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.pattern import Complete, Pattern
from gcn_ext.kernels.snapshot import Snapshot

_SAME_VARIANT = (
    "Give it the layer's `variant`. A layer without one has its framework's own Laplacian, which "
    "differs on a graph with self-loops or directed edges."
)


def spectral_radius(graph: Snapshot, rule: Convention, L: Matrix, size: int) -> Tensor:
    """The spectral radius of each of the `size` graphs in `L`, which is the Laplacian of `rule`."""
    if not graph.edges.local:
        raise ValueError(
            "`lambda_max='exact'` needs the whole graph, but this is a shard. Pass a number, or "
            "None for an upper bound."
        )
    if graph.edges.is_per_feature(graph.weight):
        raise ValueError(
            "`lambda_max='exact'` needs one weight per edge, but these are per feature. Pass a "
            "number, or None for an upper bound."
        )
    fix = f"Pass `gcn_ext.lambda_max(...)` as an input. {_SAME_VARIANT}"
    modes.refuse_recording(L.edges.tensors().src, "`lambda_max='exact'`", fix)
    if isinstance(graph.edges, Complete):
        graph = graph.listed()
        L = normalise(graph.edges, graph.weight.to(L.dtype), rule, L.dtype)  # type: ignore[union-attr]
        return arrays.column(spectral_radius(graph, rule, L, size), torch.empty(0, 0, device="cpu"))

    edges, entries = graph.edges.tensors(), L.tensors().entries(True)
    gradient = entries.requires_grad or modes.transformed()
    solve = functools.partial(_remembered if gradient else _solve, edges, rule, size, gradient)
    weight = None if graph.weight is None else graph.weight.detach()
    return _Radius.apply(entries, weight, edges.src, edges.dst, graph.owners(), solve)[0]


def _solve(
    edges: Pattern, rule: Convention, size: int, gradient: bool, weight: Any, *ids: Tensor
) -> tuple[Tensor, Tensor]:
    """The radii, [size] or [B, size, 1], and their slopes in each entry."""
    src, dst, owner = (part.cpu() for part in ids)
    edges, weight = edges.like(src, dst), None if weight is None else weight.cpu().double()
    entries = normalise(edges, weight, rule, torch.float64).entries(True)
    count = math.prod(entries.shape[:-2])
    blocks = samples.block_diagonal(edges, True, count)
    owner = (owner + size * arrays.arange(count, owner).unsqueeze(1)).flatten()
    radius, slope = spectral_radii(
        entries.flatten(), blocks.dst, blocks.src, owner, count * size, gradient
    )
    if entries.ndim > 1:
        radius = radius.view(*entries.shape[:-2], size, 1)
    return radius, slope.view_as(entries)


def _remembered(
    edges: Pattern, rule: Convention, size: int, gradient: bool, weight: Any, *ids: Tensor
) -> tuple[Tensor, Tensor]:
    """`_solve` with a memory, for weights whose matrix is made anew at every call."""
    inputs = [t for t in (weight, ids[2]) if t is not None]
    before, found = edges.memo.get(("radius", rule), ([], None))
    if [t.shape for t in before] == [t.shape for t in inputs]:
        if not torch.stack([(a != b).any() for a, b in zip(before, inputs)]).any():
            return found
    found = _solve(edges, rule, size, gradient, weight, *ids)
    if ids[0].is_cuda:  # so that a later call copies nothing
        found = found[0].to(ids[0].device), found[1].to(ids[0].device)
    edges.memo["radius", rule] = [t.clone() for t in inputs], found
    return found


class _Radius(torch.autograd.Function):
    """The radii, their slopes in each entry and each entry's graph, for autograd and torch.func."""

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
        entries, weight, src, dst, owner, solve = args
        found = solve(weight, src, dst, owner)
        radius, slope = (t.to(entries.dtype, copy=True).to(entries.device) for t in found)
        return radius, slope, torch.cat([owner[dst], owner])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.size = output[0].size(arrays.axis(output[0]))
        ctx.save_for_backward(*output[1:])
        ctx.save_for_forward(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if grads[1] is not None:
            raise ValueError(
                "`lambda_max='exact'` has no second derivative in the edge weights. Pass "
                f"`gcn_ext.lambda_max(...).detach()` instead. {_SAME_VARIANT}"
            )
        slope, owner = ctx.saved_tensors
        return None if grads[0] is None else arrays.take(grads[0], owner) * slope, *[None] * 5

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor, None]:
        slope, owner = ctx.saved_tensors
        change = slope * tangents[0]
        return arrays.sum_by(owner, change, ctx.size), change * math.nan, None  # no second one

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> Any:
        results = [
            _Radius.apply(*[a if d is None else a.select(d, i) for a, d in zip(args, in_dims)])
            for i in range(info.batch_size)
        ]
        return tuple(torch.stack(part) for part in zip(*results)), (0, 0, 0)
