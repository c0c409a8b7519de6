"""The variants and the built-in layers' conventions, as data, and the function that applies one."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gcn_ext.core.graph import Edges, Graph, Matrix, align, sum_by

Side = Literal["in", "out"]


class Convention(NamedTuple):
    """How a graph becomes M = D^-dst_power Â D^-src_power, or that matrix's Laplacian."""

    dst_power: float = 0
    src_power: float = 0
    # Â is A with a self-loop of weight `fill` on each node. A node's own loops come on top of
    # that ("keep"), give way to it ("drop"), or stand in for it with their "sum" or "mean".
    fill: float = 0
    loops: Literal["keep", "drop", "sum", "mean"] = "keep"
    laplacian: bool = False
    dst_degree: Side = "in"
    src_degree: Side = "in"
    counted: bool = False  # degrees count edges, whatever their weights
    floor: bool = False  # a zero degree counts as 1; otherwise its power is 0
    peak: bool = False  # the default λ is twice L's largest entry


VARIANTS = {
    "sum": Convention(),
    "self_loop": Convention(fill=1, loops="sum"),
    "rw": Convention(1, 0, fill=1, loops="sum"),
    "sym": Convention(0.5, 0.5, fill=1, loops="sum"),
    "laplacian": Convention(laplacian=True),
    "laplacian_rw": Convention(1, 0, laplacian=True),
    "laplacian_sym": Convention(0.5, 0.5, laplacian=True),
}
LAPLACIANS = tuple(name for name, rule in VARIANTS.items() if rule.laplacian)

_PYG_CHEB = Convention(laplacian=True, loops="drop", peak=True)
_PYG_CHEB_OUT = _PYG_CHEB._replace(dst_degree="out", src_degree="out")
_DGL_GCN = Convention(src_degree="out", counted=True, floor=True)

CONVENTIONS = VARIANTS | {
    "pyg gcn edge_index": Convention(0.5, 0.5, fill=1, loops="mean"),
    "pyg gcn edge_index improved": Convention(0.5, 0.5, fill=2, loops="mean"),
    "pyg gcn torch.sparse": Convention(0.5, 0.5, fill=1),
    "pyg gcn torch.sparse improved": Convention(0.5, 0.5, fill=2),
    "pyg gcn SparseTensor": Convention(0.5, 0.5, fill=1, loops="drop"),
    "pyg gcn SparseTensor improved": Convention(0.5, 0.5, fill=2, loops="drop"),
    "pyg gcn no loops": Convention(0.5, 0.5),
    "pyg gcn bipartite": Convention(0.5, 0.5, src_degree="out"),
    "pyg gcn unnormalised": Convention(),
    # PyG sums degrees over edge_index[0], which holds the destinations in the reversed flow.
    "pyg cheb None source_to_target": _PYG_CHEB_OUT,
    "pyg cheb None target_to_source": _PYG_CHEB,
    "pyg cheb sym source_to_target": _PYG_CHEB_OUT._replace(dst_power=0.5, src_power=0.5),
    "pyg cheb sym target_to_source": _PYG_CHEB._replace(dst_power=0.5, src_power=0.5),
    "pyg cheb rw source_to_target": _PYG_CHEB._replace(dst_power=1),
    "pyg cheb rw target_to_source": _PYG_CHEB._replace(dst_power=1),
    "dgl gcn none": _DGL_GCN,
    "dgl gcn right": _DGL_GCN._replace(dst_power=1),
    "dgl gcn left": _DGL_GCN._replace(src_power=1),
    "dgl gcn both": _DGL_GCN._replace(dst_power=0.5, src_power=0.5),
    "dgl cheb": Convention(0.5, 0.5, laplacian=True, floor=True),
}


