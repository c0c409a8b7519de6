"""A tensor that stands for gathered features, and holds no values until a layer needs them."""

import contextlib
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gcn_ext.pyg.fusion import operations
from gcn_ext.pyg.fusion.operations import Function
from gcn_ext.pyg.fusion.scaled_gather import ScaledGather
from gcn_ext.runtime import private
from gcn_ext.runtime.autograd import Context, Gradients, release
from gcn_ext.runtime.mode import Mode

KEPT = "it returns or keeps its messages"


_NO_MEMORY = (
    "With gcn_ext's fused messages, gathered features such as `x_j` have no memory until a torch "
    "operation needs it. Pass `x_j.clone()` to code that reads the memory directly."
)


class Gather:
    """One gather, such as `x_j`, with the stand-ins for it and for all that is made of it.

    They become real together. Until then none has been written to, hooked or used, so the order
    in which their values are worked out does not matter.
    """

    def __init__(self, mode: Mode) -> None:
        self.mode, self.autograd = mode, _autograd_state()
        self.is_fused = False  # whether some sum has become a product
        self.reason: str | None = None  # why the real messages were needed
        self._members: list[tuple[ScaledGather, weakref.ref[StandIn]]] = []
        self._parents: list[int] = []  # for each member, the place of the one that it was made of

    def add(self, messages: ScaledGather, parent: int = -1) -> "StandIn":
        tensors = messages.tensors()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            stand_in = _Connect.apply(messages, *tensors)
        else:
            stand_in = _empty(messages)
        stand_in._gather, stand_in._place, stand_in._messages = self, len(self._members), messages
        self._members.append((messages, weakref.ref(stand_in)))
        self._parents.append(parent)
        return stand_in

    def make_real(self, reason: str, swap: bool = True) -> None:
        """Work out the values of each stand-in that is alive, just as the layer would have."""
        alive = [ref() for _, ref in self._members]
        parts = [messages for messages, _ in self._members]
        self.reason, self._members, values = self.reason or reason, [], dict[int, Tensor]()
        with self._as_at_the_gather():
            for place, stand_in in enumerate(alive):
                if stand_in is not None:
                    real = _value(place, parts, self._parents, values)
                    if not (swap and _become(stand_in, real)):
                        stand_in._messages, stand_in._real = None, real.detach()
                    values[place] = stand_in

    def end(self, passing: Counter[int]) -> None:
        """Make the stand-ins real if any has more references than the `passing` ones, by its id."""
        # A new object, which nobody has kept, shows how many references the counting itself takes.
        found = [object(), *[ref() for _, ref in self._members]]
        own, *counts = [sys.getrefcount(s) - passing[id(s)] for s in found if s is not None]
        if any(count > own for count in counts):
            self.make_real(KEPT)

    @contextlib.contextmanager
    def _as_at_the_gather(self) -> Iterator[None]:
        """A use may come under `no_grad`, or inside a checkpoint that the gather was outside of."""
        grad, inference, hooks = self.autograd
        with contextlib.ExitStack() as stack:
            if (grad, inference) != _autograd_state()[:2]:
                stack.enter_context(torch.inference_mode(inference))
                stack.enter_context(torch.set_grad_enabled(grad))
            if hooks != _autograd_state()[2]:
                pack, unpack = hooks or (Tensor.detach, lambda saved: saved)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
            yield


def _value(
    place: int, parts: list[ScaledGather], parents: list[int], values: dict[int, Tensor]
) -> Tensor:
    """The values of one member, from those of its parent, which other members share."""
    if place not in values:
        if not (steps := parts[place].steps):
            values[place] = parts[place].compute(parts[place].tensors())
        else:
            factor = [steps[-1].factor] if isinstance(steps[-1].factor, Tensor) else []
            values[place] = steps[-1].apply(_value(parents[place], parts, parents, values), *factor)
    return values[place]


def _autograd_state() -> tuple[bool, bool, Any]:
    hooks = private.saved_tensor_hooks(False)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), hooks


