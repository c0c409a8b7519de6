"""Checks on arguments. Each error names the argument, what was found and the fix."""

import math
import operator
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gcn_ext import modes

MAX_SIZE = 2**31 - 1
MAX_EMPTY_GRAPHS = 2**16
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
ORDER = "PyG's layers and models take `(x, edge_index)`, and DGL's take `(graph, feat)`."


def describe(value: object) -> str:
    """A short description of a value, for a message."""
    if isinstance(value, Tensor):
        layout = "" if value.layout == torch.strided else f"{value.layout} "
        return f"a {layout}tensor of shape {list(value.shape)} and dtype {value.dtype}"
    if value is None or isinstance(value, (str, Real)):
        return repr(value)
    return f"an object of type {type(value).__name__}"


def choice(
    name: str, value: object, options: Collection[str | None], error: type[ValueError] = ValueError
) -> None:
    if not (value is None or isinstance(value, str)) or value not in options:
        listed = ", ".join(map(repr, options))
        raise error(f"`{name}` must be one of {listed}, but got {describe(value)}.")


def count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int. It may be a NumPy or torch integer, such as `y.max() + 1`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"`{name}` must be an integer, but got {describe(value)}.")
    if number < least:
        raise ValueError(f"`{name}` must be at least {least}, but got {number}.")
    return number


def channels(in_channels: Any, out_channels: Any) -> tuple[int, int]:
    """PyG's two sizes, of which the first may be -1 for a lazy layer."""
    return count("in_channels", in_channels, least=-1), count("out_channels", out_channels)


def probability(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be a number from 0 to 1, but got {describe(value)}.")


def function(name: str, value: object, example: str) -> None:
    if value is not None and (isinstance(value, type) or not callable(value)):
        found = f"the class {value.__name__}" if isinstance(value, type) else describe(value)
        raise TypeError(f"`{name}` must be None or a callable such as {example}, but got {found}.")


def device(name: str, value: Tensor, wanted: torch.device) -> None:
    if value.device != wanted:
        raise ValueError(
            f"`{name}` is on {value.device}, but the other inputs are on {wanted}. "
            f"Move it with `{name}.to('{wanted}')`."
        )


def floating(name: str, x: Any) -> None:
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        dense = f"{name}.toarray()" if hasattr(x, "toarray") else name
        fix = f"Convert it with `torch.as_tensor({dense}).float()`."
        if _is_graph(x):
            fix = f"That looks like a graph. Check the order of the arguments: {ORDER}"
        raise TypeError(f"`{name}` must be a floating-point tensor, but got {describe(x)}. {fix}")


def _is_graph(value: Any) -> bool:
    """Whether it is a graph in a form that features never take, or a list that starts with one."""
    if isinstance(value, (tuple, list)):
        return bool(value) and _is_graph(value[0])
    if isinstance(value, Tensor):
        return value.dtype in _INTEGERS and value.ndim == 2 and len(value) == 2
    return hasattr(type(value), "num_edges") or hasattr(value, "sparse_sizes")


def is_graph_and_weights(value: Any) -> bool:
    """Whether it is a pair such as `(edge_index, None)`, and not a list of two graphs."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        return False
    graph, weight = value
    return weight is None or (
        isinstance(weight, Tensor) and not _is_graph(weight) and _is_graph(graph)
    )


def order_fix(value: Any) -> str:
    """A sentence to go after other advice, if what was given as the graph could be features."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return f" If these are the features, check the order of the arguments: {ORDER}"
    return ""


def features(name: str, x: Any, dim: int | None = None) -> None:
    """`x` must be floating-point, and either dense [..., F] or a sparse matrix."""
    floating(name, x)
    if x.ndim < 2:
        raise ValueError(
            f"`{name}` needs a node and a feature dimension, but got {describe(x)}. "
            f"For one feature per node, pass `{name}.view(-1, 1)`."
        )
    if dim is not None and x.dim() != dim:
        raise ValueError(f"`{name}` must have {dim} dimensions, but got {describe(x)}.")
    if x.layout != torch.strided:
        sparse_matrix(name, x, fix=".to_dense()")


def sparse_matrix(name: str, value: Tensor, fix: str) -> None:
    if value.layout not in _SPARSE or value.dim() != 2 or value.dense_dim():
        raise ValueError(
            f"Sparse `{name}` must be a COO, CSR or CSC matrix of scalars, but got "
            f"{describe(value)}. Pass `{name}{fix}`."
        )


def fits(name: str, x: Tensor, weight: Tensor, width: int) -> None:
    """`x` must have the width, the device and (outside autocast) the dtype of a layer."""
    if x.shape[-1] != width:
        fix = f"Construct the layer with an input size of {x.size(-1)}."
        if x.layout != torch.strided and x.size(0) == x.size(1):
            fix += f" If it is the adjacency matrix, check the order of the arguments: {ORDER}"
        raise ValueError(
            f"`{name}` has {x.size(-1)} features per node, but the layer takes {width}. {fix}"
        )
    if not (x.is_cpu and weight.is_cpu):
        device(name, x, weight.device)
    if x.dtype != weight.dtype and (
        modes.autocast_dtype(x) is None or torch.float64 in (x.dtype, weight.dtype)
    ):
        raise TypeError(
            f"`{name}` has dtype {x.dtype}, but the layer's weights have {weight.dtype}. "
            f"Pass `{name}.to({weight.dtype})`, or call `.to({x.dtype})` on the layer."
        )


def edge_index(value: Any) -> None:
    """`value` must be a dense integer tensor of shape [2, E]."""
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    if dense and value.ndim == 2 and value.shape[0] == 2 and value.dtype in _INTEGERS:
        return
    raise (ValueError if dense else TypeError)(
        f"`edge_index` must be an integer tensor of shape [2, E], but got {describe(value)}. "
        + (graph_fix(value, "edge_index") or _ids_fix(value))
        + order_fix(value)
    )


def graph_fix(value: Any, name: str) -> str | None:
    """What to pass in place of `value`, if it is a graph in another form."""
    shape = tuple(getattr(value, "shape", ()))
    if is_graph_and_weights(value):
        return (
            "That is a pair of a graph and its weights, as PyG's `add_self_loops` returns. Unpack "
            "it, and pass the two as separate arguments."
        )
    if hasattr(value, "canonical_etypes"):
        return f"For a DGL graph, pass `gcn_ext.Graph.from_dgl({name})`."
    integers = isinstance(value, Tensor) and value.dtype in _INTEGERS
    if integers and len(shape) == 3 and shape[1] == 2:
        return (
            f"For a graph per sample over N nodes, pass `gcn_ext.Graph.from_matrix(torch.stack("
            f"[gcn_ext.Graph(e, num_nodes=N).operator('sum').to_dense() for e in {name}]))`, "
            "giving each of those graphs its sample's weights if there are any. If "
            f"all samples have the same edges, `gcn_ext.Graph({name}[0], num_nodes=N)` is enough."
        )
    sparse = hasattr(value, "tocoo") or getattr(value, "layout", None) in _SPARSE
    if sparse or (len(shape) in (2, 3) and shape[-1] == shape[-2]):
        return f"For an adjacency matrix A[dst, src], pass `gcn_ext.Graph.from_matrix({name})`."
    return None


def _ids_fix(value: Any) -> str:
    if isinstance(value, (tuple, list)) and value and isinstance(value[0], Tensor):
        return "For sources and destinations, pass `torch.stack(edge_index)`."
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) == 2 and shape[1] == 2:
        return "If it lists one edge per row, pass `torch.as_tensor(edge_index).long().T`."
    if len(shape) == 2 and shape[0] != 2:
        return "For a matrix A[dst, src], pass `torch.as_tensor(edge_index).to_sparse()`."
    if isinstance(value, (tuple, list)):  # it may be a matrix, whose fractions must survive
        return "Convert it with `torch.as_tensor(edge_index)`."
    return "Convert node ids with `torch.as_tensor(edge_index).long()`."


