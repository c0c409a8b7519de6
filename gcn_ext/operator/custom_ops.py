"""Our products as operators that `torch.compile` does not look into, and so keeps fast.

An operator takes only tensors and plain values. So the traced side takes a graph apart into those,
and the side that runs finds the graph again, as an eager call would.
"""

import ast
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gcn_ext.core.conventions import UNNORMALISED, Convention
from gcn_ext.core.normalise import Factors
from gcn_ext.core.protocols import Kind
from gcn_ext.graph.graph import Graph, find_held
from gcn_ext.graph.ids import Ids
from gcn_ext.kernels.dense import large, linear
from gcn_ext.kernels.sparse import cpu
from gcn_ext.operator import product
from gcn_ext.operator.assemble import Recipe
from gcn_ext.operator.matrix import Matrix
from gcn_ext.runtime.autocast import autocast_dtype
from gcn_ext.runtime.autograd import Context, Gradients, is_recording
from gcn_ext.runtime.mode import HAS_CUSTOM_OPS, Mode, find_mode, sizes_satisfy

if TYPE_CHECKING:
    from gcn_ext.operator.bound import BoundOperator

_PROPAGATE = (
    "(Tensor x, Tensor src, Tensor dst, Tensor? weight, Tensor? batch, Tensor? degree,"
    " Tensor? lambda_tensor, float[]? rule_numbers, str? rule_options, str? lambda_name,"
    " float[]? lambda_numbers, str kind, SymInt num_src, SymInt num_dst, bool transposed) -> Tensor"
)
_SDDMM = "(Tensor left, Tensor right, Tensor src, Tensor dst, str kind) -> Tensor"


def takes_recipe(M: "BoundOperator") -> bool:
    """Whether the matrix can be prepared outside the trace, and so be kept between calls."""
    if M.matrix is not None or (is_recording() and not M.is_constant()):
        return False
    # On a GPU, checking the contents of a graph that is not held would make the host wait.
    never_waits = not M.mode.gpu or (M.graph.held and M.graph.edges.device.type == "cuda")
    return never_waits and _is_flat(M.graph.weight)


def takes_values(matrix: Matrix, mode: Mode) -> bool:
    return not mode.gpu and _is_flat(matrix.factors.values)


def takes_linear(x: Tensor, weight: Tensor, bias: Tensor | None, mode: Mode) -> bool:
    """Whether X Wᵀ + b would go through oneDNN in eager mode, which the compiler does not call."""
    if not large.HAS_FAST_ONEDNN or mode.gpu or x.ndim != 2 or autocast_dtype(x) is not None:
        return False
    is_usual = x.dtype == weight.dtype == torch.float32 and (
        bias is None or bias.shape == weight.shape[:1]
    )
    return is_usual and sizes_satisfy(x.numel() * weight.shape[0] >= linear.LARGE_FROM)


def _is_flat(values: Tensor | None) -> bool:
    return values is None or values.ndim == 1


def multiply_by_recipe(M: "BoundOperator", x: Tensor) -> Tensor:
    graph, edges, (rule, degree, given) = M.graph, M.graph.edges, M.recipe
    tensor = given if isinstance(given, Tensor) else None
    name = given if isinstance(given, str) else "scalar" if isinstance(given, float) else None
    numbers = list(given) if isinstance(given, tuple) else [given] if name == "scalar" else None
    tensors = *edges.tensors, graph.weight, graph.batch, degree, tensor
    options = *_write_rule(rule), name, numbers, edges.kind, edges.num_src, edges.num_dst
    return torch.ops.gcn_ext.propagate(x, *tensors, *options, M.transposed)


def multiply_by_values(matrix: Matrix, transposed: bool, x: Tensor) -> Tensor:
    """The product with the values on the edges alone, which get a gradient."""
    edges = matrix.edges
    tensors = *edges.tensors, matrix.factors.values, None, None, None
    options = None, None, None, None, edges.kind, edges.num_src, edges.num_dst
    return torch.ops.gcn_ext.propagate(x, *tensors, *options, transposed)


