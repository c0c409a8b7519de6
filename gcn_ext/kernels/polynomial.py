"""A polynomial of a constant operator as one autograd node, which keeps no term."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels.snapshot import PLAIN

Coefficients = Tensor | Sequence[float]
Sum = Callable[[Any, Tensor, Any], Tensor]  # (M, x, c) -> Σ_k c_k P_k(M) x
Terms = Callable[[Any, Tensor, int], Iterator[Tensor]]  # (M, x, K) -> each P_k(M) x


def apply(operator: Any, x: Tensor, coefficients: Coefficients, total: Sum, terms: Terms) -> Tensor:
    learnable = isinstance(coefficients, Tensor) and coefficients.requires_grad
    if (learnable or x.requires_grad) and modes.eager() and modes.recording():
        weight = operator.graph.weight
        if (
            operator.is_constant()
            and type(x) in PLAIN
            and (weight is None or type(weight) in PLAIN)
        ):
            return _Polynomial.apply(x, coefficients, operator, total, terms)
    return total(operator, x, coefficients)


class _Polynomial(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, coefficients: Any, *call: Any) -> Tensor:
        if isinstance(coefficients, Tensor):
            ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, coefficients)
        ctx.numbers, ctx.call = None if isinstance(coefficients, Tensor) else coefficients, call
        return call[1](call[0], x, coefficients).detach()  # no view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, coefficients = ctx.saved_tensors or (None, ctx.numbers)
        operator, total, terms = modes.last_use(ctx, "call")
        transposed = operator.T
        if x is None:
            return apply(transposed, grad, coefficients, total, terms), None, None, None, None
        # The gradient in c_k is ⟨P_k(Mᵀ) g, x⟩, and those terms also add up to the gradient in x.
        grad_x, slopes = None, []
        for c, term in zip(coefficients, terms(transposed, grad, len(coefficients))):
            slopes.append((term * x).sum_to_size(c.shape))
            if ctx.needs_input_grad[0]:
                grad_x = c * term if grad_x is None else grad_x.addcmul(c, term)
        return grad_x, torch.stack(slopes), None, None, None
