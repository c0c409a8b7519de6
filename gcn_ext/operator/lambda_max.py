"""λ in all the forms that a caller may give, and as one number for each node."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core.conventions import Convention
from gcn_ext.core.scatter import axis, column, gather
from gcn_ext.core.spectrum import default_lambda_is_two
from gcn_ext.graph.graph import Graph
from gcn_ext.operator.matrix import Matrix
from gcn_ext.operator.radius import spectral_radius
from gcn_ext.runtime.mode import Mode, outside_compiler

LambdaMax = float | Sequence[float] | Tensor | Literal["exact"] | None  # as a caller gives it
Lambda = float | tuple[float, ...] | Tensor | Literal["exact", "default"]  # once it is checked


def lambda_per_node(given: Lambda, L: Matrix, graph: Graph, rule: Convention, mode: Mode) -> Tensor:
    """The λ of each node's graph. If the mode is not readable, a bad one gives NaN."""
    if isinstance(given, str) or (isinstance(given, Tensor) and given.ndim == 0):
        graph = _without_empty_graphs(graph, mode)
    edges, graph_ids, num_graphs = L.edges, graph.graph_ids(), graph.num_graphs(mode)
    if graph.batch is not None and (not mode.readable or num_graphs != 1):
        edges.require_whole("A λ for each graph of a `batch`")
    diagonal = column(L.diagonal(), L.factors.values)
    if not isinstance(given, str):
        value = _per_graph(given, L, graph, num_graphs, mode)
    elif given == "exact":
        value = outside_compiler(spectral_radius)(graph, rule, L, num_graphs)
    else:
        largest = diagonal
        if rule.lambda_by_entries and graph.signed:
            largest = torch.maximum(largest, edges.max_over_in_edges(L.edge_values()))
        value = 2 * edges.max_per_graph(largest, graph_ids, num_graphs)

    # Where L is zero, any λ gives L̃ = -I, so a λ of 0 is accepted there and taken as 1.
    if isinstance(given, str) and not graph.signed:  # it can then be 0 nowhere else
        return gather(value.masked_fill(value == 0, 1), graph_ids)
    if isinstance(given, tuple) and min(given) >= torch.finfo(torch.float32).tiny:
        return gather(value, graph_ids)
    row_sums = (diagonal.abs() + edges.sum_over("in", L.edge_values().abs())).detach()
    is_zero = edges.max_per_graph(row_sums, graph_ids, value.size(axis(value))) == 0
    value = torch.where(is_zero & (value == 0), 1, value)
    good = (value > 0) & (value < math.inf)
    if mode.readable and not good.all():
        bad = int((~good).flatten().nonzero()[0])
        raise ValueError(
            f"`lambda_max` must be positive and finite, but is {value.flatten()[bad].item():g} for "
            f"graph {bad}. Pass a positive number."
        )
    return gather(value.masked_fill(~good, math.nan), graph_ids)


def _without_empty_graphs(graph: Graph, mode: Mode) -> Graph:
    """`graph`, with the ids in its batch renumbered if there are more of them than nodes."""
    batch = graph.batch
    if batch is None or not (mode.readable and len(batch)) or batch.max() < len(batch):
        return graph
    batch = batch.unique(return_inverse=True)[1]
    return Graph.of(graph.edges, graph.weight, batch, graph.signed, reusable=False)


def _per_graph(given: Lambda, L: Matrix, graph: Graph, num_graphs: int, mode: Mode) -> Tensor:
    """The caller's numbers, as one for each graph."""
    device, values = L.edges.device, L.factors.values
    if not isinstance(given, Tensor) or given.device != device:
        mode.refuse_capture("Copying `lambda_max` to the GPU", "Pass a tensor that is there.")
    if not isinstance(given, Tensor):
        value = torch.tensor(given, dtype=L.dtype, device=device)
    else:
        value = given.flatten().to(L.dtype).to(device)
        if values is not None and given.shape == (*values.shape[:-2], num_graphs):
            return value.view(*given.shape, 1) if values.ndim > 1 else value
        if given.shape[1:] not in ((), (1,)):
            raise _bad_lambda(checks.describe(given))
    if (count := value.size(0)) == 1:
        return column(value.expand(num_graphs), values)
    if graph.batch is None and values is not None and values.shape[:-2] == (count,):
        return value.view(-1, 1, 1)  # one for each sample
    # More are allowed with a batch, since it cannot show empty graphs at its end.
    if graph.batch is None or (mode.readable and count < num_graphs):
        raise ValueError(
            f"`lambda_max` has {count} entries, but the input holds {num_graphs} graph(s). Pass "
            "one number, or one per graph together with `batch`."
        )
    return column(value, values)


def read_lambda(value: object, samples: bool = False) -> Lambda | None:
    """Check a caller's `lambda_max`. With `samples`, a tensor may be [B, graphs]."""
    if value is None:
        return None
    if isinstance(value, str) and value == "exact":
        return "exact"
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_complex() and value.dtype != torch.bool:
            if value.numel() and (value.shape[1:] in ((), (1,)) or (samples and value.ndim == 2)):
                return value
    elif isinstance(value, (list, tuple)) and len(value):
        return tuple([_number(item, allow_zero=True) for item in value])
    elif isinstance(value, (float, int, Real)):
        return _number(value, allow_zero=False)
    elif hasattr(value, "tolist"):
        return read_lambda(value.tolist())
    raise _bad_lambda(checks.describe(value))


def is_default(value: Lambda) -> bool:
    return isinstance(value, str) and value == "default"


def resolve_default(value: Lambda, rule: Convention, signed: bool) -> Lambda:
    """`value`, or 2 if it asks for the default and that is known without looking at the matrix."""
    return 2.0 if is_default(value) and default_lambda_is_two(rule, signed) else value


def refuse_tiny(value: float, dtype: torch.dtype) -> float:
    if value < 1e-30 and value < torch.finfo(dtype).tiny:  # the first test is much the quicker
        raise _bad_lambda(f"{value}, which is zero in {dtype}")
    return value


def _number(value: object, allow_zero: bool) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, (float, int, Real)) and not isinstance(value, bool):
        number = float(value)
        if 0 < number < math.inf or (allow_zero and number == 0):
            return number
    raise _bad_lambda(checks.describe(value))


def _bad_lambda(found: str) -> ValueError:
    return ValueError(
        "`lambda_max` must be a positive finite number, one such number per graph, 'exact' or "
        f"None, but got {found}."
    )
