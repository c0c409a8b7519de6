"""A sparse matrix on any backend: its product, its transpose and their gradients.

The sparse product and the sampled dense product are each other's gradients, so gradients of any
order need nothing else, and none builds an [edges, features] tensor.
"""

from typing import Any

import torch
from torch import Tensor

from gcn_ext.core import modes
from gcn_ext.core.graph import Edges, align, sum_by
from gcn_ext.kernels.backend import Kernel, Layout


class Pattern:
    """Where a matrix's entries are: at `edges`, then on the diagonal if it has one."""

    def __init__(self, edges: Edges, diagonal: bool, shape: tuple[int, int]) -> None:
        self.edges, self.diagonal, self.shape = edges, diagonal, shape
        self._layouts: dict[tuple[type[Layout], bool], Layout] = {}

    def indices(self, transposed: bool) -> tuple[Tensor, Tensor]:
        rows, columns = self.edges.indices(self.shape[0] if self.diagonal else None)
        return (columns, rows) if transposed else (rows, columns)

    def layout(self, kernel: Kernel, transposed: bool) -> Layout:
        """The backend's storage, built on first use. Inference never needs the transpose."""
        key = kernel.layout, transposed
        if key not in self._layouts:
            shape = (self.shape[1], self.shape[0]) if transposed else self.shape
            self._layouts[key] = kernel.layout(*self.indices(transposed), shape)
        return self._layouts[key]


class Operator:
    """A pattern with its values."""

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        self.pattern, self.values = pattern, values
        self._loaded: dict[tuple[type[Layout], bool], Any] = {}

    def __call__(self, kernel: Kernel, x: Tensor, transposed: bool = False) -> Tensor:
        """The product with nodes-first `x`, in the dtype of the values."""
        if x.dtype != self.values.dtype:
            x = x.to(self.values.dtype)
        if torch.is_grad_enabled() and (x.requires_grad or self.values.requires_grad):
            return _Product.apply(x, self.values, self, kernel, transposed)
        return self.multiply(kernel, x, transposed)

    def multiply(self, kernel: Kernel, x: Tensor, transposed: bool) -> Tensor:
        shape = (self.pattern.shape[transposed], *x.shape[1:])
        if not x.numel() or not self.values.numel():
            return x.new_zeros(shape)
        if modes.autocasting():  # it would lower the backend's sums to half precision
            with torch.autocast(x.device.type, enabled=False):
                return self._multiply(kernel, x, transposed, shape)
        return self._multiply(kernel, x, transposed, shape)

    def _multiply(
        self, kernel: Kernel, x: Tensor, transposed: bool, shape: tuple[int, ...]
    ) -> Tensor:
        key = kernel.layout, transposed
        if key not in self._loaded:
            self._loaded[key] = self.pattern.layout(kernel, transposed).load(self.values.detach())
        out = kernel.multiply(self._loaded[key], _flat(x))
        # Detached, the result is not a view, so the caller may change it in place.
        return out if x.dim() == 2 else out.view(shape).detach()


def _flat(x: Tensor) -> Tensor:
    x = x.detach() if x.requires_grad else x
    return x.contiguous() if x.dim() == 2 else x.reshape(len(x), -1).contiguous()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Tensor, operator: Operator, kernel: Kernel, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, values)
        ctx.call = operator, kernel, transposed
        return operator.multiply(kernel, x, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, values), (operator, kernel, transposed) = ctx.saved_tensors, ctx.call
        grad_x = grad_values = None
        if modes.batched(grad):  # vmap over this backward pass, which no backend can serve
            rows, columns = operator.pattern.indices(transposed)
            arriving = grad.index_select(0, rows)
            grad_x = sum_by(
                columns,
                align(values, grad.dim()) * arriving,
                operator.pattern.shape[not transposed],
            )
            if x is not None:
                grad_values = (arriving * x.index_select(0, columns)).sum(list(range(1, x.dim())))
            return grad_x, grad_values, None, None, None
        if ctx.needs_input_grad[0]:
            grad_x = operator(kernel, grad, not transposed)
        if ctx.needs_input_grad[1]:
            left, right = (x, grad) if transposed else (grad, x)
            grad_values = _Sample.apply(left, right, operator.pattern, kernel)
        return grad_x, grad_values, None, None, None


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, pattern: Pattern, kernel: Kernel) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.call = pattern, kernel
        count = len(pattern.edges.src) + pattern.diagonal * pattern.shape[0]
        if not count or not left.numel():
            return left.new_zeros(count)
        return pattern.layout(kernel, False).sample(_flat(left), _flat(right))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), (pattern, kernel) = ctx.saved_tensors, ctx.call
        operator = Operator(pattern, grad)
        return operator(kernel, right), operator(kernel, left, True), None, None
