"""Read any of PyG's graph forms."""

from typing import TypeAlias

import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.graph import matrices, validation
from gcn_ext.graph.graph import Graph
from gcn_ext.graph.ids import Form, Ids
from gcn_ext.nn.layer import Pair
from gcn_ext.runtime.mode import Mode

Adjacency: TypeAlias = Tensor | Graph  # or a `torch_sparse.SparseTensor`


def read_graph(
    given: Adjacency,
    weight: Tensor | None,
    x: Tensor,
    mode: Mode,
    reverse: bool = False,
    pair: Pair | None = None,
    one_set: bool = False,
) -> Graph:
    """The graph over `x` of [..., N, F], for one call. With `reverse`, the edges are reversed.

    With `one_set`, the sizes of an `EdgeIndex` are ignored, as by a built-in that adds self-loops.
    PyG may have taken them from the largest ids, which can differ in any directed graph.
    """
    n, wanted = x.shape[-2], pair.num_dst if pair else None
    if isinstance(given, Graph):
        graph = _read_held(given, weight, x, mode, reverse, bool(pair))
    elif not matrices.is_pyg_sparse(given):
        edge_index = validation.edge_index(given)
        if not (edge_index.is_cpu and x.is_cpu):
            checks.device("edge_index", edge_index.device, x.device)
        if weight is not None:
            weight = validation.edge_weight(weight, edge_index.shape[1], x.device)
            checks.samples("x", x, weight.shape[:-2])
        if given is not edge_index and not one_set:
            if (found := _two_sets(given, n, wanted, reverse)) is not None:
                wanted, pair = found, Pair(found)
        form: Form = "dst_src" if reverse else "src_dst"
        sizes = n, n if wanted is None else wanted
        ids = Ids((edge_index,), form, sizes, "bipartite" if pair else "square")
        return Graph.read(ids, weight, mode)
    elif weight is not None:
        raise ValueError(
            "`edge_weight` was given with a sparse matrix, which holds its own weights. Put the "
            "weights into the matrix, or pass an `edge_index` of shape [2, E]."
        )
    else:
        ids, values = matrices.read_sparse(given, "edge_index", "bipartite" if pair else None)
        checks.device("edge_index", ids.tensors[0].device, x.device)
        graph = Graph.read(ids, values, mode, "edge_index.values()")

    if reverse and graph.origin != "edge_index":
        raise ValueError(
            "A sparse matrix is read as [dst, src], which contradicts `flow='target_to_source'`. "
            "Pass its transpose to a layer with the default flow."
        )
    edges = graph.edges
    if edges.num_rows != n or wanted not in (None, edges.num_dst):
        order = f" Or check the order of the arguments: {checks.ORDER}"
        raise ValueError(
            f"`edge_index` is a [dst, src] matrix of shape [{edges.num_dst}, {edges.num_src}], but "
            f"`x` has {n} source and {wanted or 'any number of'} destination nodes. Build the "
            "matrix with that size, which for a `Graph` is its `num_nodes`."
            + ("" if x.layout == torch.strided else order)
        )
    return graph


def _two_sets(given: object, n: int, wanted: int | None, reverse: bool) -> int | None:
    """The number of destinations, if `given` is an `EdgeIndex` that is not square."""
    sources, destinations = validation.known_sizes(given)[:: -1 if reverse else 1]
    if sources is None or destinations is None or sources == destinations:
        return None
    if sources != n or wanted not in (None, destinations):
        raise ValueError(
            f"`edge_index` has {sources} source and {destinations} destination nodes, but `x` has "
            f"{n} and {wanted or 'any number'}. Give the `EdgeIndex` that `sparse_size`, or pass "
            "`edge_index.as_tensor()`."
        )
    return destinations


def _read_held(
    held: Graph, weight: Tensor | None, x: Tensor, mode: Mode, reverse: bool, pair: bool
) -> Graph:
    if not reverse:
        checks.rows("x", x, held.num_nodes)
    checks.device("edge_index", held.edges.device, x.device)
    if weight is not None:
        weight = validation.edge_weight(weight, held.count_for_weights(), x.device)
    graph, kind = held.current(mode), "bipartite" if pair else held.edges.kind
    if reverse or kind != held.edges.kind:
        graph = graph.viewed(kind, reverse, mode)
    graph = graph.with_weight(weight, mode)
    if graph.weight is not None:
        checks.samples("x", x, graph.weight.shape[:-2])
    return graph
