"""Read a DGL graph or block."""

from typing import Any

from torch import Tensor

from gcn_ext import checks
from gcn_ext.core.graph import Graph
from gcn_ext.kernels import dgl_arrays, reading
from gcn_ext.kernels.snapshot import Snapshot


def read_graph(
    graph: Any,
    weight: Any,
    x: Tensor,
    batched: bool = False,
    pair: bool = False,
    per_feature: bool = False,
) -> Snapshot:
    """The graph over `x` of [..., N, F], if `batched` with the graph of each node.

    With `per_feature`, weights may broadcast against features in any way.
    """
    if isinstance(graph, Graph):
        checks.rows("feat", x, graph.num_nodes)
        checks.device("graph", graph._edges.tensors().src, x.device)
        if weight is not None:
            weight = _read_weight(weight, graph._listed_edges(), x, per_feature)
        view = ("bipartite", False) if pair and graph._edges.kind == "square" else None
        found = graph._now(weight, None, view)
        if weight is None and found.weight is not None:
            checks.samples("feat", x, found.weight.shape[:-2])
        return found
    ids, form, sizes, kind = dgl_arrays.read_ids(graph)
    checks.rows("feat", x, sizes[0])
    if not (x.is_cpu and ids[1].is_cpu):
        checks.device("graph", ids[1], x.device)
    if weight is not None:
        weight = _read_weight(weight, ids[1].shape[0], x, per_feature)
    batch = dgl_arrays.read_batch(graph, kind, sizes[1])[0] if batched else None
    kind = "bipartite" if pair and kind == "square" else kind
    return reading.read(ids, form, sizes, kind, weight, batch, "graph")


def _read_weight(weight: Any, count: int, x: Tensor, per_feature: bool) -> Tensor:
    found = dgl_arrays.read_weight(weight, count, x.device)
    if found.ndim == 1 or (found.numel() == count > 0 and found.ndim <= x.ndim):
        return found.reshape(count) if found.ndim > 1 else found
    if not per_feature and (found.ndim != 3 or found.size(-1) != 1):
        raise ValueError(
            f"`edge_weight` must have shape [{count}], or [{count}, B, 1] with weights for each "
            f"sample, but got {checks.describe(weight)}."
        )
    checks.samples("feat", x, found.shape[:-2], least=2 if per_feature else 3)
    return found


def batch_size(graph: Any) -> int | None:
    """The number of graphs, unless only a `batch` vector tells."""
    return graph._batch_size if isinstance(graph, Graph) else getattr(graph, "batch_size", None)
