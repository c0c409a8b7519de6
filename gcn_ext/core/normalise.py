"""From a graph to M = D⁻ᵃ Â D⁻ᵇ or its Laplacian, on any kind of edges."""

import math
from typing import NamedTuple

import torch

from gcn_ext import checks
from gcn_ext.core.conventions import Convention
from gcn_ext.core.protocols import EdgesLike, Side, Values
from gcn_ext.core.scatter import axis


class Factors(NamedTuple):
    """The matrix with `values[e] / (dst_divisor[i] · src_divisor[j])` for each edge e from j to
    i, plus `diagonal`.

    A part that is None is left out. Where there is a diagonal, `values` is 0 at the self-loops.
    Dividing, where the formulas multiply by a negative power, keeps gradients from overflowing.
    """

    values: Values
    dst_divisor: Values = None
    src_divisor: Values = None
    diagonal: Values = None


def normalise(
    edges: EdgesLike,
    weight: Values,
    rule: Convention,
    dtype: torch.dtype,
    degree: Values = None,
    check: bool = False,
) -> Factors:
    """The matrix of `rule`. `degree`, if given, is of the graph that this one was sampled from.

    Without `check`, a negative degree under a root gives NaN.
    """
    a, b = rule.dst_power, rule.src_power
    values, loops = with_loops(edges, weight, rule, dtype, apart=degree is not None)
    if not (a or b or rule.laplacian or degree is not None):
        return Factors(values, diagonal=loops)

    # `neighbours` is each node's degree without its self-loops.
    if degree is None:
        neighbours = degrees(edges, values, rule.dst_degree, rule, dtype)
        d_dst = d_src = neighbours if loops is None else neighbours + loops
        if b and rule.src_degree != rule.dst_degree:
            d_src = degrees(edges, values, rule.src_degree, rule, dtype)
    else:
        d_src, d_dst = degree, degree.narrow(axis(degree), 0, edges.num_dst)
        neighbours = d_dst if loops is None else d_dst - loops
        values = scaled_up(edges, values, neighbours, rule, dtype)

    positive = rule.fill != 0 and weight is None and degree is None
    safe = d_dst if positive or not (a or b) else without_zeros(edges, d_dst, rule)
    dst, src = power(safe, a, check), None
    if b:
        same = b == a and d_src is d_dst
        src = dst if same else power(without_zeros(edges, d_src, rule), b, check)
        src = edges.fetch_boundary(src)
    if loops is None:
        return Factors(values, dst, src)

    both = power(safe, a + b) if a or b else 1.0  # a self-loop has the same degree at both ends
    if not rule.laplacian:
        # torch takes two operations to divide a number by a tensor.
        is_one = isinstance(loops, float) and loops == 1
        return Factors(values, dst, src, both**-1 if is_one else loops / both)
    if not (a or b):
        diagonal = neighbours  # in `d_dst - loops`, the rounding of a heavy loop would swamp them
    elif isinstance(loops, float) and not loops:
        diagonal = 1.0
    elif a + b == 1:
        diagonal = edges.where(d_dst == 0, 1 - loops / both, neighbours / both)
    else:
        diagonal = 1 - loops / both
    return Factors(values, -1.0 if dst is None else -dst, src, diagonal)


def with_loops(
    edges: EdgesLike, weight: Values, rule: Convention, dtype: torch.dtype, apart: bool = False
) -> tuple[Values, Values]:
    """Â, as weights on the edges plus a diagonal that stands for the self-loops.

    The diagonal is None if the weights hold the loops themselves, which `apart` forbids.
    """
    if rule.loops == "keep" and not rule.fill and not rule.laplacian:
        return weight, None
    fill = float(rule.fill)
    if not edges.has_loops:
        return weight, fill
    if rule.loops in ("sum", "last") and not (apart or rule.laplacian):
        if (filled := edges.fill_loops(weight, fill)) is not None:
            return filled, None
    given = edges.ones(dtype) if weight is None else weight
    values = edges.zero_loops(given)
    if rule.loops == "drop" or (rule.loops == "last" and weight is None and fill == 1):
        return values, fill
    loops, has_loop = edges.loop_weights(given, last=rule.loops == "last")
    return values, loops + fill if rule.loops == "keep" else edges.where(has_loop, loops, fill)


def degrees(
    edges: EdgesLike, weight: Values, side: Side, rule: Convention, dtype: torch.dtype
) -> Values:
    if weight is None or rule.counts_edges:
        return edges.count(side, weight, dtype)
    return edges.sum_over(side, weight)


def scaled_up(
    edges: EdgesLike, weight: Values, full: Values, rule: Convention, dtype: torch.dtype
) -> Values:
    """A sample's weights, scaled so that each node's add up to those of the `full` graph."""
    sampled = degrees(edges, weight, "in", rule, dtype)
    factor = edges.at_dst(full / edges.where(sampled == 0, 1, sampled))
    return factor if weight is None else weight * factor


def without_zeros(edges: EdgesLike, degree: Values, rule: Convention) -> Values:
    """`degree`, with each zero as 1, or as infinity, so that dividing by it gives 0."""
    return edges.where(degree == 0, 1 if rule.zero_as_one else math.inf, degree)


def power(degree: Values, exponent: float, check: bool = False) -> Values:
    if exponent in (0, 1):
        return degree if exponent else None
    if check:
        checks.degrees(degree)
    return degree**exponent


def edge_values(edges: EdgesLike, factors: Factors, dtype: torch.dtype) -> Values:
    """The matrix's entry at each edge, with the degrees multiplied in."""
    values, dst, src, _ = factors
    if values is None:
        if src is not None and dst is not None:
            inverse = dst**-1
            return edges.at_dst(inverse) * edges.at_src(inverse if src is dst else src**-1)
        values = edges.ones(dtype)
    if dst is not None:
        values = values / (dst if isinstance(dst, float) else edges.at_dst(dst))
    return values if src is None else values / edges.at_src(src)
