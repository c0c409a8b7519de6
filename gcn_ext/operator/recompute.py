"""M X W + b on large constant features, with M X worked out again for the weight's gradient.

The caller holds X anyway. Keeping M X as well would raise a step's peak memory above PyG's.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gcn_ext.core.protocols import Bias, Weight
from gcn_ext.kernels.dense import large
from gcn_ext.runtime.autocast import autocast_dtype
from gcn_ext.runtime.autograd import Context, Gradients, is_recording, release
from gcn_ext.runtime.mode import PLAIN_TENSORS

if TYPE_CHECKING:
    from gcn_ext.operator.bound import BoundOperator


def applies(M: "BoundOperator", x: Tensor, weight: Weight) -> bool:
    """Whether a later product gives the same result, and only the layer needs a gradient."""
    if not (M.mode.kernel == "cpu" and M.commutes and M.prepared().reused and is_recording()):
        return False
    if type(x) not in PLAIN_TENSORS or type(weight) not in PLAIN_TENSORS:
        return False
    is_constant = not (x.requires_grad or x.is_inference()) and x.layout == torch.strided
    is_square = M.graph.edges.kind == "square" and not M.per_sample
    is_exact = x.dtype == M.dtype and autocast_dtype(x) is None
    return is_constant and is_square and is_exact and x.ndim == 2 and M.graph.edges.decides_alone


class LinearOfStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Bias, M: "BoundOperator") -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.M = M
        return M.linear(M.step(x), weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        (x, weight), M, grad_weight = ctx.saved_tensors, release(ctx, "M"), None
        if ctx.needs_input_grad[1]:
            grad_weight = large.weight_gradient(M.step(x), grad.contiguous(), weight)
        return None, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None
