"""λ in all its forms, and the scaled Laplacian L̃ = 2L/λ - I."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.core.conventions import Convention
from gcn_ext.core.radius import spectral_radius
from gcn_ext.kernels import arrays
from gcn_ext.kernels.arrays import Array
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.snapshot import Snapshot

LambdaMax = float | Sequence[float] | Tensor | Literal["exact"] | None


def rescale(L: Matrix, graph: Snapshot, rule: Convention, lambda_max: Any, check: bool) -> Matrix:
    """L̃ = 2L/λ - I. Without `check`, no value is read, and a bad λ gives NaN."""
    if isinstance(lambda_max, str) and lambda_max == "default" and is_two(rule, graph.signed):
        lambda_max = 2.0
    if isinstance(lambda_max, float):
        if lambda_max < torch.finfo(L.dtype).tiny:
            raise _bad_lambda(f"{lambda_max}, which is zero in {L.dtype}")
        half: Array = lambda_max / 2
        dst = L.dst if half == 1 else L.dst * half
    else:
        L = L.tensors()
        half = _per_node(L, graph, rule, lambda_max, check) / 2
        dst = L.dst * half if isinstance(L.dst, float) else _times(L.dst, half)
    return Matrix(L.edges, L.dtype, L.values, dst, L.src, (L.diagonal - half) / half)


def is_two(rule: Convention, signed: bool) -> bool:
    """Whether the default λ is 2, on a graph that may have negative weights if `signed`."""
    return bool(rule.dst_power or rule.src_power) and not (rule.peak and signed)


def _times(divisor: Tensor, factor: Tensor) -> Tensor:
    """Their product, with a finite gradient where a zero degree has made `divisor` infinite."""
    infinite = divisor.isinf()
    return torch.where(infinite, divisor, divisor.masked_fill(infinite, 1) * factor)


def _per_node(L: Matrix, graph: Snapshot, rule: Convention, lambda_max: Any, check: bool) -> Tensor:
    """The λ of each node's graph."""
    if isinstance(lambda_max, str) or len(getattr(lambda_max, "shape", "many")) == 0:
        graph = graph.without_empty_graphs()
    edges, owner, size = L.edges, graph.owners(), graph.num_graphs()
    checks.whole(edges.local or size == 1, "A λ for each graph of a `batch`")
    if not isinstance(lambda_max, str):
        value = _given(lambda_max, L, graph, size)
    elif lambda_max == "exact":
        value = modes.outside_compiler(spectral_radius)(graph, rule, L, size)
    else:
        largest = arrays.column(L.full_diagonal(), L.values)
        if rule.peak and graph.signed:
            largest = torch.maximum(largest, edges.largest_in(L.scaled(L.values)))
        value = 2 * edges.peak(largest, owner, size)

    # Where L is zero, any λ gives L̃ = -I. Without negative weights, only there is ours zero.
    if isinstance(lambda_max, str) and not graph.signed:
        return arrays.take(value.masked_fill(value == 0, 1), owner)
    if isinstance(lambda_max, tuple) and min(lambda_max) >= torch.finfo(torch.float32).tiny:
        return arrays.take(value, owner)
    magnitude = arrays.column(L.full_diagonal(), L.values).abs()
    magnitude = (magnitude + edges.total("in", L.scaled(L.values).abs())).detach()
    is_zero = edges.peak(magnitude, owner, value.size(arrays.axis(value))) == 0
    value = torch.where(is_zero & (value == 0), 1, value)
    good = (value > 0) & (value < math.inf)
    if check and not good.all():
        bad = int((~good).flatten().nonzero()[0])
        raise ValueError(
            f"`lambda_max` must be positive and finite, but is {value.flatten()[bad].item():g} for "
            f"graph {bad}. Pass a positive number."
        )
    return arrays.take(value.masked_fill(~good, math.nan), owner)


def _given(lambda_max: Any, L: Matrix, graph: Snapshot, size: int) -> Tensor:
    """The caller's numbers, as one for each graph."""
    ids = L.edges.src
    if getattr(lambda_max, "device", None) != ids.device:
        modes.refuse_capture(ids, "Copying `lambda_max` to the GPU", "Pass a tensor that is there.")
    if isinstance(lambda_max, Tensor):
        value = lambda_max.flatten().to(L.dtype).to(ids.device)
    else:
        value = torch.tensor(lambda_max, dtype=L.dtype, device=ids.device)
    given, weight = value.size(0), L.values
    if weight is not None and getattr(lambda_max, "shape", None) == (*weight.shape[:-2], size):
        return value.view(*lambda_max.shape, 1) if weight.ndim > 1 else value
    if isinstance(lambda_max, Tensor) and lambda_max.shape[1:] not in ((), (1,)):
        raise _bad_lambda(checks.describe(lambda_max))
    if given == 1:
        return arrays.column(value.expand(size), weight)
    if graph.batch is None and weight is not None and weight.shape[:-2] == (given,):
        return value.view(-1, 1, 1)  # one for each sample
    # More are allowed with a batch, since it cannot show empty graphs at its end.
    if graph.batch is None or (modes.readable(ids) and given < size):
        raise ValueError(
            f"`lambda_max` has {given} entries, but the input holds {size} graph(s). Pass one "
            "number, or one per graph together with `batch`."
        )
    return arrays.column(value, weight)


def read_lambda(value: Any, samples: bool = False) -> LambdaMax:
    """Check a caller's `lambda_max`. Return None, "exact", a float, a tuple or a tensor.

    With `samples`, a tensor may be [B, graphs].
    """
    if value is None:
        return None
    if isinstance(value, str) and value == "exact":
        return "exact"
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_complex() and value.dtype != torch.bool:
            if value.numel() and (value.shape[1:] in ((), (1,)) or (samples and value.ndim == 2)):
                return value
    elif isinstance(value, (list, tuple)) and len(value):
        return tuple([_number(item, zero=True) for item in value])
    elif isinstance(value, (float, int, Real)):
        return _number(value, zero=False)
    elif hasattr(value, "tolist"):
        return read_lambda(value.tolist())
    raise _bad_lambda(checks.describe(value))


def _number(value: Any, zero: bool) -> float:
    if type(value) in (float, int) and 0 < value < math.inf:
        return float(value)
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