def numbers(name: str, value: Any, unit: str, on: torch.device) -> None:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_complex():
        fix = f"{name}.to_dense()" if isinstance(value, Tensor) else f"torch.as_tensor({name})"
        raise TypeError(
            f"`{name}` must be a dense tensor of real numbers, one per {unit}, but got "
            f"{describe(value)}. Convert it with `{fix}`."
        )
    device(name, value, on)


def edge_weight(value: Any, length: int, on: torch.device) -> Tensor:
    """Return `value` as [E], or as [B, E, 1] if it is [B, E], with weights for each sample."""
    numbers("edge_weight", value, "edge", on)
    if value.ndim == 2 and value.shape[1] == length and value.shape != (length, 1):
        return value.unsqueeze(-1)
    return vector("edge_weight", value, length, "edge", on)


def vector(name: str, value: Any, length: int, unit: str, on: torch.device) -> Tensor:
    """Return `value` as [length]. It must hold one real number per `unit`."""
    numbers(name, value, unit, on)
    if value.dim() == 2 and value.size(1) == 1:
        value = value.squeeze(1)
    if value.dim() != 1 or value.size(0) != length:
        raise ValueError(
            f"`{name}` must hold one number per {unit}, in shape [{length}], but got "
            f"{describe(value)}."
        )
    return value


def batch(value: Any, num_nodes: int, on: torch.device) -> Tensor | None:
    """Return `value` as one graph id per node."""
    if value is None:
        return None
    value = vector("batch", value, num_nodes, "node", on)
    if value.dtype not in _INTEGERS:
        raise TypeError(
            f"`batch` must hold integer graph ids, but got {describe(value)}. Pass `batch.long()`."
        )
    return value


