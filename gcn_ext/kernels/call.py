"""The one wrapper around every public call: a layer's, a graph's or an operator's."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from gcn_ext import modes

Function = TypeVar("Function", bound=Callable[..., Any])


def entry(function: Function) -> Function:
    """`function`, fit for `torch.compile`, selective checkpointing and several processes."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if modes.compiling():
            if all(_traceable(value) for value in (*args, *kwargs.values())):
                return function(*args, **kwargs)
            return torch.compiler.disable(call)(*args, **kwargs)
        if modes.selecting():
            with modes.unselected():
                return call(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except (ValueError, IndexError, TypeError) as error:
            for value in (*args, *kwargs.values()):
                if (edges := _edges(value)) is not None:
                    edges.fail(error)
            raise
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value).__module__ == "gcn_ext" and (edges := _edges(value)) and not edges.local:
                # No rank goes on until all have got this far, and will go back through it alike.
                edges.meet(_wanting_gradients(*args, *kwargs.values(), result))
        return result

    # The compiler counts its recompilations by code object, so each call needs its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


def _wanting_gradients(*values: Any) -> int:
    return sum(isinstance(v, Tensor) and v.requires_grad and modes.recording() for v in values)


def _edges(value: Any) -> Any:
    """The edges of a `Graph` or an `Operator`."""
    return getattr(value, "_edges", None) if type(value).__module__ == "gcn_ext" else None


def _traceable(value: Any) -> bool:
    """Whether `torch.compile` can take this argument. If not, the call runs eagerly, and fused."""
    if isinstance(value, Tensor):
        return value.layout == torch.strided
    if value is None or isinstance(value, (torch.nn.Module, int, float, str, type)):
        return True
    if isinstance(value, (tuple, list)):
        return all(_traceable(item) for item in value)
    if type(value).__module__ != "gcn_ext":
        return False
    return not hasattr(value, "_edges") or value._edges.local
