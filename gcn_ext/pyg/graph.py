"""Read any of PyG's graph forms."""

from typing import Any

import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core.graph import Graph
from gcn_ext.kernels import forms, reading
from gcn_ext.kernels.pattern import Kind
from gcn_ext.kernels.snapshot import Snapshot


def read_graph(
    graph: Any,
    weight: Any,
    x: Tensor,
    batch: Any = None,
    reverse: bool = False,
    pair: tuple[int | None] | None = None,
) -> tuple[Snapshot, str]:
    """The graph over `x` of [..., N, F], and the name of the form that it came in.

    `pair` holds the size of a second set of nodes, if there is one, or None where that is unknown.
    """
    n = x.shape[-2]
    kind: Kind = "bipartite" if pair else "square"
    if batch is not None:
        batch = checks.batch(batch, n, x.device)
    if isinstance(graph, Graph):
        found, origin = _read_held(graph, weight, x, batch, reverse, bool(pair)), graph._origin
    elif forms.origin(graph) is None:
        graph, origin = forms.edge_index(graph), "edge_index"
        if not (graph.is_cpu and x.is_cpu):
            checks.device("edge_index", graph, x.device)
        if weight is not None:
            weight = checks.edge_weight(weight, graph.shape[1], x.device)
            checks.samples("x", x, weight.shape[:-2])
        sizes = n, n if not pair or pair[0] is None else pair[0]
        form: reading.Form = "dst_src" if reverse else "src_dst"
        return reading.read((graph,), form, sizes, kind, weight, batch), origin
    elif weight is not None:
        raise ValueError(
            "`edge_weight` was given with a sparse matrix, which holds its own weights. Put the "
            "weights into the matrix, or pass an `edge_index` of shape [2, E]."
        )
    else:
        found, origin = forms.read_matrix(graph, "edge_index", kind=pair and kind, batch=batch)
        checks.device("edge_index", found.edges.tensors().src, x.device)

    if reverse and origin != "edge_index":
        raise ValueError(
            "A sparse matrix is read as [dst, src], which contradicts `flow='target_to_source'`. "
            "Pass its transpose to a layer with the default flow."
        )
    edges, wanted = found.edges, pair[0] if pair else None
    if edges.local and (edges.num_src != n or wanted not in (None, edges.num_dst)):
        raise ValueError(
            f"`edge_index` is a [dst, src] matrix of shape [{edges.num_dst}, {edges.num_src}], but "
            f"`x` has {n} source and {wanted or 'any number of'} destination nodes. Build the "
            "matrix with that size, which for a `Graph` is its `num_nodes`."
            + (x.layout != torch.strided)
            * f" Or check the order of the arguments: {checks.ORDER}"
        )
    return found, origin


def _read_held(
    graph: Graph, weight: Any, x: Tensor, batch: Tensor | None, reverse: bool, pair: bool
) -> Snapshot:
    if not reverse:
        checks.rows("x", x, graph.num_nodes)
    checks.device("edge_index", graph._edges.tensors().src, x.device)
    if weight is not None:
        weight = checks.edge_weight(weight, graph._listed_edges(), x.device)
    kind = "bipartite" if pair else graph._edges.kind
    changed = reverse or kind != graph._edges.kind
    found = graph._now(weight, batch, (kind, reverse) if changed else None)
    if found.weight is not None:
        checks.samples("x", x, found.weight.shape[:-2])
    return found
