"""The two hooks on a layer's `propagate` that give it fused messages.

They are plain functions and keep nothing, so a layer with them can be copied, pickled and shared
between threads as before.
"""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from gcn_ext.checks import FLOATS
from gcn_ext.nn.drop_in import AnyLayer
from gcn_ext.pyg.fusion import costs
from gcn_ext.pyg.fusion.features import Features, with_originals
from gcn_ext.pyg.fusion.stand_in import KEPT, make_real
from gcn_ext.pyg.hooks import watches_messages
from gcn_ext.runtime import private
from gcn_ext.runtime.mode import PLAIN_TENSORS, find_mode

Call = tuple[Any, Any, dict[str, Any]]  # what `propagate` got: `edge_index`, `size` and the rest
Outcomes = dict[torch.nn.Module, list[str | None]]

_KEY = "gcn_ext"  # PyG numbers its hooks, and a number could be given again in another process
_UNKNOWN = "this release of PyG or torch lacks something that fused messages rely on"
_outcomes: ContextVar[Outcomes | None] = ContextVar("gcn_ext_outcomes", default=None)


def attach(layer: AnyLayer) -> None:
    with contextlib.suppress(AttributeError):  # this PyG keeps its hooks elsewhere
        before, after = layer._propagate_forward_pre_hooks, layer._propagate_forward_hooks
        before[_KEY], after[_KEY] = before_propagate, after_propagate


def detach(layer: AnyLayer) -> None:
    for name in "_propagate_forward_pre_hooks", "_propagate_forward_hooks":
        getattr(layer, name, {}).pop(_KEY, None)


@contextlib.contextmanager
def outcomes() -> Iterator[Outcomes]:
    """For each call of each layer's `propagate`, None if it was fused, and otherwise the reason."""
    token = _outcomes.set(found := Outcomes())
    try:
        yield found
    finally:
        _outcomes.reset(token)


def before_propagate(layer: AnyLayer, call: Call) -> Call | None:
    """Swap the features that `propagate` will gather from for `Features`, where that may pay."""
    if private.is_compiling():
        return None
    edge_index, size, kwargs = call
    if isinstance(found := _swap(layer, edge_index, kwargs), str):
        _note(layer, found)
        return None
    return edge_index, size, kwargs | found


def _swap(layer: AnyLayer, edge_index: Any, kwargs: dict[str, Any]) -> dict[str, object] | str:
    """The arguments that are to change, or the reason why none is."""
    if type(edge_index) not in (Tensor, EdgeIndex) or edge_index.layout != torch.strided:
        return "its graph is a sparse matrix, which PyG multiplies by itself"
    mode = find_mode(edge_index.device)
    if not mode.caches or mode.kernel == "per_edge":
        return "it is traced or transformed, or its device has no sparse kernel that may be used"
    if (edges := edge_index.numel() // 2) < costs.MIN_EDGES and not mode.forced:
        return costs.SMALL
    if (gathered := getattr(layer, "_user_args", None)) is None or not private.CAN_STAND_IN:
        return _UNKNOWN

    swapped, dim, reason = dict[str, object](), layer.node_dim, None
    for name, value in kwargs.items():
        if f"{name}_j" not in gathered and f"{name}_i" not in gathered:
            continue
        value = with_originals(value)  # a layer may hand its own features on to an inner one
        parts = value if type(value) in (tuple, list) else [value]
        if not (tensors := [part for part in parts if _can_stand_in(part, dim)]):
            continue
        x, other, shape = tensors[0], tensors[-1], tensors[0].shape
        # Features of [nodes, heads, channels] are likely to get a factor for each head.
        width, heads = shape.numel() // shape[dim], shape[dim % x.ndim + 1 : -1].numel()
        nodes = max(shape[dim], other.shape[dim])
        trains = torch.is_grad_enabled() and (x.requires_grad or other.requires_grad)
        reason = costs.reason_not_to_fuse(edges, nodes, width, heads, trains, mode)
        if not (reason := reason or _reason_to_leave(layer)):
            new = [
                Features.of(part, layer, mode) if _can_stand_in(part, dim) else part
                for part in parts
            ]
            swapped[name] = type(value)(new) if parts is value else new[0]
    return swapped or reason or "it gathers no features of neighbours"


def after_propagate(layer: AnyLayer, call: Call, out: object) -> object:
    """Make plain tensors of all that the layer has returned or kept."""
    if private.is_compiling():
        return None
    swapped = []
    for value in call[2].values():
        for part in value if type(value) in (tuple, list) else (value,):
            if type(part) is Features and part.layer is layer:  # and not an outer layer's
                swapped.append(part)
    if not swapped:
        return None
    make_real(out, KEPT)
    out = with_originals(out)
    for name in [name for name, value in vars(layer).items() if type(value) is Features]:
        layer.__dict__[name] = layer.__dict__[name].original
    gathers = [gather for part in swapped if type(part) is Features for gather in part.end()]
    passing = _references_in_propagate(call)
    for gather in gathers:
        gather.end(passing)
    reasons = [gather.reason for gather in gathers if gather.reason]
    is_fused = any(gather.is_fused and not gather.reason for gather in gathers)
    _note(layer, None if is_fused else reasons[0] if reasons else _UNKNOWN)
    return out


def _references_in_propagate(call: Call) -> Counter[int]:
    """By id, how often each object is in a dict or tuple that dies when `propagate` returns.

    Its frame is the one above the hook's, and still has the arguments of `message`.
    """
    variables = inspect.currentframe().f_back.f_back.f_locals.values()  # type: ignore[union-attr]
    given = set(map(id, call[2].values()))
    own = {id(v): v for v in variables if isinstance(v, (dict, tuple)) and id(v) not in given}
    return Counter(id(x) for v in own.values() for x in (v.values() if isinstance(v, dict) else v))


def _reason_to_leave(layer: AnyLayer) -> str | None:
    try:
        others = len(layer._propagate_forward_pre_hooks) + len(layer._propagate_forward_hooks) - 2
        if others or watches_messages(layer, layer.aggr_module):
            return "it has hooks or `decomposed_layers`, or is being explained"
    except AttributeError:
        return _UNKNOWN
    if layer.aggr in ("max", "min"):
        return f"it takes a {layer.aggr}imum"
    return None


def _can_stand_in(value: object, dim: int) -> bool:
    if not isinstance(value, Tensor) or type(value) not in PLAIN_TENSORS:
        return False
    is_dense = value.layout == torch.strided and not value.is_nested
    return (
        is_dense and value.dtype in FLOATS and -value.ndim <= dim < value.ndim and value.numel() > 0
    )


def _note(layer: AnyLayer, reason: str | None) -> None:
    if (found := _outcomes.get()) is not None:
        found.setdefault(layer, []).append(reason)
