"""Which graphs a variant can be used on."""

from torch import Tensor

from gcn_ext.core.conventions import VARIANTS, Convention
from gcn_ext.graph.graph import Graph


def variant_rule(variant: str, graph: Graph, degree: Tensor | None = None) -> Convention:
    """The row of the table for `variant`, which must make sense on `graph`."""
    kind, rule = graph.edges.kind, VARIANTS[variant]
    if degree is not None:
        graph.edges.require_whole("`degree`", "Leave it out, as a shard has every in-edge.")
    if kind == "bipartite" and (rule.fill or rule.laplacian):
        raise ValueError(
            f"`variant={variant!r}` needs each node's own features, but a pair of features or a "
            "bipartite graph has two sets of nodes. Use `variant='sum'`, 'mean' or "
            "'sym_no_loops', or a layer without one. To read an `EdgeIndex` as one set, pass its "
            "`as_tensor()`."
        )
    if kind == "bipartite" and degree is not None:
        raise ValueError("`degree` is for subgraphs and blocks, but this graph is bipartite.")
    if kind == "block" and degree is None and rule.src_power:
        full = "full_edge_index" + ", full_edge_weight" * (graph.weight is not None)
        raise ValueError(
            f"`variant={variant!r}` on a block needs the degrees of its input nodes. Pass "
            f"`degree=gcn_ext.degree({full}, num_nodes=N, variant=variant)[input_nodes]` "
            "to a layer; an operator takes none."
        )
    # Between two sets of nodes, the sources have no in-edges.
    return rule._replace(src_degree="out") if kind == "bipartite" else rule
