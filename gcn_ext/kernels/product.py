"""A sparse matrix on any backend: its product, its transpose and their gradients.

The sparse product and the sampled dense product are each other's gradients, so gradients of any
order need nothing else, and none builds an [edges, features] tensor.
"""

from typing import Any, NamedTuple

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

    def loaded(self, kernel: Kernel, transposed: bool) -> Any:
        key = kernel.layout, transposed
        if key not in self._loaded:
            self._loaded[key] = self.pattern.layout(kernel, transposed).load(self.values.detach())
        return self._loaded[key]


class Product(NamedTuple):
    """An operator or its transpose on one backend, as a function of nodes-first features."""

    operator: Operator
    kernel: Kernel
    flipped: bool = False

    def apply(self, x: Tensor) -> Tensor:
        values = self.operator.values
        if x.dtype != values.dtype:
            x = x.to(values.dtype)
        if modes.batched(x):  # vmap over a backward pass, which no backend can serve
            rows, columns = self.operator.pattern.indices(self.flipped)
            messages = align(values, x.dim()) * x.index_select(0, columns)
            return sum_by(rows.long(), messages, self.operator.pattern.shape[self.flipped])
        if torch.is_grad_enabled() and (x.requires_grad or values.requires_grad):
            return _Product.apply(x, values, self)
        return self.multiply(x)

    def flip(self) -> "Product":
        return Product(self.operator, self.kernel, not self.flipped)

    def multiply(self, x: Tensor) -> Tensor:
        operator, kernel, flipped = self
        if not x.numel() or not operator.values.numel():
            return x.new_zeros(operator.pattern.shape[flipped], *x.shape[1:])
        if modes.autocasting():  # it would lower the backend's sums to half precision
            with torch.autocast(x.device.type, enabled=False):
                out = kernel.multiply(operator.loaded(kernel, flipped), _flat(x))
        else:
            out = kernel.multiply(operator.loaded(kernel, flipped), _flat(x))
        # Detached, the result is not a view, so the caller may change it in place.
        return out if x.dim() == 2 else out.view(-1, *x.shape[1:]).detach()


def _flat(x: Tensor) -> Tensor:
    x = x.detach() if x.requires_grad else x
    return x.contiguous() if x.dim() == 2 else x.reshape(len(x), -1).contiguous()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, product: Product) -> Tensor:
        ctx.save_for_backward(x if values.requires_grad else None, values)
        ctx.product = product
        return product.multiply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, _), product = ctx.saved_tensors, ctx.product
        grad_x = product.flip().apply(grad) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None
        left, right = (x, grad) if product.flipped else (grad, x)
        if modes.batched(grad):
            rows, columns = product.operator.pattern.indices(False)
            products = left.index_select(0, rows) * right.index_select(0, columns)
            return grad_x, products.sum(list(range(1, x.dim()))), None
        return grad_x, _Sample.apply(left, right, product.operator.pattern, product.kernel), None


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
        product = Product(Operator(pattern, grad), kernel)
        return product.apply(right), product.flip().apply(left), None, None
