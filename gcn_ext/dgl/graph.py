"""Read a DGL graph or block."""

from torch import Tensor

from gcn_ext import checks
from gcn_ext.graph import dgl_graphs, validation
from gcn_ext.graph.dgl_graphs import DGLGraph
from gcn_ext.graph.graph import Graph
from gcn_ext.runtime.mode import Mode


def read_graph(
    given: DGLGraph | Graph,
    weight: Tensor | None,
    x: Tensor,
    mode: Mode,
    pair: bool = False,
    per_feature: bool = False,
) -> Graph:
    """The graph over `x` of [..., N, F], for one call.

    With a `pair` of features it is bipartite. With `per_feature`, weights may broadcast against the
    features in any way.
    """
    if isinstance(given, Graph):
        checks.rows("feat", x, given.num_nodes)
        checks.device("graph", given.edges.device, x.device)
        if weight is not None:
            weight = _read_weight(weight, given.count_for_weights(), x, per_feature)
        graph = given.current(mode)
        if graph.weight is not None:
            checks.samples("feat", x, graph.weight.shape[:-2])
        if pair and graph.edges.kind == "square":
            graph = graph.viewed("bipartite", False, mode)
        return graph.with_weight(weight, mode)
    ids = dgl_graphs.read_ids(given, mode)
    checks.rows("feat", x, ids.sizes[0])  # type: ignore[index]
    if not (x.is_cpu and ids.tensors[1].is_cpu):
        checks.device("graph", ids.tensors[1].device, x.device)
    if weight is not None:
        weight = _read_weight(weight, ids.tensors[1].shape[0], x, per_feature)
    if pair and ids.kind == "square":
        ids = ids._replace(kind="bipartite")
    return Graph.read(ids, weight, mode)


def with_batch(graph: Graph, given: DGLGraph | Graph, mode: Mode) -> Graph:
    """`graph`, which was read from `given`, with the graph id of each node."""
    if isinstance(given, Graph):
        return graph
    return graph.with_batch(dgl_graphs.batch_sizes(given, graph.edges.kind), mode, as_sizes=True)


def _read_weight(weight: Tensor, count: int, x: Tensor, per_feature: bool) -> Tensor:
    found = validation.dgl_edge_weight(weight, count, x.device)
    if found.ndim == 1 or (found.numel() == count > 0 and found.ndim <= x.ndim):
        return found.reshape(count) if found.ndim > 1 else found
    if not per_feature and (found.ndim != 3 or found.size(-1) != 1):
        raise ValueError(
            f"`edge_weight` must have shape [{count}], or [{count}, B, 1] with weights for each "
            f"sample, but got {checks.describe(weight)}."
        )
    checks.samples("feat", x, found.shape[:-2], least=2 if per_feature else 3)
    return found
