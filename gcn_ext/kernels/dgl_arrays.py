"""Read a DGL graph and its weights, without importing DGL."""

from typing import Any

import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.kernels import cache, reading
from gcn_ext.kernels.pattern import Kind
from gcn_ext.kernels.reading import Form

Ids = tuple[tuple[Tensor, ...], Form, tuple[int, int], Kind]


def read_weight(weight: Any, count: int, device: torch.device) -> Tensor:
    """DGL's weights as [E], or if they broadcast against its features, as [..., E, k]."""
    checks.numbers("edge_weight", weight, "edge", device)
    if weight.ndim < 2 or len(weight) != count or weight.shape[1:] == (1,):
        return checks.vector("edge_weight", weight, count, "edge", device)
    return weight.movedim(0, -2)


def read_ids(graph: Any) -> Ids:
    """The arrays of a DGL graph, their form, and its sizes and kind.

    DGL is slow to hand them out, but they are views that show any write to the graph, so they are
    kept. Whatever adds or removes a node or an edge gives the graph a new `_graph`.
    """
    index = getattr(graph, "_graph", None)
    if index is not None and (entry := cache.find(key := ("dgl", id(index), id(type(graph))))):
        return entry[1]
    if not hasattr(graph, "canonical_etypes"):
        fix = ((checks.graph_fix(graph, "graph") or "") + checks.order_fix(graph)).lstrip()
        if isinstance(graph, Tensor) and graph.shape[:1] == (2,) and not graph.is_floating_point():
            fix = "For an `edge_index`, pass `gcn_ext.Graph(graph, num_nodes=N)`."
        if not fix:
            fix = "Only `GCN` takes a list of blocks." if isinstance(graph, list) else checks.ORDER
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


def read_batch(graph: Any, kind: Kind, num_nodes: int) -> tuple[Tensor | None, int]:
    """The graph of each node if `graph` is a batch of several, and their number."""
    if getattr(graph, "_batch_num_nodes", True) is None:  # asking would copy a count to the GPU
        return None, 1
    if kind != "square" or len(sizes := graph.batch_num_nodes()) == 1:
        return None, 1
    batch = torch.repeat_interleave(sizes, output_size=num_nodes)
    if reading.live(sizes):  # at the same address each time, where the cache looks for it
        if (entry := cache.find(key := ("dgl batch", id(sizes), num_nodes))) is not None:
            return entry[1].copy_(batch), len(sizes)
        with modes.lasting():
            cache.store(key, None, batch := batch.clone(), 0, [sizes])
    return batch, len(sizes)
