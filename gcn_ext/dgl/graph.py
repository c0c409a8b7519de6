"""Read a DGL graph or block."""

from typing import Any

import dgl
import torch
from torch import Tensor

from gcn_ext.core import checks, modes
from gcn_ext.core.graph import GraphInput, Kind
from gcn_ext.kernels import cache


def check_graph(graph: Any) -> None:
    if isinstance(graph, dgl.DGLGraph):
        return
    fix = (
        "Layers take the graph first, then the features. For a dense adjacency A[dst, src], pass "
        "`dgl.from_scipy(scipy.sparse.coo_matrix(A.T), eweight_name='w')`."
    )
    if isinstance(graph, list):
        fix = "Only `GCN` takes a list of blocks."
    raise TypeError(f"`graph` must be a DGLGraph, but got {checks.describe(graph)}. {fix}")


def read_graph(graph: Any, weight: Any, feat: Tensor, per_feature: bool = False) -> GraphInput:
    """The graph over nodes-first `feat`. With `per_feature`, weights may broadcast against it."""
    if len(relations := graph.canonical_etypes) != 1:
        raise ValueError(
            f"`graph` must have one edge type, but has {len(relations)}. Pass `graph[etype]`, or "
            "wrap the layer in `dgl.nn.HeteroGraphConv`."
        )
    src_type, _, dst_type = relations[0]
    kind: Kind = "bipartite" if src_type != dst_type else "block" if graph.is_block else "square"
    num_src, num_dst = graph.num_src_nodes(src_type), graph.num_dst_nodes(dst_type)
    if kind == "block" and num_dst > num_src:
        kind = "bipartite"
    if feat.size(0) != num_src:
        raise ValueError(
            f"`feat` has {feat.size(0)} nodes, but `graph` has {num_src} source nodes. Pass one "
            "row for each."
        )
    src, dst = _edges(graph)
    checks.device("graph", src, feat.device)
    if weight is not None:
        weight = _read_weight(weight, src.size(0), feat, per_feature)
    return GraphInput("src_dst", (src, dst), num_src, num_dst, kind, weight, None, "graph")


def _edges(graph: Any) -> tuple[Tensor, Tensor]:
    """`graph.edges()`, which is slow to call but returns views of the graph's own arrays.

    The views are kept, and show any write to the arrays. Whatever adds or removes a node or an edge
    gives the graph a new `_graph`, for which DGL has no public name.
    """
    arrays = graph._graph
    if (entry := cache.find(("dgl", id(arrays)))) is not None:
        return entry.value
    try:
        with cache.lasting():
            ends = graph.edges()
    except dgl.DGLError:  # the graph is restricted to a compressed format
        return graph.formats("coo").edges()
    if modes.eager():
        # `graph[etype]` is new at every call, but has its parent's arrays and table of edge data.
        table = graph._edge_frames[0]
        earlier = cache.find(("dgl", id(table)))
        if earlier is not None and _place(earlier.value) == _place(ends):
            ends = earlier.value
        for owner in arrays, table:
            cache.store(("dgl", id(owner)), (), ends, 0, [owner])
    return ends


def _place(ends: tuple[Tensor, Tensor]) -> list[object]:
    return [(ids.data_ptr(), ids.shape, ids.dtype, ids.device) for ids in ends]


def _read_weight(weight: Any, count: int, feat: Tensor, per_feature: bool) -> Tensor:
    if per_feature and isinstance(weight, Tensor) and weight.dim() > 1 and len(weight) == count:
        if weight.shape[1:].numel() == 1 and weight.dim() <= feat.dim():
            weight = weight.reshape(count)
        elif weight.layout == torch.strided and not weight.is_complex():
            checks.device("edge_weight", weight, feat.device)
            return weight
    return checks.vector("edge_weight", weight, count, "edge", feat.device)


def with_batch(given: GraphInput, graph: Any) -> GraphInput:
    """Add the graph of each node, if `graph` is a batch of several."""
    if given.kind != "square" or len(sizes := graph.batch_num_nodes()) == 1:
        return given
    return given._replace(batch=torch.repeat_interleave(sizes, output_size=given.num_dst))
