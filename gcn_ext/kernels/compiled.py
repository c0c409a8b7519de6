"""The fused product as one opaque operator, so that `torch.compile` keeps its speed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import cpu, reading
from gcn_ext.kernels import product as fused
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.pattern import Pattern
from gcn_ext.kernels.snapshot import Snapshot

_AVAILABLE = hasattr(torch.library, "custom_op")

# The graphs that users hold, by where their tensors are. Nobody else can write to those.
_held: "weakref.WeakValueDictionary[Any, Snapshot]" = weakref.WeakValueDictionary()


def hold(graph: Snapshot) -> None:
    """Let compiled code find `graph` again from its tensors, without reading them."""
    if graph.memo is not None and not graph.held:
        edges = graph.edges.tensors()
        tensors = edges.src, edges.dst, graph.weight, graph.batch
        _held[_place(tensors, edges.kind, edges.num_src, edges.num_dst)] = graph
        graph.held = True


def _place(tensors: tuple[Tensor | None, ...], *rest: Any) -> Any:
    return *[t if t is None else (t.data_ptr(), t.device) for t in tensors], *rest


def fuses(edges: Pattern, weight: Tensor | None, x: Tensor, held: bool = False) -> bool:
    """An export must hold standard operators, and a GPU must not wait for a content check."""
    if not (_AVAILABLE and modes.compiling()) or modes.exporting() or modes.transformed():
        return False
    scalar = type(edges) is Pattern and (weight is None or weight.ndim == 1)
    return scalar and (x.is_cpu or (held and x.is_cuda))


def propagate(
    x: Tensor, graph: Snapshot, convention: str, degree: Any, lambda_max: Any, flipped: bool
) -> Tensor:
    """The product with a constant operator, which is prepared once, outside the trace."""
    edges = graph.edges
    name = "one" if isinstance(lambda_max, float) else None
    name = lambda_max if isinstance(lambda_max, str) else name
    numbers = [lambda_max] if isinstance(lambda_max, float) else None
    numbers = list(lambda_max) if isinstance(lambda_max, tuple) else numbers
    per_graph = lambda_max if isinstance(lambda_max, Tensor) else None
    tensors = edges.src, edges.dst, graph.weight, graph.batch, degree, per_graph
    options = convention, name, numbers, edges.kind, edges.num_src, edges.num_dst
    return torch.ops.gcn_ext.propagate(x, *tensors, *options, flipped)


def product(x: Tensor, matrix: Matrix, flipped: bool) -> Tensor:
    """The product with the values of `matrix` alone, which the trace differentiates."""
    return propagate(
        x, Snapshot(matrix.edges, matrix.values, checked=False), "", None, None, flipped
    )


def _shape(x: Tensor, *args: Any) -> Tensor:
    *_, num_src, num_dst, flipped = args
    return x.new_empty(*x.shape[:-2], num_src if flipped else num_dst, x.size(-1))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0] if ctx.needs_input_grad[3] else None, *inputs[1:7])
    *ctx.options, ctx.flipped = inputs[7:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, *tensors), grads = ctx.saved_tensors, list[Tensor | None]([None] * 14)
    if ctx.needs_input_grad[0]:
        grads[0] = torch.ops.gcn_ext.propagate(grad, *tensors, *ctx.options, not ctx.flipped)
    if ctx.needs_input_grad[3]:
        pair = [t.movedim(-2, 0).flatten(1) for t in ((x, grad) if ctx.flipped else (grad, x))]
        grads[3] = torch.ops.gcn_ext.sample(*pair, *tensors[:2], ctx.options[3])
    return tuple(grads)


def _sample(left: Tensor, right: Tensor, src: Tensor, dst: Tensor, kind: Any) -> Tensor:
    edges = reading.read((src, dst), "src_dst", (len(right), len(left)), kind).edges
    return fused.sample(left, right, Matrix(edges, left.dtype, None), cpu.BACKEND)


def define(operator: Callable[..., Any], multiply: Callable[..., Tensor]) -> None:
    """Register the operators. They run `operator` and `multiply` as an eager call would."""

    def run(x: Tensor, src: Tensor, dst: Tensor, weight: Any, batch: Any, *rest: Any) -> Tensor:
        degree, per_graph, convention, name, numbers, kind, *sizes, flipped = rest
        with torch.no_grad():
            if not convention:
                edges = reading.read((src, dst), "src_dst", tuple(sizes), kind).edges.tensors()
                matrix = Matrix(edges, x.dtype, None if weight is None else weight.detach())
                return multiply(x, matrix, flipped, None, True).contiguous()
            graph = _held.get(_place((src, dst, weight, batch), kind, *sizes))
            graph = graph or reading.read((src, dst), "src_dst", tuple(sizes), kind, weight, batch)
            if numbers is not None:
                name = numbers[0] if name == "one" else tuple(numbers)
            lambda_max = name if per_graph is None else per_graph
            found = operator(graph, convention, x.dtype, degree, lambda_max)
            return (found.T if flipped else found).step(x).contiguous()

    if not _AVAILABLE:
        return
    torch.library.define(
        "gcn_ext::propagate",
        "(Tensor x, Tensor src, Tensor dst, Tensor? weight, Tensor? batch, Tensor? degree,"
        " Tensor? per_graph, str convention, str? name, float[]? numbers, str kind,"
        " SymInt num_src, SymInt num_dst, bool flipped) -> Tensor",
        # It keeps what it allocates, and finds graphs by their address.
        tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
    )
    torch.library.impl("gcn_ext::propagate", "default", run)
    torch.library.register_fake("gcn_ext::propagate", _shape)
    torch.library.register_autograd("gcn_ext::propagate", _backward, setup_context=_save)
    torch.library.define(
        "gcn_ext::sample", "(Tensor left, Tensor right, Tensor src, Tensor dst, str kind) -> Tensor"
    )
    torch.library.impl("gcn_ext::sample", "cpu", _sample)
    torch.library.register_fake(
        "gcn_ext::sample", lambda left, _, src, *__: left.new_empty(src.shape)
    )
