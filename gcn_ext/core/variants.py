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
    graph: Graph, weight: Tensor, rule: Convention, degree: Tensor | None, check: bool
) -> Matrix:
    """The matrix M of `rule`. `degree`, if given, is of the graph that this one was sampled from.

    Without `check`, no value is read, and a negative degree under a square root gives NaN.
    """
    edges, weight, own, loop_values = _separate_loops(graph, weight, rule)
    if degree is not None:
        src_degree = align(degree, weight.dim())
        dst_degree = src_degree[: graph.num_dst]
        others = dst_degree if own is None else dst_degree - own
        sampled = _degree(graph, edges, weight, "in")
        weight = weight * (others / sampled.masked_fill(sampled == 0, 1)).index_select(0, edges.dst)
    elif rule.dst_power or rule.src_power or rule.laplacian:
        counted = torch.ones_like(weight) if rule.counted else weight
        others = _degree(graph, edges, counted, rule.dst_degree)
        src_degree = dst_degree = others if own is None else others + own
        if rule.src_power and rule.src_degree != rule.dst_degree:
            src_degree = _degree(graph, edges, counted, rule.src_degree)

    # Dividing, where the formula multiplies by a negative power, keeps gradients from overflowing.
    if rule.dst_power:
        root = _root(dst_degree, rule.dst_power, rule, check)
        weight = weight / root.index_select(0, edges.dst)
    if rule.src_power:
        if src_degree is not dst_degree or rule.src_power != rule.dst_power:
            root = _root(src_degree, rule.src_power, rule, check)
        weight = weight / root.index_select(0, edges.src)
    if own is None:
        return Matrix(graph, edges, weight)

    scale: Tensor | float = 1.0
    if rule.dst_power or rule.src_power:
        scale = _root(dst_degree, rule.dst_power + rule.src_power, rule, check=False)
        if loop_values is not None and (loops := graph.split()[1]) is not None:
            loop_values = loop_values / scale.index_select(0, loops.dst)
    if not rule.laplacian:
        return Matrix(graph, edges, weight, own / scale, loop_values)
    # `others` is degree - own without the rounding, which would dominate where loops outweigh edges.
    diagonal = others / scale
    if rule.dst_power or rule.src_power:
        diagonal = torch.where(dst_degree == 0, 1 - own / scale, diagonal)
    return Matrix(graph, edges, -weight, diagonal, None if loop_values is None else -loop_values)


def degrees(graph: Graph, weight: Tensor, rule: Convention) -> Tensor:
    """The row sums of `rule`'s Â."""
    edges, weight, own, _ = _separate_loops(graph, weight, rule)
    others = _degree(graph, edges, weight, "in")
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


def _degree(graph: Graph, edges: Edges, weight: Tensor, side: Side) -> Tensor:
    if side == "in":
        return sum_by(edges.dst, weight, graph.num_dst)
    return sum_by(edges.src, weight, graph.num_src)


def _root(degree: Tensor, power: float, rule: Convention, check: bool) -> Tensor:
    """`degree ** power`, to divide by. A zero degree gives infinity, so that the quotient is 0."""
    if check and power != 1 and (degree < 0).any():
        where = (degree < 0).nonzero()[0].tolist()
        raise ValueError(
            f"The edge weights (or `degree`) give node {where[0]} a negative degree, "
            f"{degree[tuple(where)].item():g}, which has no square root. Pass `edge_weight.abs()`, "
            "or use a variant without symmetric normalisation."
        )
    degree = degree.masked_fill(degree == 0, 1 if rule.floor else math.inf)
    return degree if power == 1 else degree.sqrt() if power == 0.5 else degree**power
