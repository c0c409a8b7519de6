"""The fused CPU product as one opaque operator, so that `torch.compile` keeps its speed."""

from typing import Any

import torch
from torch import Tensor

from gcn_ext.core import modes
from gcn_ext.core.filters import Propagate
from gcn_ext.core.graph import GraphInput
from gcn_ext.core.recipe import Recipe
from gcn_ext.kernels import cpu
from gcn_ext.kernels.prepare import prepare
from gcn_ext.kernels.product import Product

_AVAILABLE = hasattr(torch.library, "custom_op")


def applies(given: GraphInput, recipe: Recipe, x: Tensor) -> bool:
    """An export must hold standard operators, and only `x` gets a gradient from this one."""
    if not (_AVAILABLE and modes.compiling()) or modes.exporting() or modes.transformed():
        return False
    if isinstance(recipe.lambda_max, str):
        return False
    numbers = given.weight, recipe.degree, recipe.lambda_max
    learnable = any(isinstance(t, Tensor) and t.requires_grad for t in numbers)
    return x.is_cpu and len(given.ids) == 1 and not (learnable and torch.is_grad_enabled())


def propagator(given: GraphInput, recipe: Recipe) -> Propagate:
    lambda_max = recipe.lambda_max
    number = lambda_max if isinstance(lambda_max, float) else None
    per_graph = None
    if isinstance(lambda_max, (Tensor, tuple)):
        per_graph = torch.as_tensor(lambda_max, dtype=recipe.dtype)
    tensors = given.ids[0], given.weight, given.batch, recipe.degree, per_graph
    options = given.form, recipe.convention, recipe.chebyshev, number, given.num_src, given.num_dst
    return lambda x: torch.ops.gcn_ext.propagate(x.to(recipe.dtype), *tensors, *options, False)


def _propagate(x: Tensor, *args: Any) -> Tensor:
    index, weight, batch, degree, per_graph, form, convention, chebyshev, number, *rest = args
    num_src, num_dst, transposed = rest
    given = GraphInput(form, (index,), num_src, num_dst, weight=weight, batch=batch)
    recipe = Recipe(
        convention, x.dtype, degree, chebyshev, number if per_graph is None else per_graph
    )
    with torch.no_grad():
        return Product(prepare(given, recipe, on_device=False)[1], cpu.KERNEL, transposed).multiply(
            x
        )


def _shape(x: Tensor, *args: Any) -> Tensor:
    *_, num_src, num_dst, transposed = args
    return x.new_empty(num_src if transposed else num_dst, *x.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:6])
    *ctx.options, ctx.transposed = inputs[6:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = torch.ops.gcn_ext.propagate(grad, *ctx.saved_tensors, *ctx.options, not ctx.transposed)
    return grad_x, *[None] * 12


if _AVAILABLE:
    torch.library.define(
        "gcn_ext::propagate",
        "(Tensor x, Tensor index, Tensor? weight, Tensor? batch, Tensor? degree, Tensor? per_graph,"
        " str form, str convention, bool chebyshev, float? number, SymInt num_src, SymInt num_dst,"
        " bool transposed) -> Tensor",
    )
    torch.library.impl("gcn_ext::propagate", "cpu", _propagate)
    torch.library.register_fake("gcn_ext::propagate", _shape)
    torch.library.register_autograd("gcn_ext::propagate", _backward, setup_context=_save)
