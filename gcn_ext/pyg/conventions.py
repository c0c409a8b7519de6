"""Which matrix each of PyG's layers makes of a graph, and when to leave a layer to PyG."""

from collections.abc import Callable

from torch.nn.parameter import is_lazy
from torch_geometric.nn import Linear, SumAggregation

from gcn_ext import checks
from gcn_ext.core import conventions as rules
from gcn_ext.core.conventions import Convention
from gcn_ext.graph.graph import Graph
from gcn_ext.nn.drop_in import AnyLayer, Reason
from gcn_ext.nn.modules import is_hooked

NORMALIZATIONS = {None: "laplacian", "rw": "laplacian_rw", "sym": "laplacian_sym"}


def gcn_norm(*options: str) -> Callable[[AnyLayer, Graph], Convention]:
    """The convention of a built-in that calls PyG's `gcn_norm`, and has these of its `options`."""

    def convention(layer: AnyLayer, graph: Graph) -> Convention:
        if "normalize" in options and not layer.normalize:
            return rules.UNNORMALISED
        is_square = graph.edges.kind == "square"
        if not ("add_self_loops" in options and layer.add_self_loops):
            return rules.IN_DEGREES if is_square else rules.IN_AND_OUT_DEGREES
        if not is_square:
            raise ValueError(
                "This graph joins two different sets of nodes, so it can have no self-loops. "
                "Construct the layer with `add_self_loops=False`."
            )
        return rules.PYG_GCN_NORM[graph.origin, "improved" in options and bool(layer.improved)]

    return convention


def get_laplacian(layer: AnyLayer, graph: Graph) -> Convention:
    """What PyG's `ChebConv` does with its `get_laplacian`."""
    if (rule := rules.PYG_CHEB.get((layer.normalization, layer.flow))) is None:
        checks.choice("normalization", layer.normalization, NORMALIZATIONS)
        raise ValueError(f"`flow` must be one of PyG's two, but got {layer.flow!r}.")
    return rule


def sums(layer: AnyLayer) -> bool:
    return type(layer.aggr_module) is SumAggregation


def is_lazy_linear(lin: AnyLayer) -> bool:
    return type(lin) is Linear and lin.in_channels <= 0 and is_lazy(lin.weight)


def runs_per_edge(layer: AnyLayer) -> str | None:
    if not sums(layer):
        return f"`aggr={layer.aggr!r}` runs edge by edge, so it has nothing to gain"
    if layer.decomposed_layers > 1:
        return "`decomposed_layers` runs edge by edge, so it has nothing to gain"
    return None


def skips_hooks(first: int) -> Reason:
    """For a built-in that calls `forward` on `lins[first:]`, and so does not run their hooks."""

    def reason(layer: AnyLayer) -> str | None:
        lins = [lin for lin in layer.lins[first:] if not is_lazy_linear(lin)]
        if any(is_hooked(lin, globally=False) for lin in lins):
            return "hooks on its later `lins`, which the built-in skips, could answer differently"
        return None

    return reason
