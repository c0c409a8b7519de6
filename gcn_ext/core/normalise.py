"""From a graph to M = D⁻ᵃ Â D⁻ᵇ or its Laplacian, on any kind of edges, in NumPy or torch."""

import math

import torch

from gcn_ext import checks
from gcn_ext.core.conventions import Convention
from gcn_ext.kernels import arrays
from gcn_ext.kernels.arrays import Array, where
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.pattern import Complete, Pattern, Side


def normalise(
    edges: Pattern,
    weight: Array,
    rule: Convention,
    dtype: torch.dtype,
    degree: Array = None,
    check: bool = False,
) -> Matrix:
    """The matrix of `rule`. `degree`, if given, is of the graph that this one was sampled from.

    Without `check`, a negative degree under a root gives NaN.
    """
    a, b = rule.dst_power, rule.src_power
    # Â = links + diag(own)
    links, own = with_loops(edges, weight, rule, dtype, apart=degree is not None)
    if not (a or b or rule.laplacian or degree is not None):
        return Matrix(edges, dtype, links, diagonal=own)

    if degree is None:
        others = degrees(edges, links, rule.dst_degree, rule, dtype)
        d_dst = d_src = others if own is None else others + own
        if b and rule.src_degree != rule.dst_degree:
            d_src = degrees(edges, links, rule.src_degree, rule, dtype)
    else:
        d_src, d_dst = degree, degree.narrow(arrays.axis(degree), 0, edges.num_dst)
        others = d_dst if own is None else d_dst - own
        links = scaled_up(edges, links, others, rule, dtype)

    positive = bool(rule.fill) and weight is None and degree is None
    safe = d_dst if positive or not (a or b) else nonzero(d_dst, rule)
    dst = power(safe, a, check)
    src = dst if b == a and d_src is d_dst else power(nonzero(d_src, rule), b, check) if b else None
    src = src if src is None else edges.spread(src)
    if own is None:
        return Matrix(edges, dtype, links, dst, src)
    both = power(safe, a + b) if a or b else 1.0  # on the diagonal, the two powers meet at one node
    if not rule.laplacian:
        return Matrix(edges, dtype, links, dst, src, own / both)
    diagonal = laplacian_diagonal(d_dst, others, own, both, a + b)
    return Matrix(edges, dtype, links, -1.0 if dst is None else -dst, src, diagonal)


def with_loops(
    edges: Pattern, weight: Array, rule: Convention, dtype: torch.dtype, apart: bool = False
) -> tuple[Array, Array]:
    """Â as weights on the edges, plus a diagonal that stands for the self-loops, or None."""
    if rule.loops == "keep" and not rule.fill and not rule.laplacian:
        return weight, None
    fill = float(rule.fill)
    if not edges.loops:
        return weight, fill
    if (
        isinstance(edges, Complete)
        and rule.loops in ("sum", "last")
        and not (apart or rule.laplacian)
    ):
        return edges.filled(weight, fill), None
    values = edges.ones(dtype) if weight is None else weight
    links = edges.without_loops(values)
    if rule.loops == "drop" or (rule.loops == "last" and weight is None and fill == 1):
        return links, fill
    given, has_loop = edges.loop_weights(values, last=rule.loops == "last")
    return links, given + fill if rule.loops == "keep" else where(has_loop, given, fill)


def degrees(
    edges: Pattern, weight: Array, side: Side, rule: Convention, dtype: torch.dtype
) -> Array:
    if weight is None or rule.counted:
        return edges.count(side, weight, dtype)
    return edges.total(side, weight)


def scaled_up(
    edges: Pattern, weight: Array, full: Array, rule: Convention, dtype: torch.dtype
) -> Array:
    """A sample's weights, scaled so that each node's add up to those of the `full` graph."""
    sampled = degrees(edges, weight, "in", rule, dtype)
    factor = edges.at_dst(full / where(sampled == 0, 1, sampled))
    return factor if weight is None else weight * factor


def nonzero(degree: Array, rule: Convention) -> Array:
    """`degree`, with each zero as 1, or as infinity, so that dividing by it gives 0."""
    return where(degree == 0, 1 if rule.floor else math.inf, degree)


def power(degree: Array, exponent: float, check: bool = False) -> Array:
    if exponent in (0, 1):
        return degree if exponent else None
    if check:
        checks.degrees(arrays.tensor(degree))
    return degree**exponent


def laplacian_diagonal(
    degree: Array, others: Array, own: Array, both: Array, powers: float
) -> Array:
    """That of D - A, or of I - D⁻ᵃ A D⁻ᵇ."""
    if not powers:
        return others  # not degree - own, whose rounding would swamp light edges
    if isinstance(own, float) and not own:
        return 1.0
    plain = 1 - own / both
    return where(degree == 0, plain, others / both) if powers == 1 else plain
