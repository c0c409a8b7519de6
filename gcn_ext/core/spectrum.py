"""λ in all its forms, and the scaled Laplacian L̃ = 2L/λ - I."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from gcn_ext.core import checks, modes
from gcn_ext.core.eigen import spectral_radii
from gcn_ext.core.graph import Matrix, sum_by
from gcn_ext.core.variants import Convention

LambdaMax = float | Sequence[float] | Tensor | Literal["exact"] | None
Solver = Callable[[Tensor, Tensor, Tensor, Tensor, int, bool], tuple[Tensor, Tensor]]


def read_lambda(value: Any) -> LambdaMax:
    """Check a caller's `lambda_max`. Return None, "exact", a float, a tuple or a tensor."""
    if value is None:
        return None
    if isinstance(value, str) and value == "exact":
        return "exact"
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_complex() and value.dtype != torch.bool:
            if value.numel() and (value.dim() < 2 or value.shape[1:] == (1,)):
                return value
    elif isinstance(value, (list, tuple)) and len(value):
        return tuple([_number(item, zero=True) for item in value])
    elif isinstance(value, (float, int, Real)):
        return _number(value, zero=False)
    elif hasattr(value, "tolist"):
        return read_lambda(value.tolist())
    raise _bad_lambda(checks.describe(value))


def _number(value: Any, zero: bool) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, (float, int, Real)) and not isinstance(value, bool):
        number = float(value)
        if 0 < number < math.inf or (zero and number == 0):
            return number
    raise _bad_lambda(checks.describe(value))


def _bad_lambda(found: str) -> ValueError:
    return ValueError(
        "`lambda_max` must be a positive finite number, one such number per graph, 'exact' or "
        f"None, but got {found}."
    )


def default_is_two(rule: Convention, weighted: bool) -> bool:
    """Whether `lambda_max=None` is 2 whatever the graph."""
    return bool(rule.dst_power or rule.src_power) and not (rule.peak and weighted)


def rescale(
    laplacian: Matrix, rule: Convention, lambda_max: LambdaMax, check: bool, solve: Solver
) -> Matrix:
    """L̃ = 2L/λ - I. Without `check`, no value is read, and a bad λ gives NaN."""
    graph, edges, values, diagonal, loop_values = laplacian
    assert diagonal is not None
    if isinstance(lambda_max, float):
        if lambda_max < torch.finfo(values.dtype).tiny:
            raise _bad_lambda(f"{lambda_max}, which is zero in {values.dtype}")
        half = lambda_max / 2
        parts = [None if part is None else part / half for part in (diagonal - half, loop_values)]
        return Matrix(graph, edges, values / half, *parts)
    halves = _per_node(laplacian, rule, lambda_max, check, solve) / 2
    if loop_values is not None:
        loop_values = loop_values / halves.index_select(0, graph.loop_nodes())
    values = values / halves.index_select(0, edges.dst)
    return Matrix(graph, edges, values, diagonal / halves - 1, loop_values)


def _per_node(
    laplacian: Matrix, rule: Convention, lambda_max: LambdaMax, check: bool, solve: Solver
) -> Tensor:
    """The λ of each node's graph."""
    graph, entries = laplacian.graph, laplacian.entries()
    node_owner, size = graph.owners(), graph.num_graphs
    owner = node_owner.index_select(0, laplacian.indices()[0])
    if lambda_max is None:
        first = 0 if rule.peak else laplacian.values.size(0)
        peak = entries.new_zeros(size).scatter_reduce(0, owner[first:], entries[first:], "amax")
        value = 2 * peak
    elif isinstance(lambda_max, str):
        value = spectral_radius(laplacian, solve)
    else:
        value = torch.as_tensor(lambda_max, dtype=entries.dtype, device=entries.device).flatten()
        given = value.size(0)
        # More are allowed with a batch, since it cannot show empty graphs at its end.
        if given == 1:
            value = value.expand(size)
        elif graph.batch is None or (graph.readable and given < size):
            raise ValueError(
                f"`lambda_max` has {given} entries, but the input holds {size} graph(s). Pass one "
                "number, or one per graph together with `batch`."
            )

    is_zero = sum_by(owner, entries.detach().abs(), value.size(0)) == 0
    value = value.masked_fill(is_zero & (value == 0), 1)  # any λ gives L̃ = -I there
    good = (value > 0) & (value < math.inf)
    if check and not good.all():
        bad = int((~good).nonzero()[0])
        raise ValueError(
            f"`lambda_max` must be positive and finite, but is {value[bad].item():g} for graph "
            f"{bad}. Pass a positive number."
        )
    return value.masked_fill(~good, math.nan).index_select(0, node_owner)


def spectral_radius(laplacian: Matrix, solve: Solver = spectral_radii) -> Tensor:
    """The spectral radius of each graph's part of `laplacian`, with a first-order gradient."""
    modes.refuse_trace("`lambda_max='exact'`", "Pass `gcn_ext.lambda_max(...)` as an input.")
    graph, entries = laplacian.graph, laplacian.entries()
    gradient = entries.requires_grad or modes.transformed()
    rows, columns = laplacian.indices()
    return _Radius.apply(entries, rows, columns, graph.owners(), graph.num_graphs, gradient, solve)[
        0
    ]


class _Radius(torch.autograd.Function):
    """The solver's radii and their slopes in each entry, visible to autograd and `torch.func`."""

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor]:
        *problem, solve = args
        radius, slope = solve(*problem)
        return radius.clone(), slope.clone()  # `solve` may hand out what it has cached

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _, rows, _, owner, ctx.size, *_ = inputs
        ctx.save_for_backward(rows, owner, output[1])
        ctx.save_for_forward(rows, owner, output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if grads[1] is not None:
            raise ValueError(
                "`lambda_max='exact'` has no second derivative in the edge weights. Pass "
                "`gcn_ext.lambda_max(...).detach()` instead."
            )
        rows, owner, slope = ctx.saved_tensors
        return None if grads[0] is None else grads[0][owner[rows]] * slope, *[None] * 6

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor]:
        rows, owner, slope = ctx.saved_tensors
        change = slope * tangents[0]
        return sum_by(owner[rows], change, ctx.size), change * math.nan  # no second derivative

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> Any:
        results = [
            _Radius.apply(*[a if d is None else a.select(d, i) for a, d in zip(args, in_dims)])
            for i in range(info.batch_size)
        ]
        return tuple(torch.stack(part) for part in zip(*results)), (0, 0)
