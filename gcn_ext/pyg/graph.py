"""Read any of PyG's graph forms."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from gcn_ext.core import checks
from gcn_ext.core.graph import Form, GraphInput, Kind, read_sparse


def form_of(graph: Any) -> str:
    """The name of a graph's form, which decides how the built-in GCN adds self-loops."""
    if isinstance(graph, Tensor):
        return "edge_index" if graph.layout == torch.strided else "torch.sparse"
    return "SparseTensor" if isinstance(graph, SparseTensor) else "edge_index"


def read_graph(
    graph: Any,
    weight: Any,
    x: Tensor,
    batch: Any = None,
    flow: str = "source_to_target",
    num_dst: int | None = None,
) -> GraphInput:
    """The graph over nodes-first `x`. `num_dst` is the size of a second set of nodes, if known."""
    n, form = x.size(0), form_of(graph)
    if batch is not None:
        batch = checks.batch(batch, n, x.device)
    if form == "edge_index":
        graph = graph.as_tensor() if isinstance(graph, EdgeIndex) else graph
        checks.edge_index(graph)
        checks.device("edge_index", graph, x.device)
        if weight is not None:
            weight = checks.vector("edge_weight", weight, graph.size(1), "edge", x.device)
        order: Form = "src_dst" if flow == "source_to_target" else "dst_src"
        return GraphInput(
            order, (graph,), n, n if num_dst is None else num_dst, "square", weight, batch
        )

    if weight is not None:
        raise ValueError(
            "`edge_weight` was given with a sparse matrix, which holds its own weights. Put the "
            "weights into the matrix, or pass an `edge_index` of shape [2, E]."
        )
    if flow != "source_to_target":
        raise ValueError(
            f"A sparse matrix is read as [dst, src], which contradicts `flow={flow!r}`. Pass its "
            "transpose to a layer with the default flow."
        )
    if form == "torch.sparse":
        given = read_sparse(graph, "edge_index")
    else:
        (dst, src, values), (rows, columns) = graph.coo(), graph.sparse_sizes()
        kind: Kind = "square" if rows == columns else "bipartite"
        given = GraphInput("src_dst", (src, dst), columns, rows, kind, values)
    checks.device("edge_index", given.ids[0], x.device)
    if given.weight is not None:
        checks.vector("edge_index.values()", given.weight, given.ids[-1].size(-1), "edge", x.device)
    if given.num_src != n or (num_dst is not None and num_dst != given.num_dst):
        raise ValueError(
            f"`edge_index` is a [dst, src] matrix of shape [{given.num_dst}, {given.num_src}], but "
            f"`x` has {n} source and {num_dst or 'any number of'} destination nodes. Build the "
            "matrix with that size."
        )
    return given._replace(batch=batch)
