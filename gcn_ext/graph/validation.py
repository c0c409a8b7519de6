"""Checks on the arguments that make up a graph, and the advice for one in the wrong form."""

from typing import Any

import torch
from torch import Tensor

from gcn_ext.checks import (
    INTEGERS,
    ORDER,
    SPARSE_LAYOUTS,
    count,
    describe,
    is_graph_and_weights,
    numbers,
    vector,
)
from gcn_ext.core.protocols import Kind
from gcn_ext.runtime.mode import Mode, find_mode

MAX_SIZE = 2**31 - 1
MAX_EMPTY_GRAPHS = 2**16


def edge_index(value: object) -> Tensor:
    """Return `value` as a plain tensor of integers, in shape [2, E]."""
    if type(value) is not Tensor:
        value = _plain(value)
    dense = False
    if isinstance(value, Tensor) and (dense := value.layout is torch.strided):
        if value.ndim == 2 and value.shape[0] == 2 and value.dtype in INTEGERS:
            return value
    raise (ValueError if dense else TypeError)(
        f"`edge_index` must be an integer tensor of shape [2, E], but got {describe(value)}. "
        + (_graph_fix(value, "edge_index") or _ids_fix(value))
        + _order_fix(value)
    )


def _plain(value: object) -> object:
    """A plain view of a subclass of `Tensor`, unless that needs to see each operation."""
    if not isinstance(value, Tensor):
        return value
    if hasattr(value, "as_tensor"):  # PyG's `EdgeIndex`
        return value.as_tensor()
    if (
        find_mode(value.device).eager
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    ):
        return value.as_subclass(Tensor)
    return value


def known_sizes(value: object) -> tuple[int | None, int | None]:
    """The numbers of sources and of destinations, as far as PyG's `EdgeIndex` knows them."""
    if type(value) is Tensor:
        return None, None
    return getattr(value, "num_rows", None), getattr(value, "num_cols", None)


def sizes(
    num_nodes: object, known: tuple[int | None, int | None], edge_index: Tensor, mode: Mode
) -> tuple[tuple[int, int] | None, Kind]:
    """The sources and destinations of a `Graph`, unless its largest id is to tell, and its kind."""

    def read(value: Any) -> int:
        return count("num_nodes", value, least=0) if mode.readable else value  # it may be symbolic

    if isinstance(num_nodes, (tuple, list)) and len(num_nodes) == 2:
        return (read(num_nodes[0]), read(num_nodes[1])), "bipartite"
    if num_nodes is not None:
        return (read(num_nodes),) * 2, "square"
    if known == (None, None):
        return None, "square"
    # A side of unknown size is the same set as the other, unless its ids go beyond that.
    least = known[0] or known[1] or 0
    sources, destinations = (
        max(least, int(ids.max()) + 1 if len(ids) else 0) if size is None else size
        for size, ids in zip(known, edge_index)
    )
    return (sources, destinations), "square" if sources == destinations else "bipartite"


def _graph_fix(value: object, name: str) -> str | None:
    """What to pass in place of `value`, if it is a graph in another form."""
    shape = tuple(getattr(value, "shape", ()))
    if is_graph_and_weights(value):
        return (
            "That is a pair of a graph and its weights, as PyG's `add_self_loops` returns. Unpack "
            "it, and pass the two as separate arguments."
        )
    if hasattr(value, "canonical_etypes"):
        return f"For a DGL graph, pass `gcn_ext.Graph.from_dgl({name})`."
    integers = isinstance(value, Tensor) and value.dtype in INTEGERS
    if integers and len(shape) == 3 and shape[1] == 2:
        return (
            f"For a graph per sample over N nodes, pass `gcn_ext.Graph.from_matrix(torch.stack("
            f"[gcn_ext.Graph(e, num_nodes=N).operator('sum').to_dense() for e in {name}]))`, "
            "giving each of those graphs its sample's weights if there are any. If "
            f"all samples have the same edges, `gcn_ext.Graph({name}[0], num_nodes=N)` is enough."
        )
    sparse = hasattr(value, "tocoo") or getattr(value, "layout", None) in SPARSE_LAYOUTS
    if sparse or (len(shape) in (2, 3) and shape[-1] == shape[-2]):
        return f"For an adjacency matrix A[dst, src], pass `gcn_ext.Graph.from_matrix({name})`."
    return None


def _ids_fix(value: object) -> str:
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


def _order_fix(value: object) -> str:
    """A sentence to go after other advice, if what was given as the graph could be features."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return f" If these are the features, check the order of the arguments: {ORDER}"
    return ""


def dgl_graph_fix(value: object) -> str:
    """What to pass in place of `value`, which is not a DGL graph."""
    if isinstance(value, Tensor) and value.shape[:1] == (2,) and not value.is_floating_point():
        return "For an `edge_index`, pass `gcn_ext.Graph(graph, num_nodes=N)`."
    fix = ((_graph_fix(value, "graph") or "") + _order_fix(value)).lstrip()
    return fix or ("Only `GCN` takes a list of blocks." if isinstance(value, list) else ORDER)


def edge_weight(value: object, length: int, on: torch.device) -> Tensor:
    """Return `value` as [E], or as [B, E, 1] if it is [B, E], with weights for each sample."""
    value = numbers("edge_weight", value, "edge", on)
    if value.ndim == 2 and value.shape[1] == length and value.shape != (length, 1):
        return value.unsqueeze(-1)
    return vector("edge_weight", value, length, "edge", on)


def dgl_edge_weight(value: object, length: int, on: torch.device) -> Tensor:
    """Return `value` as [E], or if it broadcasts against DGL's features, as [..., E, k]."""
    value = numbers("edge_weight", value, "edge", on)
    if value.ndim < 2 or len(value) != length or value.shape[1:] == (1,):
        return vector("edge_weight", value, length, "edge", on)
    return value.movedim(0, -2)


def batch(value: object, num_nodes: int, on: torch.device) -> Tensor | None:
    """Return `value` as one graph id per node."""
    if value is None:
        return None
    value = vector("batch", value, num_nodes, "node", on)
    if value.dtype not in INTEGERS:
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


def graph_count(batch: Tensor, mode: Mode) -> int:
    """The number of graphs in `batch`."""
    fix = "Run the layers without the readout, or with one `lambda_max` for all graphs."
    mode.refuse_recording("Counting the graphs in `batch`", fix)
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


def dense_matrix(name: str, value: object) -> Tensor:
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
    return value