class StandIn(Tensor):
    """It has the shape, the dtype and the gradient of the messages that it stands for.

    When their values are needed, it swaps contents with the real tensor, and so becomes a plain
    one. That fails while torch itself holds it, as in an autograd function or in TorchScript. It
    then stays, with `_real` that each operation uses in its place.
    """

    _gather: Gather
    _place: int  # among the members of `_gather`
    _messages: ScaledGather | None  # until it has values
    _real: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """torch calls this first for each use from Python, before autograd has recorded it."""
        kwargs = kwargs or {}
        if func in operations.ON_METADATA:
            return _natively(func, args, kwargs)
        found = _stand_ins((args, kwargs))
        if len(found) == 2 and func in operations.SCALINGS:  # the smaller may be a gathered factor
            make_real(min(found, key=Tensor.numel), operations.describe(func, args, kwargs))
            found = _stand_ins((args, kwargs))
        elif func in operations.SUMS and found and found[0]._messages is not None:
            # A gradient must reach messages that are kept, so the sum has to go through them.
            make_real(kept_by(found[0]._messages.layer()), KEPT)
            found = _stand_ins((args, kwargs))
        if len(found) == 1 and (messages := found[0]._messages) is not None:
            gather = found[0]._gather
            if operations.needs_no_values(func, args, found[0]):
                blank = torch.empty((), dtype=messages.dtype, device=messages.features.device)
                args, kwargs = substitute((args, kwargs), lambda _: blank.expand(messages.shape))
                return func(*args, **kwargs)
            if gather.autograd == _autograd_state():
                result = operations.absorb(func, args, kwargs, found[0], messages, gather.mode)
                if isinstance(result, ScaledGather):
                    return gather.add(result, found[0]._place)
                if result is not None:
                    gather.is_fused |= result is not found[0]
                    return result
        make_real(found, operations.describe(func, args, kwargs))
        if not any(type(stand_in) is StandIn for stand_in in found):
            return func(*args, **kwargs)
        if func in operations.ON_MEMORY:
            return func(*substitute(args, lambda stand_in: stand_in._real), **kwargs)
        return _natively(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """torch calls this for each operation that reaches it, after autograd has recorded it."""
        found = _stand_ins((args, kwargs))
        # Autograd is off here, so the real tensors would have no history to swap in.
        make_real(found, operations.describe(func, (), {}), swap=False)
        args, kwargs = substitute((args, kwargs or {}), lambda stand_in: stand_in._real)
        result = func(*args, **kwargs)
        return next((stand_in for stand_in in found if result is stand_in._real), result)


def make_real(value: object, reason: str, swap: bool = True) -> None:
    """Give its values to each stand-in in `value`, which may be a tuple, a list or a dict."""
    for stand_in in _stand_ins(value):
        if type(stand_in) is StandIn and stand_in._messages is not None:
            stand_in._gather.make_real(reason, swap)


def _natively(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call `func` as on plain tensors, without another call of `StandIn.__torch_function__`."""
    return Tensor.__torch_function__(func, (), args, kwargs)


def _become(stand_in: StandIn, real: Tensor) -> bool:
    try:
        _natively(torch.utils.swap_tensors, (stand_in, real), {})
    except RuntimeError:
        return False
    return True


def _stand_ins(value: Any) -> list[StandIn]:
    if type(value) is StandIn:
        return [value]
    if isinstance(value, (tuple, list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [found for item in items for found in _stand_ins(item)]
    return []


def substitute(value: Any, change: Callable[[Any], Tensor], cls: type = StandIn) -> Any:
    """`value`, with `change` applied to each tensor of `cls` in it. Without any, it is the same."""
    if type(value) is cls:
        return change(value)
    if not isinstance(value, (tuple, list, dict)):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    changed = [substitute(item, change, cls) for item in items]
    if all(new is old for new, old in zip(changed, items)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, changed))
    return getattr(value, "_make", type(value))(changed)


def kept_by(layer: object) -> list[StandIn]:
    """The stand-ins among a layer's attributes, and among the last items of its containers."""
    found = []
    for value in getattr(layer, "__dict__", {}).values():
        if isinstance(value, (tuple, list, dict)):
            items = reversed(value.values() if isinstance(value, dict) else value)
            found += [item for item in itertools.islice(items, 16) if type(item) is StandIn]
        elif type(value) is StandIn:
            found.append(value)
    return found


def _empty(messages: ScaledGather) -> StandIn:
    device = messages.features.device
    stand_in = private.make_wrapper(StandIn, messages.shape, dtype=messages.dtype, device=device)
    # What goes straight to its memory, past both of its hooks, would otherwise read a null pointer.
    _natively(private.forbid_memory_access, (stand_in, _NO_MEMORY), {})
    return stand_in


class _Connect(torch.autograd.Function):
    """A stand-in's own gradient, for a use that autograd records before we can see it."""

    @staticmethod
    def forward(ctx: Context, messages: ScaledGather, *tensors: Tensor) -> Tensor:
        ctx.messages = messages
        return _empty(messages)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        messages, again = release(ctx, "messages"), torch.is_grad_enabled()
        with torch.enable_grad():
            tensors = [tensor.view_as(tensor) for tensor in messages.tensors()]
            out = messages.compute(tensors)
        wanted = [tensor for tensor in tensors if tensor.requires_grad]
        grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=again))
        return None, *[next(grads) if tensor.requires_grad else None for tensor in tensors]
