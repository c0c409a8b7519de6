"""Checks on arguments. Each error names the argument, what was found and the fix."""

import math
import operator
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gcn_ext.runtime.autocast import autocast_dtype

BAD_INPUT = (ValueError, IndexError, TypeError)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
AS_ONE_SET = "To read an `EdgeIndex` as one set, pass its `as_tensor()`."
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


def channels(in_channels: object, out_channels: object) -> tuple[int, int]:
    """PyG's two sizes, of which the first may be -1 for a lazy layer."""
    return count("in_channels", in_channels, least=-1), count("out_channels", out_channels)


def probability(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be a number from 0 to 1, but got {describe(value)}.")


def function(name: str, value: object, example: str) -> None:
    if value is not None and (isinstance(value, type) or not callable(value)):
        found = f"the class {value.__name__}" if isinstance(value, type) else describe(value)
        raise TypeError(f"`{name}` must be None or a callable such as {example}, but got {found}.")


def device(name: str, found: torch.device, wanted: torch.device) -> None:
    if found != wanted:
        raise ValueError(
            f"`{name}` is on {found}, but the other inputs are on {wanted}. "
            f"Move it with `{name}.to('{wanted}')`."
        )


def floating(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        dense = f"{name}.toarray()" if hasattr(x, "toarray") else name
        fix = f"Convert it with `torch.as_tensor({dense}).float()`."
        if _is_graph(x):
            fix = f"That looks like a graph. Check the order of the arguments: {ORDER}"
        raise TypeError(f"`{name}` must be a floating-point tensor, but got {describe(x)}. {fix}")
    return x


def _is_graph(value: object) -> bool:
    """Whether it is a graph in a form that features never take, or a list that starts with one."""
    if isinstance(value, (tuple, list)):
        return bool(value) and _is_graph(value[0])
    if isinstance(value, Tensor):
        return value.dtype in INTEGERS and value.ndim == 2 and len(value) == 2
    return hasattr(type(value), "num_edges") or hasattr(value, "sparse_sizes")


def is_graph_and_weights(value: object) -> bool:
    """Whether it is a pair such as `(edge_index, None)`, and not a list of two graphs."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        return False
    graph, weight = value
    return weight is None or (
        isinstance(weight, Tensor) and not _is_graph(weight) and _is_graph(graph)
    )


def features(name: str, x: object, dim: int | None = None) -> Tensor:
    """Return `x`, which must be floating-point, and either dense [..., F] or a sparse matrix."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        x = floating(name, x)
    if x.ndim < 2:
        raise ValueError(
            f"`{name}` needs a node and a feature dimension, but got {describe(x)}. "
            f"For one feature per node, pass `{name}.view(-1, 1)`."
        )
    if dim is not None and x.dim() != dim:
        raise ValueError(f"`{name}` must have {dim} dimensions, but got {describe(x)}.")
    if x.layout != torch.strided:
        sparse_matrix(name, x, fix=".to_dense()")
    return x


def sparse_matrix(name: str, value: Tensor, fix: str) -> None:
    if value.layout not in SPARSE_LAYOUTS or value.dim() != 2 or value.dense_dim():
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
        device(name, x.device, weight.device)
    if x.dtype != weight.dtype and (
        autocast_dtype(x) is None or torch.float64 in (x.dtype, weight.dtype)
    ):
        raise TypeError(
            f"`{name}` has dtype {x.dtype}, but the layer's weights have {weight.dtype}. "
            f"Pass `{name}.to({weight.dtype})`, or call `.to({x.dtype})` on the layer."
        )


def numbers(name: str, value: object, unit: str, on: torch.device) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_complex():
        fix = f"{name}.to_dense()" if isinstance(value, Tensor) else f"torch.as_tensor({name})"
        raise TypeError(
            f"`{name}` must be a dense tensor of real numbers, one per {unit}, but got "
            f"{describe(value)}. Convert it with `{fix}`."
        )
    device(name, value.device, on)
    return value


def vector(name: str, value: object, length: int, unit: str, on: torch.device) -> Tensor:
    """Return `value` as [length]. It must hold one real number per `unit`."""
    value = numbers(name, value, unit, on)
    if value.dim() == 2 and value.size(1) == 1:
        value = value.squeeze(1)
    if value.dim() != 1 or value.size(0) != length:
        raise ValueError(
            f"`{name}` must hold one number per {unit}, in shape [{length}], but got "
            f"{describe(value)}."
        )
    return value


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


def square(name: str, kind: str, what: str, fix: str = "") -> None:
    if kind != "square":
        raise ValueError(
            f"{what} needs `{name}` to join a set of nodes to itself, but it is a {kind} graph. "
            f"Pass a whole graph or a subgraph. {fix}".rstrip()
        )


def degrees(degree: Tensor) -> None:
    """Degrees must have a square root."""
    if (degree < 0).any():
        degree = torch.as_tensor(degree, device="cpu")  # it may be a NumPy array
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
