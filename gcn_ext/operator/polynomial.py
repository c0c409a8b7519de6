"""A polynomial of a constant operator as one autograd node, which keeps none of its terms."""

from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from gcn_ext.core.filters import clenshaw, terms
from gcn_ext.core.protocols import Basis, Coefficients
from gcn_ext.runtime.autograd import Context, Gradients, is_batched, is_recording, release
from gcn_ext.runtime.mode import PLAIN_TENSORS, Mode

if TYPE_CHECKING:
    from gcn_ext.operator.bound import BoundOperator
    from gcn_ext.operator.small_operator import NumpyOperator

AnyOperator: TypeAlias = "BoundOperator | NumpyOperator"


def apply(M: AnyOperator, x: Tensor, coefficients: Coefficients, basis: Basis) -> Tensor:
    """Σ_k c_k P_k(M) x."""
    learnable = isinstance(coefficients, Tensor) and coefficients.requires_grad
    if (learnable or x.requires_grad) and M.mode.eager and is_recording() and M.is_constant():
        if type(x) in PLAIN_TENSORS:
            return _Polynomial.apply(x, coefficients, M, basis)
    x = x.to(M.dtype)
    return clenshaw(M, [(c, x) for c in coefficients], basis)  # type: ignore[arg-type]


class _Polynomial(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, coefficients: Coefficients, M: AnyOperator, basis: Basis
    ) -> Tensor:
        if isinstance(coefficients, Tensor):
            ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, coefficients)
        ctx.call = M, basis, None if isinstance(coefficients, Tensor) else coefficients
        # Detached, the result is not a view, so the caller may change it in place.
        return apply(M, x, coefficients, basis).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        saved, (M, basis, numbers) = ctx.saved_tensors, release(ctx, "call")
        x, coefficients = saved or (None, numbers)
        transpose = M.transpose(Mode() if is_batched(grad) else M.mode)
        if x is None:
            return apply(transpose, grad, coefficients, basis), None, None, None
        # The gradient in c_k is ⟨P_k(Mᵀ) g, x⟩, and those terms also add up to the gradient in x.
        grad_x, grad_coefficients = None, []
        for c, term in zip(coefficients, terms(transpose, grad, len(coefficients), basis)):
            grad_coefficients.append((term * x).sum_to_size(c.shape))
            if ctx.needs_input_grad[0]:
                grad_x = c * term if grad_x is None else grad_x.addcmul(c, term)
        return grad_x, torch.stack(grad_coefficients), None, None
