"""Between a filter's gains and its Chebyshev coefficients."""

import torch
from torch import Tensor

from gcn_ext import checks

MAX_TERMS = 4096  # interpolation multiplies by a matrix of [K, K]


def read_count(K: int) -> int:
    """Check a caller's number of Chebyshev nodes."""
    if (K := checks.count("K", K)) > MAX_TERMS:
        raise ValueError(f"`K` must be at most {MAX_TERMS:,}, but got {K:,}. Use fewer terms.")
    return K


def chebyshev_nodes(count: int) -> Tensor:
    """The zeros of T_count, in rising order."""
    places = torch.arange(count, dtype=torch.float64, device="cpu") + 0.5
    return -(places * torch.pi / count).cos()


def chebyshev_values(points: Tensor, count: int) -> Tensor:
    """T_k at each point for k < count, along a new last dimension."""
    orders = torch.arange(count, dtype=points.dtype, device=points.device)
    return torch.special.chebyshev_polynomial_t(points.unsqueeze(-1), orders)


def interpolate(values: Tensor) -> Tensor:
    """The Chebyshev coefficients of the polynomial that has `values` at `chebyshev_nodes`."""
    count = len(values)
    orders = torch.arange(count, dtype=values.dtype, device=values.device).unsqueeze(1)
    # T_k(cos θ) = cos kθ, and the nodes' angles fall from π to 0.
    basis = (orders * (count - 0.5 - orders.T) * (torch.pi / count)).cos()
    weights = basis * (1 + orders.clamp(max=1)) / count
    return (weights * values).sum(1) if values.ndim == 1 else weights @ values
