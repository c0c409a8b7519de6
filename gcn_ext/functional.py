"""Polynomial filters, and the quantities of a graph that the layers take as arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.core import filters, interpolation, normalise
from gcn_ext.core.assemble import assemble
from gcn_ext.core.conventions import BASES, LAPLACIANS, VARIANTS, Basis
from gcn_ext.core.graph import Graph
from gcn_ext.core.operator import Operator
from gcn_ext.core.radius import spectral_radius
from gcn_ext.kernels import arrays
from gcn_ext.kernels.call import entry
from gcn_ext.kernels.snapshot import Snapshot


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
    M.check(x)
    out = filters.polynomial(M, x, _coefficients(coefficients, x), _basis(basis))
    out = out.expand(torch.broadcast_shapes(out.shape, (*M.shape[:-2], 1, 1)))
    return out.to(x.dtype).contiguous()


def _coefficients(given: Any, x: Tensor) -> Any:
    if isinstance(given, (list, tuple)) and given and all(type(c) in (int, float) for c in given):
        return [float(c) for c in given]  # copying them to a GPU would make the host wait
    dtype = arrays.wide(x.dtype)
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
        modes.refuse_capture(x, "Copying `coefficients` to the GPU", "Move them beforehand.")
    return given.to(dtype).to(x.device)


def _basis(basis: Any) -> Basis:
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
    graph, dtype = _read(edge_index, edge_weight, num_nodes, batch)
    laplacian = assemble(graph, variant, dtype, None, None)
    solve = modes.outside_compiler(spectral_radius)
    radius = _flat(
        solve(graph, VARIANTS[variant], laplacian, modes.outside_compiler(graph.num_graphs)())
    )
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
    (graph, dtype), rule = _read(edge_index, edge_weight, num_nodes, None), VARIANTS[variant]
    edges, weight = graph.edges.tensors(), None if graph.weight is None else graph.weight.to(dtype)
    links, own = normalise.with_loops(edges, weight, rule, dtype)
    return _flat(normalise.degrees(edges, links, "in", rule, dtype) + (0 if own is None else own))


def _read(edge_index: Any, weight: Any, num_nodes: Any, batch: Any) -> tuple[Snapshot, torch.dtype]:
    if isinstance(edge_index, Graph) and weight is None and batch is None:
        weight = (graph := edge_index._now()).weight
    else:
        graph = Graph(edge_index, weight, num_nodes=num_nodes, batch=batch)._now()
    return graph, torch.float32 if weight is None else arrays.wide(weight.dtype)


def _flat(values: Tensor) -> Tensor:
    return values if values.ndim == 1 else values.squeeze(-1)
