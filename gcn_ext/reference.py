"""The formulas as dense float64 matrices: slow, differentiable, and plain enough to trust.

This file shares no code with the rest of the package, so that either can test the other.
Weights are [in, out], and activations are left to the caller.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

Size = int | tuple[int, int]

MAX_NODES = 10_000
_LAPLACIANS = ("laplacian", "laplacian_rw", "laplacian_sym")
_VARIANTS = ("sum", "self_loop", "mean", "rw", "sym_no_loops", "sym", *_LAPLACIANS)


def _double(values: Tensor) -> Tensor:
    """In float64, which on Apple's MPS means on the CPU."""
    return (values.cpu() if values.device.type == "mps" else values).double()


def adjacency(edge_index: Tensor, edge_weight: Tensor | None = None, *, num_nodes: Size) -> Tensor:
    """A, where an edge src -> dst adds its weight to A[dst, src].

    `num_nodes` may be a pair, (sources, destinations), for two sets of nodes.
    """
    sizes = num_nodes if isinstance(num_nodes, tuple) else (num_nodes, num_nodes)
    if not all(0 <= size <= MAX_NODES for size in sizes):
        raise ValueError(
            f"`num_nodes` is {num_nodes}, but the dense reference takes 0 to {MAX_NODES}. "
            "Test on a smaller graph."
        )
    if edge_index.dim() != 2 or len(edge_index) != 2 or edge_index.is_floating_point():
        raise ValueError(
            f"`edge_index` must hold integers in shape [2, E], but has {edge_index.dtype} in "
            f"{list(edge_index.shape)}."
        )
    for ids, size in zip(edge_index, sizes):
        if ((ids < 0) | (ids >= size)).any():
            raise IndexError(f"`edge_index` must hold node ids from 0 to {size - 1}.")
    weight = _double(
        torch.ones_like(edge_index[0]) if edge_weight is None else edge_weight
    ).flatten()
    src, dst = edge_index.long().to(weight.device)
    if len(weight) != len(src) or not weight.isfinite().all():
        raise ValueError(f"`edge_weight` must hold {len(src)} finite numbers, one per edge.")
    return weight.new_zeros(sizes[1], sizes[0]).index_put((dst, src), weight, accumulate=True)


def matrix(
    edge_index: Tensor, edge_weight: Tensor | None = None, *, num_nodes: Size, variant: str = "sym"
) -> Tensor:
    """The matrix M of a variant. Two sets of nodes have those without a term for a node itself."""
    variants = ("sum", "mean", "sym_no_loops") if isinstance(num_nodes, tuple) else _VARIANTS
    if variant not in variants:
        raise ValueError(f"`variant` must be one of {variants}, but got {variant!r}.")
    a = adjacency(edge_index, edge_weight, num_nodes=num_nodes)
    if isinstance(num_nodes, tuple):
        if variant == "sym_no_loops":
            return _power(a.sum(1), -0.5) @ a @ _power(a.sum(0), -0.5)
        return _power(a.sum(1), -1) @ a if variant == "mean" else a
    identity = torch.eye(num_nodes, dtype=a.dtype, device=a.device)
    if variant in ("self_loop", "rw", "sym"):
        has_loop = adjacency(edge_index, num_nodes=num_nodes).diagonal() > 0
        a = a + identity * ~has_loop
    degree, isolated = a.sum(1), 0 * identity
    if variant.startswith("laplacian"):
        # I - D⁻¹A is D⁻¹(D - A), in which a loop cancels exactly, plus 1 where the degree is zero.
        a = torch.diag((a * (1 - identity)).sum(1)) - a * (1 - identity)
        isolated = identity * (degree == 0)
    if variant in ("mean", "rw", "laplacian_rw"):
        return _power(degree, -1) @ a + isolated
    if "sym" in variant:
        return _power(degree, -0.5) @ a @ _power(degree, -0.5) + isolated
    return a


def _power(degree: Tensor, exponent: float) -> Tensor:
    if exponent == -0.5 and (degree < 0).any():
        node = int(degree.argmin())
        raise ValueError(f"`edge_weight` gives node {node} a negative degree, which has no root.")
    zero = degree == 0
    return torch.diag(torch.where(zero, 0, torch.where(zero, 1, degree) ** exponent))


def spectral_radius(m: Tensor) -> Tensor:
    """The largest modulus among the eigenvalues of `m`."""
    # Entries on no cycle leave the eigenvalues alone, but would make them ill-conditioned.
    reach = (m != 0) | torch.eye(len(m), dtype=torch.bool, device=m.device)
    for _ in range(len(m).bit_length()):
        reach = reach.double() @ reach.double() > 0
    return torch.linalg.eigvals(m * (reach & reach.T)).abs().max() if len(m) else m.sum()


def gcn(
    x: Tensor,
    edge_index: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    edge_weight: Tensor | None = None,
    variant: str = "sym",
) -> Tensor:
    """M X W + b, for `x` of shape [..., N, in] and `weight` of shape [in, out]."""
    m = matrix(edge_index, edge_weight, num_nodes=x.size(-2), variant=variant)
    out = m @ _double(x) @ _double(weight)
    return out if bias is None else out + _double(bias)


def chebyshev(
    x: Tensor,
    edge_index: Tensor,
    weights: Tensor | Sequence[Tensor],
    bias: Tensor | None = None,
    *,
    edge_weight: Tensor | None = None,
    variant: str = "laplacian_sym",
    lambda_max: float | Tensor | str | None = None,
) -> Tensor:
    """Σ_k T_k(L̃) X W_k + b on one graph, for `weights` of shape [K, in, out]."""
    if variant not in _LAPLACIANS:
        raise ValueError(f"`variant` must be one of {_LAPLACIANS}, but got {variant!r}.")
    laplacian = matrix(edge_index, edge_weight, num_nodes=x.size(-2), variant=variant)
    identity = torch.eye(len(laplacian), dtype=laplacian.dtype, device=laplacian.device)
    if lambda_max is None:
        by_degree = variant == "laplacian" and len(laplacian)
        lambda_max = 2 * laplacian.diagonal().max() if by_degree else 2.0
    elif isinstance(lambda_max, Tensor):
        lambda_max = _double(lambda_max)
    elif lambda_max == "exact":
        lambda_max = spectral_radius(laplacian)
    if not laplacian.any() and lambda_max == 0:
        lambda_max = 1.0
    if isinstance(lambda_max, str) or not 0 < lambda_max < torch.inf:
        raise ValueError(f"`lambda_max` must be positive, 'exact' or None, but got {lambda_max!r}.")
    scaled = 2 * laplacian / lambda_max - identity
    polynomials = [identity, scaled]
    while len(polynomials) < len(weights):
        polynomials.append(2 * scaled @ polynomials[-1] - polynomials[-2])
    terms = [t @ _double(x) @ _double(w) for t, w in zip(polynomials, weights)]
    out = torch.stack(terms).sum(0)
    return out if bias is None else out + _double(bias)
