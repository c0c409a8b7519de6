"""Exact λ: solved in float64 on the CPU, with a first-order gradient in the weights."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gcn_ext.core.conventions import Convention
from gcn_ext.core.eigen import spectral_radii
from gcn_ext.core.normalise import normalise
from gcn_ext.core.scatter import axis, column, gather, scatter_sum
from gcn_ext.graph import cache
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.graph import Graph
from gcn_ext.operator.matrix import Matrix
from gcn_ext.runtime.autograd import Context, Gradients
from gcn_ext.runtime.mode import Mode, find_mode

# The radius of each graph, as [graphs] or [B, graphs, 1], and its slope in each entry of L.
Solution = tuple[Tensor, Tensor]

_SAME_VARIANT = (
    "Give it the layer's `variant`. A layer without one has its framework's own Laplacian, which "
    "differs on a graph with self-loops or directed edges."
)


def spectral_radius(graph: Graph, rule: Convention, L: Matrix, num_graphs: int) -> Tensor:
    """The spectral radius of each graph in `L`, which is the Laplacian that `rule` gives."""
    name, fix = "`lambda_max='exact'`", "Pass a number, or None for an upper bound."
    graph.edges.require_whole(name, fix)
    if graph.per_feature:
        raise ValueError(f"{name} needs one weight per edge, but these are per feature. {fix}")
    mode = find_mode(L.edges.device)
    mode.refuse_recording(name, f"Pass `gcn_ext.lambda_max(...)` as an input. {_SAME_VARIANT}")

    edges, weight = L.edges.listed(graph.weight, mode)
    listed = L
    if edges is not L.edges:
        values = None if weight is None else weight.to(L.dtype)
        listed = Matrix(edges, L.dtype, normalise(edges, values, rule, L.dtype))
    entries = listed.entries()
    slopes = entries.requires_grad or not mode.eager
    solve = functools.partial(_solve, edges, rule, num_graphs, slopes)
    if slopes and mode.caches:  # the matrix of learnable weights is made anew at every call
        solve = functools.partial(_cached, solve, edges, (rule, num_graphs), mode)
    weight = None if weight is None else weight.detach()
    radius = _Radius.apply(entries, weight, edges.src, edges.dst, graph.graph_ids(), solve)[0]
    return column(radius, L.factors.values)


def _solve(
    edges: EdgeList, rule: Convention, size: int, slopes: bool, weight: Tensor | None, *ids: Tensor
) -> Solution:
    src, dst, graph_ids = (part.cpu() for part in ids)
    edges, weight = edges.with_ends(src, dst), None if weight is None else weight.cpu().double()
    entries = Matrix(edges, torch.float64, normalise(edges, weight, rule, torch.float64)).entries()
    count = math.prod(entries.shape[:-2])  # of samples, which are solved as one batch of graphs
    batch = edges.repeated(count, diagonal=True)
    graph_ids = (graph_ids + size * torch.arange(count, device="cpu").unsqueeze(1)).flatten()
    radius, slope = spectral_radii(
        entries.flatten(), batch.dst, batch.src, graph_ids, count * size, slopes
    )
    if entries.ndim > 1:
        radius = radius.view(*entries.shape[:-2], size, 1)
    if ids[0].is_cuda:  # so that a call that finds them in the cache copies nothing
        radius, slope = radius.to(ids[0].device), slope.to(ids[0].device)
    return radius, slope.view_as(entries)


def _cached(
    solve: Callable[..., Solution], edges: EdgeList, options: object, mode: Mode, *inputs: Tensor
) -> Solution:
    """`solve(*inputs)`, unless the weights and the batch are as they were at the last call."""
    tensors = [t for t in (inputs[-1], inputs[0]) if t is not None]
    key = (
        "radius",
        id(edges),
        options,
        cache.queue(tensors[-1], mode),
        tensors[-1].shape,
        tensors[-1].dtype,
    )
    return cache.get(key, tensors, (edges,), lambda: solve(*inputs), mode)


class _Radius(torch.autograd.Function):
    """The radii, their slopes in each entry and each entry's graph, for autograd and torch.func."""

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
        entries, weight, src, dst, graph_ids, solve = args
        found = solve(weight, src, dst, graph_ids)
        radius, slope = (t.to(entries.dtype, copy=True).to(entries.device) for t in found)
        return radius, slope, torch.cat([graph_ids[dst], graph_ids])

    @staticmethod
    def setup_context(ctx: Context, inputs: object, output: tuple[Tensor, ...]) -> None:
        ctx.size = output[0].size(axis(output[0]))
        ctx.save_for_backward(*output[1:])
        ctx.save_for_forward(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        if grads[1] is not None:
            raise ValueError(
                "`lambda_max='exact'` has no second derivative in the edge weights. Pass "
                f"`gcn_ext.lambda_max(...).detach()` instead. {_SAME_VARIANT}"
            )
        slope, graph_ids = ctx.saved_tensors
        return None if grads[0] is None else gather(grads[0], graph_ids) * slope, *[None] * 5

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor) -> Gradients:
        slope, graph_ids = ctx.saved_tensors
        change = slope * tangents[0]
        # The slopes have no derivative, so NaN marks whatever depends on one.
        return scatter_sum(change, graph_ids, ctx.size), change * math.nan, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> object:
        results = [
            _Radius.apply(*[a if d is None else a.select(d, i) for a, d in zip(args, in_dims)])
            for i in range(info.batch_size)
        ]
        return tuple(torch.stack(part) for part in zip(*results)), (0, 0, 0)