def size(name: str, entries: int) -> None:
    if entries > MAX_SIZE:
        raise ValueError(
            f"`{name}` has {entries:,} nodes and edges or more, but 32-bit indices allow "
            f"{MAX_SIZE:,}. Sample or partition the graph."
        )


def node_ids(name: str, ids: Tensor, num_nodes: int) -> None:
    if ids.numel():
        low, high = map(int, torch.aminmax(ids))
        if low < 0 or high >= num_nodes:
            raise IndexError(
                f"`{name}` refers to node {low if low < 0 else high}, but there are {num_nodes} "
                "nodes, numbered from 0. Renumber the nodes, or pass the features of all of them."
            )


def graph_count(batch: Tensor) -> int:
    """The number of graphs in `batch`."""
    fix = "Run the layers without the readout, or with one `lambda_max` for all graphs."
    modes.refuse_recording(batch, "Counting the graphs in `batch`", fix)
    low, high = torch.stack(torch.aminmax(batch)).tolist() if len(batch) else (0, -1)
    if low < 0 or high >= MAX_SIZE:
        raise IndexError(
            f"`batch` must number the graphs from 0, but holds {low if low < 0 else high}."
        )
    if high >= len(batch) + MAX_EMPTY_GRAPHS:
        raise ValueError(
            f"`batch` names graph {high:,}, but its ids may pass its {len(batch):,} nodes by "
            f"{MAX_EMPTY_GRAPHS:,} at most. Pass `batch.unique(return_inverse=True)[1]`, which "
            "leaves out the empty graphs."
        )
    return high + 1


def rows(name: str, x: Tensor, num_nodes: int) -> None:
    if x.shape[-2] != num_nodes:
        raise ValueError(
            f"`{name}` has {x.size(-2)} nodes, but the graph's `num_nodes` is {num_nodes}. Pass "
            f"one row for each source node (on a shard, each of its num_local_nodes), or make "
            f"the graph with `num_nodes={x.size(-2)}`."
        )


def samples(name: str, x: Tensor, shape: Sequence[int], least: int = 3) -> None:
    """`x` must have `least` dimensions or more, and fit weights for `shape` samples."""
    found = x.shape[:-2]
    if shape and (
        x.ndim < least
        or any(a != b and 1 not in (a, b) for a, b in zip(reversed(shape), reversed(found)))
    ):
        raise ValueError(
            f"`edge_weight` (or the matrix) is for a batch of {list(shape)} samples, but `{name}` "
            f"holds a batch of {list(found)}. Pass features for each sample, or one set of weights."
        )


def square(name: str, kind: str, what: str) -> None:
    if kind != "square":
        raise ValueError(
            f"{what} needs `{name}` to join a set of nodes to itself, but it is a {kind} graph. "
            "Pass a whole graph or a subgraph."
        )


def whole(local: bool, what: str) -> None:
    if not local:
        raise ValueError(
            f"{what} needs the whole graph, but this is a shard. Run it in one process, on a "
            "subgraph if need be."
        )


def dense_matrix(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.is_complex():
        raise TypeError(
            f"`{name}` must be a torch, NumPy or SciPy matrix of real numbers, but got "
            f"{describe(value)}. Convert it with `torch.as_tensor({name})`."
        )
    if value.ndim not in (2, 3) or value.size(-1) != value.size(-2):
        fix = f"If it lists edges, use `gcn_ext.Graph({name})`."
        if value.ndim == 2 and (len(value) != 2 or value.is_floating_point()):
            fix = f"Between two sets of nodes, pass `torch.as_tensor({name}).to_sparse()`."
        raise ValueError(
            f"A dense `{name}` must be square, [N, N] or [B, N, N], but got {describe(value)}. "
            + fix
        )


def degrees(degree: Tensor) -> None:
    """Degrees must have a square root."""
    if (degree < 0).any():
        where = (degree < 0).nonzero()[0].tolist()
        node = where[0 if degree.ndim == 1 else -2]
        raise ValueError(
            f"`edge_weight` (or `degree`) gives node {node} a negative degree, "
            f"{degree[tuple(where)].item():g}, which has no square root. Pass `edge_weight.abs()` "
            "(for a dense graph, its absolute values), or use a variant without symmetric "
            "normalisation."
        )


def finite(name: str, values: Tensor) -> None:
    values = values.detach()
    if not math.isfinite(values.sum()) and not (good := values.isfinite()).all():
        where = (~good).nonzero()[0].tolist()
        raise ValueError(
            f"`{name}` must be finite in {values.dtype}, but entry "
            f"{where[0] if len(where) == 1 else where} is {values[tuple(where)].item()}. "
            "Remove or replace such entries."
        )
