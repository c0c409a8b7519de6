"""X Wᵀ + b, by the fastest means for dense or sparse features, and sums of scaled tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import features, large, routes, samples
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.snapshot import PLAIN

# [out, in], or a module to call because it is more than its weight.
Weight = Tensor | Callable[[Tensor], Tensor]

_LARGE_FROM = 2**25  # multiplications
_COPY_FROM = 1024  # rows; fewer do not repay a copy of the weight
_JOIN_BELOW = 2**16  # numbers in a term; so few cost less to copy than to multiply apart


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, as a new tensor, for a bias of any dtype."""
    if not isinstance(weight, Tensor):
        return combine(weight(x).clone(), 1.0, ((1.0, bias),))  # a hook may have kept the result
    if bias is not None and bias.dtype != weight.dtype:
        bias = bias.to(weight.dtype)
    if x.layout != torch.strided:
        if modes.eager() and not x.is_meta:
            return _by_entries(*features.of_sparse(x), weight, bias)
        x = x.to_dense()
    if x.ndim > 2 and not x.is_contiguous() and modes.eager():
        return samples.in_order(x, [], lambda h: linear(h.contiguous(), weight, bias))
    if not modes.eager() or (size := x.numel()) * weight.shape[0] < 2**17:
        return F.linear(x, weight, bias)
    if x.is_cpu and x.itemsize > 2 and type(x) in PLAIN and type(weight) in PLAIN:
        wide_and_constant = x.size(-1) >= 64 and not x.requires_grad
        if wide_and_constant and (matrix := features.of_dense(x, _worth_listing(len(weight)))):
            if math.isfinite(weight.detach().sum()):  # 0 × NaN is NaN, so the zeros would count
                return _by_entries(matrix, True, weight, bias)
        is_large = size * weight.size(0) >= _LARGE_FROM and modes.autocast_dtype(x) is None
        if size >= _COPY_FROM * x.size(-1) and not (is_large and large.convolves(x, weight)):
            weight = _long_rows(weight)
        if is_large and (bias is None or bias.shape == weight.shape[:1]):
            return large.linear(x, weight, bias)
    return F.linear(x, weight, bias)


def mix(sums: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """`linear` of propagated features. They may lie outside float16's range, so it is not used."""
    if not isinstance(weight, Tensor):
        return linear(sums, weight, bias)
    if weight.dtype != torch.float16 and modes.autocast_dtype(sums) != torch.float16:
        return linear(sums if sums.dtype == weight.dtype else sums.to(weight.dtype), weight, bias)
    with torch.autocast(sums.device.type, enabled=False):
        return linear(sums, weight.to(sums.dtype), bias)


def blend(sums: Tensor, weight: Tensor, beta: Any, bias: Tensor | None = None) -> Tensor:
    """`sums @ ((1 - beta) I + beta weight) + bias`. Many rows repay making that matrix."""
    few = not modes.traced() and sums.size(-2) < 2 * len(weight)
    if few or not isinstance(beta, float) or weight.itemsize < 4:
        return combine(mix(sums, weight.T), beta, [(1 - beta, sums), (1.0, bias)])
    identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    return mix(sums, identity.lerp(weight, beta).T, bias)


def transform_each(x: Tensor, weights: Sequence[Any]) -> Sequence[Tensor]:
    """`linear(x, weight)` for each of `weights`, which reads `x` once."""
    return linear(x, torch.cat(list(weights))).chunk(len(weights), -1)


def mix_each(terms: Sequence[Tensor], weights: Any, bias: Tensor | None) -> Tensor:
    """Σ_k terms[k] W_kᵀ + b, where terms[0] is no sum. `weights` is a list, or joined already."""
    if isinstance(weights, (list, tuple)):
        first, plain = terms[0], all(isinstance(weight, Tensor) for weight in weights)
        # One copy of narrow terms beats sums of wide products.
        if not plain or not (first.size(-1) < weights[0].size(0) or _is_small(first)):
            out = linear(first, weights[0], bias)
            parts = ((1.0, mix(term, weight)) for term, weight in zip(terms[1:], weights[1:]))
            return combine(out, 1.0, parts)
        weights = torch.cat([contiguous_grad(weight) for weight in weights], 1)
    elif isinstance(weights, Tensor) and terms[0].size(-1) >= weights.size(0):
        if not _is_small(terms[0]):
            return mix_each(terms, weights.chunk(len(terms), 1), bias)
    return mix(torch.cat(list(terms), -1), weights, bias)


def _is_small(term: Tensor) -> bool:
    return not modes.traced() and term.numel() < _JOIN_BELOW


def combine(out: Tensor, a: Any, terms: Any) -> Tensor:
    """a·out + Σ b·y over the pairs (b, y), in at least float32. A y that is None is left out.

    It writes over `out`, as large new buffers are slow.
    """
    if isinstance(a, Tensor):
        out, a = out * a, 1.0
    for b, y in terms:
        if y is None or (isinstance(b, float) and not b):
            continue
        if out.itemsize < 4:
            out = out.float()
        # Under vmap, `y` may have a dimension that `out` lacks. Writing to an empty view would cut
        # it from the second backward pass, in which a process must keep up with the others.
        if not modes.eager() or not out.numel():
            out = (out if a == 1 else a * out) + (y if isinstance(b, float) and b == 1 else b * y)
        elif not isinstance(b, float):
            out = (out if a == 1 else out.mul_(a)).addcmul_(b, y)
        elif a == 1:
            out = out.add_(y, alpha=b)
        elif abs(a + b - 1) < 1e-15 and y.dtype == out.dtype:
            out = out.lerp_(y, b)
        else:
            out = out.mul_(a).add_(y, alpha=b)
        a, y = 1.0, None  # freed before the next is made
    return out if a == 1 else out.mul_(a) if out.numel() else out * a


def contiguous_grad(tensor: Tensor) -> Tensor:
    """`tensor`, through a flat view that makes its gradient contiguous.

    Callers of `torch.autograd.grad` expect to `view` a weight's gradient, as with the built-ins.
    """
    return tensor.flatten().view_as(tensor) if tensor.requires_grad else tensor


def _long_rows(weight: Tensor) -> Tensor:
    """MKL takes twice as long when the rows of the weight, as stored, are very short."""
    outputs, inputs = weight.shape
    if weight.stride(1) == 1:
        return _transposed(weight).T if inputs < min(outputs, 16) else weight
    return _transposed(weight.T) if outputs < min(inputs, 16) else weight


def _transposed(weight: Tensor) -> Tensor:
    return contiguous_grad(weight).T.contiguous()


def _by_entries(x: Matrix, checked: bool, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sparse features are a graph from features to nodes, so they use a graph's kernel."""
    columns = _transposed(weight) if weight.stride() == (weight.size(1), 1) else weight.T
    out = routes.multiply(columns.to(x.dtype), x, False, None, checked)
    return combine(out, 1.0, [(1.0, bias)])


def _worth_listing(outputs: int) -> float:
    """The share of non-zero features below which finding them beats a dense product.

    In nanoseconds, a multiplication costs 0.026 in training, looking at a feature 0.1, and one that
    is not zero 15, plus 0.1 for each output.
    """
    return min((0.026 * outputs - 0.1) / (15 + 0.1 * outputs), 0.1)