def _propagate(x: Tensor, src: Tensor, dst: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
    from gcn_ext.operator.bound import BoundOperator  # it imports this module, for its routes

    batch, degree, tensor, floats, rule, name, numbers, kind, num_src, num_dst, transposed = rest
    ids, mode = Ids((src, dst), "src_dst", (num_src, num_dst), kind), find_mode(x.device)
    if rule is None:
        graph, recipe = Graph.read(ids, None, mode), Recipe(UNNORMALISED)
        values = None if weight is None else weight.detach()
        matrix = Matrix(graph.edges, x.dtype, Factors(values))
    else:
        held = find_held((src, dst, weight, batch), kind, (num_src, num_dst))
        graph = held or Graph.read(ids, weight, mode).with_batch(batch, mode)
        if numbers is not None:
            name = numbers[0] if name == "scalar" else tuple(numbers)
        lambda_max = name if tensor is None else tensor
        recipe, matrix = Recipe(_read_rule(rule, *floats), degree, lambda_max), None
    M = BoundOperator(graph, recipe, x.dtype, mode, matrix=matrix, transposed=transposed)
    return M.step(x).contiguous()


def _write_rule(rule: Convention) -> tuple[list[float], str]:
    """Its first three fields, which are numbers and may be symbolic, and the rest as text."""
    return [float(number) for number in rule[:3]], str(tuple(rule)[3:])


@functools.cache
def _read_rule(options: str, *numbers: float) -> Convention:
    return Convention._make((*numbers, *ast.literal_eval(options)))


def _shape_of_result(x: Tensor, *rest: Any) -> Tensor:
    *_, num_src, num_dst, transposed = rest
    return x.new_empty(*x.shape[:-2], num_src if transposed else num_dst, x.size(-1))


def _save(ctx: Context, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0] if ctx.needs_input_grad[3] else None, *inputs[1:7])
    *ctx.options, ctx.transposed = inputs[7:]


def _backward(ctx: Context, grad: Tensor) -> Gradients:
    (x, *tensors), grad_x, grad_values = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        grad_x = torch.ops.gcn_ext.propagate(grad, *tensors, *ctx.options, not ctx.transposed)
    if ctx.needs_input_grad[3]:
        pair = [t.movedim(-2, 0).flatten(1) for t in ((x, grad) if ctx.transposed else (grad, x))]
        grad_values = torch.ops.gcn_ext.sddmm(*pair, *tensors[:2], ctx.options[4])
    return grad_x, None, None, grad_values, *[None] * 11


def _sddmm(left: Tensor, right: Tensor, src: Tensor, dst: Tensor, kind: Kind) -> Tensor:
    ids = Ids((src, dst), "src_dst", (len(right), len(left)), kind)
    edges = Graph.read(ids, None, find_mode(src.device)).edges
    return product.sddmm(left, right, Matrix(edges, left.dtype, Factors(None)), cpu.BACKEND)


def _save_linear(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _linear_backward(ctx: Context, grad: Tensor) -> Gradients:
    (x, weight), (of_x, of_weight, *of_bias) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        torch.ops.gcn_ext.linear(grad, weight.T, None) if of_x else None,
        torch.ops.gcn_ext.weight_gradient(x, grad, weight) if of_weight else None,
        grad.sum(0) if any(of_bias) else None,
    )


def _weight_gradient(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    return large.weight_gradient(x.contiguous(), grad.contiguous(), weight).contiguous()


if HAS_CUSTOM_OPS:
    # It keeps what it allocates and finds graphs by their address, which a CUDA graph forbids.
    _TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    torch.library.define("gcn_ext::propagate", _PROPAGATE, tags=_TAGS)
    torch.library.impl("gcn_ext::propagate", "default", _propagate)
    torch.library.register_fake("gcn_ext::propagate", _shape_of_result)
    torch.library.register_autograd("gcn_ext::propagate", _backward, setup_context=_save)
    torch.library.define("gcn_ext::sddmm", _SDDMM)
    torch.library.impl("gcn_ext::sddmm", "cpu", _sddmm)
    torch.library.register_fake("gcn_ext::sddmm", lambda x, _, src, *__: x.new_empty(src.shape))
    torch.library.define("gcn_ext::linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
    torch.library.impl("gcn_ext::linear", "cpu", large.product)
    torch.library.register_fake(
        "gcn_ext::linear", lambda x, w, _: x.new_empty(x.size(0), w.size(0))
    )
    torch.library.register_autograd("gcn_ext::linear", _linear_backward, setup_context=_save_linear)
    torch.library.define("gcn_ext::weight_gradient", "(Tensor x, Tensor grad, Tensor w) -> Tensor")
    torch.library.impl("gcn_ext::weight_gradient", "cpu", _weight_gradient)
    torch.library.register_fake("gcn_ext::weight_gradient", lambda x, _, w: w.new_empty(w.shape))
