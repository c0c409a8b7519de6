"""Read a DGL graph, without importing DGL."""

from typing import Any, TypeAlias

from torch import Tensor

from gcn_ext import checks
from gcn_ext.core.protocols import Kind
from gcn_ext.graph import cache, validation
from gcn_ext.graph.ids import Form, Ids
from gcn_ext.runtime.mode import Mode

DGLGraph: TypeAlias = Any


def read_ids(graph: DGLGraph, mode: Mode) -> Ids:
    """The ids of a DGL graph with one edge type.

    DGL is slow to hand them out, so they are cached. They are views that show any write to the
    graph, and whatever adds or removes a node or an edge gives the graph a new `_graph`.
    """
    structure = getattr(graph, "_graph", None)
    if structure is None or not mode.eager:
        return _ask_dgl(graph)
    key = "dgl", id(structure), id(type(graph))  # a block may share its structure with a graph
    return cache.get(key, (), (structure,), lambda: _same_as_before(graph, mode), mode)


def _same_as_before(graph: DGLGraph, mode: Mode) -> Ids:
    """`graph[etype]` is a new graph at every call, whose new tensors view its parent's arrays.

    What is prepared from tensors dies with them, so the first ones are kept and used again. They
    last as long as the relation's table of edge data, which all such graphs share.
    """
    ids = _ask_dgl(graph)
    if graph.etypes == ["_E"]:  # DGL's name for the edges of a graph that has no named relations
        return ids
    for table in getattr(graph, "_edge_frames", [])[:1]:
        key = "dgl relation", id(table), *[cache.place(part, mode) for part in ids.tensors]
        return ids._replace(tensors=cache.get(key, (), (table,), lambda: ids.tensors, mode))
    return ids


def _ask_dgl(graph: DGLGraph) -> Ids:
    if not hasattr(graph, "canonical_etypes"):
        fix = validation.dgl_graph_fix(graph)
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
    return Ids(*_tensors(graph), sizes, kind, "graph")


def _tensors(graph: DGLGraph) -> tuple[tuple[Tensor, ...], Form]:
    try:
        return graph.all_edges(), "src_dst"
    except Exception:  # DGL's own error, if the graph is restricted to compressed formats
        created = graph.formats()["created"][0]
        if created == "coo":
            raise
    pointers, ids, order = graph.adj_tensors(created)
    form: Form = "csc" if created == "csr" else "csr"  # DGL's matrix is [src, dst]
    return (pointers, ids, order) if len(order) else (pointers, ids), form


def batch_sizes(graph: DGLGraph, kind: Kind) -> Tensor | None:
    """The number of nodes in each graph, if `graph` is a batch of several."""
    # On a graph that is no batch, `batch_num_nodes` would copy a count to the GPU, and so wait.
    if kind != "square" or getattr(graph, "_batch_num_nodes", True) is None:
        return None
    sizes = graph.batch_num_nodes()
    return sizes if len(sizes) != 1 else None
