"""Read the forms in which graphs and weights come. No framework is imported to do so."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.kernels import backend, cache, snapshot
from gcn_ext.kernels.pattern import Complete, Kind, Pattern
from gcn_ext.kernels.snapshot import Form, Snapshot

SPARSE_BELOW = 0.15  # the share of a dense matrix's entries below which it pays to list them

Ids = tuple[tuple[Tensor, ...], Form, tuple[int, int], Kind]


def edge_index(value: Any) -> Tensor:
    """`value` as a plain integer tensor of shape [2, E]."""
    if type(value) is not Tensor and isinstance(value, Tensor):
        if hasattr(value, "as_tensor"):  # PyG's `EdgeIndex`
            value = value.as_tensor()
        elif modes.eager():
            value = value.as_subclass(Tensor)
    checks.edge_index(value)
    return value


def dgl_weight(weight: Any, count: int, device: torch.device) -> Tensor:
    """DGL's weights as [E], or if they broadcast against its features, as [..., E, k]."""
    checks.numbers("edge_weight", weight, "edge", device)
    if weight.ndim < 2 or len(weight) != count or weight.shape[1:] == (1,):
        return checks.vector("edge_weight", weight, count, "edge", device)
    return weight.movedim(0, -2)


WEIGHTS: dict[str, Callable[[Any, int, torch.device], Tensor]] = {
    "samples": checks.edge_weight,
    "dgl": dgl_weight,
}


def origin(matrix: Any) -> str | None:
    """The name of a sparse matrix's form, if it is one of PyG's."""
    if isinstance(matrix, Tensor):
        return None if matrix.layout == torch.strided else "torch.sparse"
    return "SparseTensor" if hasattr(matrix, "sparse_sizes") else None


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
        (ids, form, values), shape = snapshot.read_sparse(matrix, name), matrix.shape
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
        graph = snapshot.read(ids, form, (shape[1], shape[0]), kind, values, batch, name)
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
    if learnable or not snapshot.live(matrix):
        edges: Pattern = Complete(size, matrix.device)
        return snapshot.attach(Snapshot(edges, checked=snapshot.live(matrix)), matrix, None)
    on_device = backend.on_device(matrix)
    key = (
        "dense",
        matrix.data_ptr(),
        matrix.shape,
        matrix.dtype,
        on_device and snapshot.stream(matrix),
    )
    record = None if on_device else cache.digest(matrix)
    if (entry := cache.find(key)) is not None:
        if torch.equal(entry[0], matrix) if on_device else entry[0] == record:
            return entry[1]
    with modes.lasting():
        graph = Snapshot(Complete(size, matrix.device))
        signed = snapshot.inspect(graph, matrix, None)
        if matrix.ndim == 2 and matrix.count_nonzero() < SPARSE_BELOW * matrix.numel():
            dst, src = matrix.nonzero().T.int().contiguous()
            edges = Pattern(src, dst, size, size, "square", bool((src == dst).any()))
            graph = Snapshot(edges, matrix[dst, src], signed=signed)
        else:
            graph = Snapshot(graph.edges, matrix.clone(), signed=signed)
        record = matrix.clone() if on_device else record
    cache.store(key, record, graph, matrix.numel() // 4, [matrix.untyped_storage()])
    return graph


def dgl_ids(graph: Any) -> Ids:
    """The arrays of a DGL graph, their form, and its sizes and kind.

    DGL is slow to hand them out, but they are views that show any write to the graph, so they are
    kept. Whatever adds or removes a node or an edge gives the graph a new `_graph`.
    """
    index = getattr(graph, "_graph", None)
    if index is not None and (entry := cache.find(key := ("dgl", id(index), id(type(graph))))):
        return entry[1]
    if not hasattr(graph, "canonical_etypes"):
        fix = checks.graph_fix(graph, "graph") or "Layers take the graph first, then the features."
        if isinstance(graph, Tensor) and graph.shape[:1] == (2,) and not graph.is_floating_point():
            fix = "For an `edge_index`, pass `gcn_ext.Graph(graph)`."
        fix = "Only `GCN` takes a list of blocks." if isinstance(graph, list) else fix
        raise TypeError(f"`graph` must be a DGLGraph, but got {checks.describe(graph)}. {fix}")
    if len(relations := graph.canonical_etypes) != 1:
        raise ValueError(
            f"`graph` must have one edge type, but has {len(relations)}. Pass `graph[etype]`, or "
            "wrap the layer in `dgl.nn.HeteroGraphConv`."
        )
    src_type, _, dst_type = relations[0]
    sizes = graph.num_src_nodes(src_type), graph.num_dst_nodes(dst_type)
    kind: Kind = "block" if graph.is_block else "square"
    if src_type != dst_type or sizes[1] > sizes[0]:
        kind = "bipartite"
    with modes.lasting():
        ids, form = _dgl_arrays(graph)
    found = ids, form, sizes, kind
    if index is not None and modes.eager():
        # `graph[etype]` is new at every call, but has its parent's arrays and table of edge data.
        for table in getattr(graph, "_edge_frames", [])[:1]:
            earlier = cache.find(("dgl", id(table)))
            if earlier is not None and _places(earlier[1]) == _places(ids):
                found = earlier[1], form, sizes, kind
            else:
                cache.store(("dgl", id(table)), None, ids, 0, [table])
        cache.store(key, None, found, 0, [index])
    return found


def _dgl_arrays(graph: Any) -> tuple[tuple[Tensor, ...], Form]:
    try:
        return graph.all_edges(), "src_dst"
    except Exception:  # DGL's own error, if the graph is restricted to compressed formats
        created = graph.formats()["created"][0]
        if created == "coo":
            raise
    pointers, ids, order = graph.adj_tensors(created)
    # DGL's matrix is [src, dst].
    return (pointers, ids, order)[: 2 + (len(order) > 0)], "csc" if created == "csr" else "csr"


def _places(ids: tuple[Tensor, ...]) -> list[object]:
    return [(part.data_ptr(), part.shape, part.dtype, part.device) for part in ids]


def dgl_batch(graph: Any, kind: Kind, num_nodes: int) -> tuple[Tensor | None, int]:
    """The graph of each node if `graph` is a batch of several, and their number."""
    if getattr(graph, "_batch_num_nodes", True) is None:  # asking would copy a count to the GPU
        return None, 1
    if kind != "square" or len(sizes := graph.batch_num_nodes()) == 1:
        return None, 1
    batch = torch.repeat_interleave(sizes, output_size=num_nodes)
    if snapshot.live(sizes):  # at the same address each time, where the cache looks for it
        if (entry := cache.find(key := ("dgl batch", id(sizes), num_nodes))) is not None:
            return entry[1].copy_(batch), len(sizes)
        with modes.lasting():
            cache.store(key, None, batch := batch.clone(), 0, [sizes])
    return batch, len(sizes)


def stored(graph: Snapshot) -> dict[str, Any]:
    """`graph` as tensors and plain values alone, so that every later release can open it."""
    edges = graph.edges.tensors()
    if not edges.local:
        raise ValueError("A shard belongs to its process group. Store its edges instead.")
    return {
        "ids": None if isinstance(edges, Complete) else (edges.src, edges.dst),
        "sizes": (edges.num_src, edges.num_dst),
        "kind": edges.kind,
        "weight": graph.weight,
        "batch": graph.batch,
    }


def restored(state: dict[str, Any]) -> Snapshot:
    ids, weight = state["ids"], state["weight"]
    if ids is None:
        return _read_dense(weight, "matrix", weight.requires_grad)
    return snapshot.read(ids, "src_dst", state["sizes"], state["kind"], weight, state["batch"])
