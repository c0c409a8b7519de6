"""The forms in which graphs come and are stored. No framework is imported to read them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.kernels import backend, cache, dgl_arrays, reading, weights
from gcn_ext.kernels.pattern import Complete, Kind, Pattern
from gcn_ext.kernels.reading import Form
from gcn_ext.kernels.snapshot import Snapshot

SPARSE_BELOW = 0.15  # the share of a dense matrix's entries below which it pays to list them


def edge_index(value: Any) -> Tensor:
    """`value` as a plain integer tensor of shape [2, E]."""
    if type(value) is not Tensor and isinstance(value, Tensor):
        if hasattr(value, "as_tensor"):  # PyG's `EdgeIndex`
            value = value.as_tensor()
        elif modes.eager() and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
            value = value.as_subclass(Tensor)
    checks.edge_index(value)
    return value


WEIGHTS: dict[str, Callable[[Any, int, torch.device], Tensor]] = {
    "samples": checks.edge_weight,
    "dgl": dgl_arrays.read_weight,
}


def origin(matrix: Any) -> str | None:
    """The name of a sparse matrix's form, if it is one of PyG's."""
    if isinstance(matrix, Tensor):
        return None if matrix.layout == torch.strided else "torch.sparse"
    return "SparseTensor" if hasattr(matrix, "sparse_sizes") else None


def read_sparse(matrix: Tensor, name: str) -> tuple[tuple[Tensor, ...], Form, Tensor]:
    """The ids, their form and the values of a `torch.sparse` matrix, read as [dst, src]."""
    checks.sparse_matrix(name, matrix, fix=".to_dense()" + ".to_sparse()" * (matrix.ndim == 2))
    if matrix.layout == torch.sparse_csr:
        return (matrix.crow_indices(), matrix.col_indices()), "csr", matrix.values()
    if matrix.layout == torch.sparse_csc:
        return (matrix.ccol_indices(), matrix.row_indices()), "csc", matrix.values()
    if (
        matrix.is_coalesced()
        or matrix.requires_grad
        or not (hasattr(matrix, "_indices") and hasattr(matrix, "_values"))
    ):
        if not matrix.is_coalesced():
            modes.refuse_capture(matrix, f"Coalescing `{name}`", "Call `coalesce()` beforehand.")
        matrix = matrix.coalesce()
        return (matrix.indices(),), "dst_src", matrix.values()
    # Duplicates add up anyway, and coalescing would make a new graph at every call.
    return (matrix._indices(),), "dst_src", matrix._values()


def read_matrix(
    matrix: Any,
    name: str,
    learnable: bool = False,
    kind: Kind | None = None,
    batch: Tensor | None = None,
) -> tuple[Snapshot, str]:
    """The graph of a matrix [dst, src], and the form that PyG would see it in."""
    ids: tuple[Tensor, ...]
    form: Form = "src_dst"
    if (found := origin(matrix)) == "torch.sparse":
        (ids, form, values), shape = read_sparse(matrix, name), matrix.shape
    elif found == "SparseTensor":
        (dst, src, values), shape = matrix.coo(), matrix.sparse_sizes()
        ids = src, dst
    elif hasattr(matrix, "tocoo"):
        matrix = matrix.tocoo()
        src, dst, values = map(_from_numpy, (matrix.col, matrix.row, matrix.data))
        ids, shape = (src, dst), matrix.shape
    else:
        matrix = _from_numpy(matrix) if isinstance(matrix, np.ndarray) else matrix
        return _read_dense(matrix, name, learnable), "edge_index"
    if values is not None:
        values = checks.vector(f"{name}.values()", values, ids[-1].size(-1), "edge", ids[0].device)
    kind = kind or ("square" if shape[0] == shape[1] else "bipartite")
    try:
        graph = reading.read(ids, form, (shape[1], shape[0]), kind, values, batch, name)
    except ValueError:
        if values is not None:
            checks.finite(f"{name}.values()", values)
        raise
    return graph, found or "edge_index"


def _from_numpy(array: Any) -> Any:
    if array.dtype.kind not in "biuf":
        return array
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _read_dense(matrix: Any, name: str, learnable: bool) -> Snapshot:
    checks.dense_matrix(name, matrix)
    size = matrix.size(-1)
    if learnable or not reading.live(matrix):
        edges: Pattern = Complete(size, matrix.device)
        return weights.attach(Snapshot(edges, checked=reading.live(matrix)), matrix, None)
    on_device = backend.on_device(matrix)
    key = (
        "dense",
        matrix.data_ptr(),
        matrix.shape,
        matrix.dtype,
        on_device and weights.stream(matrix),
    )
    record = None if on_device else cache.digest(matrix)
    if (entry := cache.find(key)) is not None:
        if torch.equal(entry[0], matrix) if on_device else entry[0] == record:
            return entry[1]
    with modes.lasting():
        graph = Snapshot(Complete(size, matrix.device))
        signed = weights.inspect(graph, matrix, None)
        if matrix.ndim == 2 and matrix.count_nonzero() < SPARSE_BELOW * matrix.numel():
            dst, src = matrix.nonzero().T.int().contiguous()
            edges = Pattern(src, dst, size, size, "square", bool((src == dst).any()))
            graph = Snapshot(edges, matrix[dst, src], signed=signed)
        else:
            graph = Snapshot(graph.edges, matrix.clone(), signed=signed)
        record = matrix.clone() if on_device else record
    cache.store(key, record, graph, matrix.numel() // 4, [matrix.untyped_storage()])
    return graph


def stored(graph: Snapshot) -> dict[str, Any]:
    """`graph` as tensors and plain values alone, so that every later release can open it.

    The tensors are copies, since sending one to another process moves and shares its memory.
    """
    edges = graph.edges.tensors()
    weight, batch = (
        t if t is None or t.requires_grad else t.clone() for t in (graph.weight, graph.batch)
    )
    if not edges.local:
        raise ValueError("A shard belongs to its process group. Store its edges instead.")
    return {
        "ids": None if isinstance(edges, Complete) else (edges.src.clone(), edges.dst.clone()),
        "sizes": (edges.num_src, edges.num_dst),
        "kind": edges.kind,
        "weight": weight,
        "batch": batch,
    }


def restored(state: dict[str, Any]) -> Snapshot:
    ids, weight = state["ids"], state["weight"]
    if ids is None:
        return _read_dense(weight, "matrix", weight.requires_grad)
    return reading.read(ids, "src_dst", state["sizes"], state["kind"], weight, state["batch"])