def normalise(
    graph: Graph,
    weight: Tensor,
    rule: Convention,
    degree: Tensor | None,
    check: bool,
    unit: bool = False,
) -> Matrix:
    """The matrix M of `rule`. `degree`, if given, is of the graph that this one was sampled from.

    `unit` says that every weight is 1. Without `check`, a negative degree under a root gives NaN.
    """
    edges, weight, own, loop_values = _separate_loops(graph, weight, rule)
    counted = degree is None and (unit or rule.counted)
    if degree is not None:
        src_degree = align(degree, weight.dim())
        dst_degree = src_degree[: graph.num_dst]
        others = dst_degree if own is None else dst_degree - own
        sampled = _degree(graph, edges, weight, "in", unit)
        weight = weight * (others / sampled.masked_fill(sampled == 0, 1)).index_select(0, edges.dst)
    elif rule.dst_power or rule.src_power or rule.laplacian:
        summed = torch.ones_like(weight) if rule.counted and not unit else weight
        others = _degree(graph, edges, summed, rule.dst_degree, counted)
        src_degree = dst_degree = others if own is None else others + own
        if rule.src_power and rule.src_degree != rule.dst_degree:
            src_degree = _degree(graph, edges, summed, rule.src_degree, counted)

    # Dividing, where the formula multiplies by a negative power, keeps gradients from overflowing.
    divisor: Tensor | float = 1.0
    if powers := rule.dst_power + rule.src_power:
        divisor = _divisor(dst_degree, rule, counted)
    if rule.dst_power and isinstance(divisor, Tensor):
        root = _root(divisor, rule.dst_power, check and not counted)
        weight = weight / root.index_select(0, edges.dst)
    if rule.src_power:
        if src_degree is not dst_degree or rule.src_power != rule.dst_power:
            root = _root(_divisor(src_degree, rule, counted), rule.src_power, check and not counted)
        weight = weight / root.index_select(0, edges.src)
    if own is None:
        return Matrix(graph, edges, weight)

    if powers not in (0, 1):  # on the diagonal, the two powers meet at one node
        divisor = divisor**powers
    if loop_values is not None and isinstance(divisor, Tensor):
        loop_values = loop_values / divisor.index_select(0, graph.loop_nodes())
    if not rule.laplacian:
        return Matrix(graph, edges, weight, own / divisor, loop_values)
    diagonal = others / divisor  # not degree - own, whose rounding would swamp light edges
    if powers:
        plain = 1 - own / divisor
        diagonal = torch.where(dst_degree == 0, plain, diagonal) if powers == 1 else plain
    return Matrix(graph, edges, -weight, diagonal, None if loop_values is None else -loop_values)


def degrees(graph: Graph, weight: Tensor, rule: Convention) -> Tensor:
    """The row sums of `rule`'s Â."""
    edges, weight, own, _ = _separate_loops(graph, weight, rule)
    others = _degree(graph, edges, weight, "in", counted=False)
    return others if own is None else others + own


def _separate_loops(
    graph: Graph, weight: Tensor, rule: Convention
) -> tuple[Edges, Tensor, Tensor | None, Tensor | None]:
    """Â's edges and their weights, its diagonal, and each given loop's share of that diagonal."""
    if rule.loops == "keep" and not rule.fill and not rule.laplacian:
        return graph.edges, weight, None, None
    links, loops = graph.split()
    own = weight.new_full((graph.num_dst, *weight.shape[1:]), rule.fill)
    if loops is None or rule.loops == "drop":
        return links, links.select(weight), own, None
    shares = loops.select(weight)
    if rule.loops != "keep":
        count = sum_by(loops.dst, loops.select(torch.ones_like(weight)), graph.num_dst)
        own = own.masked_fill(count > 0, 0)
        if rule.loops == "mean":
            shares = shares / count.clamp(min=1).index_select(0, loops.dst)
    return links, links.select(weight), own + sum_by(loops.dst, shares, graph.num_dst), shares


def _degree(graph: Graph, edges: Edges, weight: Tensor, side: Side, counted: bool) -> Tensor:
    ends, size = (edges.dst, graph.num_dst) if side == "in" else (edges.src, graph.num_src)
    if counted and graph.readable and ends.is_cpu:  # twice as fast as summing ones
        return align(ends.bincount(minlength=size).to(weight.dtype), weight.dim())
    return sum_by(ends, weight, size)


def _divisor(degree: Tensor, rule: Convention, counted: bool) -> Tensor:
    """`degree`, with each zero as 1 or as infinity, which makes the quotient 0."""
    if counted and (rule.floor or rule.fill):
        return degree.clamp(min=1)
    return degree.masked_fill(degree == 0, 1 if rule.floor else math.inf)


def _root(degree: Tensor, power: float, check: bool) -> Tensor:
    if power == 1:
        return degree
    if check and (degree < 0).any():
        where = (degree < 0).nonzero()[0].tolist()
        raise ValueError(
            f"`edge_weight` (or `degree`) gives node {where[0]} a negative degree, "
            f"{degree[tuple(where)].item():g}, which has no square root. Pass `edge_weight.abs()`, "
            "or use a variant without symmetric normalisation."
        )
    return degree.sqrt() if power == 0.5 else degree**power
