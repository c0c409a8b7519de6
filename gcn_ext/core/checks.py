"""Checks on arguments. Each error names the argument, what was found and the fix."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gcn_ext.core import modes

MAX_SIZE = 2**31 - 1
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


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


def features(name: str, x: Any, dim: int | None = None) -> None:
    """`x` must be floating-point, and either dense [..., F] or a sparse matrix."""
    if not isinstance(x, Tensor) or x.dtype not in _FLOATS:
        raise TypeError(
            f"`{name}` must be a floating-point tensor, but got {describe(x)}. "
            f"Convert it with `torch.as_tensor({name}).float()`."
        )
    if x.dim() < 2:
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
    if x.size(-1) != width:
        raise ValueError(
            f"`{name}` has {x.size(-1)} features per node, but the layer takes {width}. "
            f"Construct the layer with an input size of {x.size(-1)}."
        )
    device(name, x, weight.device)
    if x.dtype != weight.dtype and (
        not modes.autocasting() or torch.float64 in (x.dtype, weight.dtype)
    ):
        raise TypeError(
            f"`{name}` has dtype {x.dtype}, but the layer's weights have {weight.dtype}. "
            f"Pass `{name}.to({weight.dtype})`, or call `.to({x.dtype})` on the layer."
        )


def edge_index(value: Any) -> None:
    """`value` must be a dense integer tensor of shape [2, E]."""
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    if dense and value.dim() == 2 and value.size(0) == 2 and value.dtype in _INTEGERS:
        return
    raise (ValueError if dense else TypeError)(
        f"`edge_index` must be an integer tensor of shape [2, E], but got {describe(value)}. "
        + _edge_index_fix(value)
    )


def _edge_index_fix(value: Any) -> str:
    shape = tuple(getattr(value, "shape", ()))
    if hasattr(value, "canonical_etypes") or isinstance(value, tuple):
        return "From DGL, pass `torch.stack(graph.edges())`."
    if hasattr(value, "tocoo"):
        return "For SciPy's A[dst, src], use `torch_geometric.utils.from_scipy_sparse_matrix(A.T)`."
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return "With `A = A.to_sparse_coo().coalesce()`, pass `A.indices().flip(0), A.values()`."
    if len(shape) == 2 and shape[0] == shape[1]:
        return "For a dense adjacency A[dst, src], give a layer `torch.as_tensor(A).to_sparse()`."
    if isinstance(value, Tensor) and value.dtype in _INTEGERS:
        return "If it lists one edge per row, pass `edge_index.T`."
    return "Convert node ids with `torch.as_tensor(edge_index).long()`."


def vector(name: str, value: Any, length: int, unit: str, on: torch.device) -> Tensor:
    """Return `value` as [length]. It must hold one real number per `unit`."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_complex():
        raise TypeError(
            f"`{name}` must be a dense tensor of real numbers, one per {unit}, but got "
            f"{describe(value)}. Convert it with `torch.as_tensor({name})`."
        )
    if value.dim() == 2 and value.size(1) == 1:
        value = value.squeeze(1)
    if value.dim() != 1 or value.size(0) != length:
        raise ValueError(
            f"`{name}` must hold one number per {unit}, in shape [{length}], but got "
            f"{describe(value)}."
        )
    device(name, value, on)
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


def finite(name: str, values: Tensor) -> None:
    values = values.detach()
    if not math.isfinite(values.sum()) and not (good := values.isfinite()).all():
        where = (~good).nonzero()[0].tolist()
        raise ValueError(
            f"`{name}` must be finite in {values.dtype}, but entry {where[0]} is "
            f"{values[tuple(where)].item()}. Remove or replace such entries."
        )
