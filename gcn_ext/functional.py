"""Polynomial filters, and the quantities of a graph that the layers take as arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core import filters, interpolation, normalise
from gcn_ext.core.conventions import BASES, LAPLACIANS, VARIANTS
from gcn_ext.core.protocols import Basis, Coefficients
from gcn_ext.core.scatter import sum_dtype
from gcn_ext.graph.graph import Graph
from gcn_ext.operator.assemble import Recipe, assemble
from gcn_ext.operator.operator import Operator
from gcn_ext.operator.radius import spectral_radius
from gcn_ext.operator.variants import variant_rule
from gcn_ext.runtime.entry import entry
from gcn_ext.runtime.mode import Mode, find_mode, outside_compiler


@entry
def polynomial(
    M: Operator,
    x: Tensor,
    coefficients: Tensor | Sequence[float],
    basis: str | tuple[str, float, float] = "chebyshev",
) -> Tensor:
    """Σ_k c_k P_k(M) x. With constant edge weights, its memory in training does not grow with K.

    Args:
        M: An operator. The Chebyshev and Jacobi bases suit one with eigenvalues from -1 to 1.
        x: Features, [N], [N, F] or [..., N, F].
        coefficients: [K], or [K, F] for a filter per feature. They may be learnable.
        basis: `"monomial"`, `"chebyshev"` or `("jacobi", a, b)`.
    """
    if not isinstance(M, Operator):
        raise TypeError(
            f"`M` must be an Operator, but got {checks.describe(M)}. Make one from a "
            "`gcn_ext.Graph`, with `operator()` or `scaled_laplacian()`."
        )
    if isinstance(x, Tensor) and x.ndim == 1:
        return polynomial(M, x.unsqueeze(1), coefficients, basis).squeeze(-1)
    checks.square("M", M.graph.edges.kind, "A polynomial")
    bound = M.bind_to(x)
    out = filters.polynomial(bound, x, _coefficients(coefficients, x, bound.mode), _basis(basis))
    out = out.expand(torch.broadcast_shapes(out.shape, (*M.shape[:-2], 1, 1)))
    return out.to(x.dtype).contiguous()


def _coefficients(given: Any, x: Tensor, mode: Mode) -> Coefficients:
    if isinstance(given, (list, tuple)) and given and all(type(c) in (int, float) for c in given):
        return [float(c) for c in given]  # copying them to a GPU would make the host wait
    dtype = sum_dtype(x.dtype)
    if not isinstance(given, Tensor):
        try:
            stack = any(isinstance(item, Tensor) for item in given)
            given = (
                torch.stack(list(given))
                if stack
                else torch.tensor(given, dtype=dtype, device=x.device)
            )
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"`coefficients` must be a tensor or a list of numbers, but got "
                f"{checks.describe(given)}."
            ) from None
    shape = tuple(given.shape)
    if (
        not shape
        or not shape[0]
        or shape[1:] not in ((), (1,), (x.size(-1),))
        or given.is_complex()
    ):
        raise ValueError(
            f"`coefficients` must be real, in shape [K] or [K, {x.size(-1)}] with K of 1 or more, "
            f"but got {checks.describe(given)}."
        )
    if given.device != x.device:
        mode.refuse_capture("Copying `coefficients` to the GPU", "Move them beforehand.")
    return given.to(dtype).to(x.device)


def _basis(basis: object) -> Basis:
    if isinstance(basis, str) and basis in BASES and basis != "jacobi":
        return BASES[basis]
    if isinstance(basis, (tuple, list)) and len(basis) == 3 and basis[0] == "jacobi":
        if all(isinstance(v, (float, int, Real)) and -1 < float(v) < math.inf for v in basis[1:]):
            return functools.partial(BASES["jacobi"], a=float(basis[1]), b=float(basis[2]))
    raise ValueError(
        "`basis` must be 'monomial', 'chebyshev' or ('jacobi', a, b) with a and b above -1, but "
        f"got {basis!r}."
    )


def chebyshev_coefficients(
    g: Callable[[Tensor], Tensor], K: int, lambda_max: float = 2.0
) -> Tensor:
    """The K coefficients with which `polynomial(L̃, x, ...)` approximates g(L) x.

    Args:
        g: Maps a float64 tensor of K eigenvalues of L to [K] gains, or to [K, F].
        K: The number of terms. The polynomial equals `g` at the K Chebyshev nodes.
        lambda_max: The λ that L̃ was scaled with.
    """
    if not callable(g):
        raise TypeError(f"`g` must be a function of eigenvalues, but got {checks.describe(g)}.")
    K, top = interpolation.read_count(K), lambda_max
    if isinstance(top, Tensor) and top.numel() == 1:
        top = top.item()
    if not isinstance(top, Real) or not 0 < float(top) < math.inf:
        raise ValueError(
            f"`lambda_max` must be a positive number, but got {checks.describe(top)}. For the "
            "exact one, pass `gcn_ext.lambda_max(...)`."
        )
    gains = g((interpolation.chebyshev_nodes(K) + 1) * float(top) / 2)
    gains = gains if isinstance(gains, Tensor) else torch.as_tensor(gains, device="cpu")
    if gains.ndim not in (1, 2) or len(gains) != K or gains.is_complex():
        raise ValueError(
            f"`g` must give a real gain for each of the {K} eigenvalues, but gave "
            f"{checks.describe(gains)}."
        )
    checks.finite("g", gains)
    return interpolation.interpolate(gains.double())


@entry
def lambda_max(
    edge_index: Tensor | Graph,
    edge_weight: Tensor | None = None,
    *,
    num_nodes: int | None = None,
    batch: Tensor | None = None,
    variant: str = "laplacian_sym",
) -> Tensor:
    """The spectral radius of a graph's Laplacian, to a relative 1e-4, or a `ValueError`.

    Args:
        edge_index: Sources and destinations, [2, E], or a `Graph` with its own weights and batch.
        edge_weight: [E], or [B, E] for each sample. The result has a first-order gradient in these.
        num_nodes: By default, the length of `batch`, or the largest id plus one.
        batch: The graph of each node.
        variant: One of the three Laplacians.

    Returns:
        A scalar, or with `batch` one value per graph, after [B] if there are weights per sample.
            It is 0 where the Laplacian is zero.
    """
    checks.choice("variant", variant, LAPLACIANS)
    return outside_compiler(_lambda_max)(_graph(edge_index, edge_weight, num_nodes, batch), variant)


def _lambda_max(held: Graph, variant: str) -> Tensor:
    graph, dtype, mode = _current(held)
    rule = variant_rule(variant, graph)
    laplacian = assemble(graph, Recipe(rule), dtype, mode)
    radius = _flat(spectral_radius(graph, rule, laplacian, graph.num_graphs(mode)))
    return radius[..., 0] if graph.batch is None else radius


@entry
def degree(
    edge_index: Tensor | Graph,
    edge_weight: Tensor | None = None,
    *,
    num_nodes: int | None = None,
    variant: str = "sym",
) -> Tensor:
    """Each node's degree, for the `degree=` of a layer that runs on samples of this graph.

    Args:
        edge_index: Sources and destinations, [2, E], or a `Graph` with its own weights and batch.
        edge_weight: One weight per edge.
        num_nodes: By default, the largest id plus one.
        variant: The layer's variant.

    Returns:
        The diagonal of D̂ for `"self_loop"`, `"rw"` and `"sym"`, and of D for the others.
    """
    checks.choice("variant", variant, VARIANTS)
    graph, dtype, mode = _current(_graph(edge_index, edge_weight, num_nodes, None))
    edges, rule = graph.edges_for(mode), VARIANTS[variant]
    if edges.kind == "bipartite":
        raise ValueError("`degree` is for subgraphs and blocks, but this graph is bipartite.")
    weight = None if graph.weight is None else graph.weight.to(dtype)
    values, loops = normalise.with_loops(edges, weight, rule, dtype)
    neighbours = normalise.degrees(edges, values, "in", rule, dtype)
    return _flat(neighbours + (0 if loops is None else loops))


def _graph(
    given: Tensor | Graph, weight: Tensor | None, num_nodes: int | None, batch: Tensor | None
) -> Graph:
    if not isinstance(given, Graph):
        return Graph(given, weight, num_nodes=num_nodes, batch=batch)
    if weight is not None or batch is not None or num_nodes not in (None, given.num_nodes):
        raise ValueError(
            "A `Graph` has its own `edge_weight`, `num_nodes` and `batch`. Give those to "
            "`gcn_ext.Graph`, and leave them out here."
        )
    return given


def _current(held: Graph) -> tuple[Graph, torch.dtype, Mode]:
    """The graph for this call, the dtype of its degrees, and the call's mode."""
    graph = held.current(mode := find_mode(held.edges.device))
    return graph, torch.float32 if graph.weight is None else sum_dtype(graph.weight.dtype), mode


def _flat(values: Tensor) -> Tensor:
    return values if values.ndim == 1 else values.squeeze(-1)
