"""The one wrapper around every public call: a layer's, a graph's or an operator's."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from gcn_ext.checks import BAD_INPUT
from gcn_ext.runtime import private

Function = TypeVar("Function", bound=Callable[..., Any])


class HasEdges:
    """A `Graph` or an `Operator`. `entry` looks for them among a call's arguments."""

    edges: Any  # `Edges`, which this folder cannot import


def entry(function: Function) -> Function:
    """Wrap a public function so that it works in three special settings.

    - `torch.compile` runs it eagerly if it cannot trace one of the arguments.
    - Selective checkpointing does not see its operations, and so runs all of them again. It would
      otherwise hand back results that we have since written over.
    - On a shard of a graph, it returns on all ranks or raises on all.
    """

    def call(*args: object, **kwargs: object) -> object:
        values = (*args, *kwargs.values()) if kwargs else args
        if (compiling := private.is_compiling()) or private.compiler_hook():
            if compiling and all(_is_traceable(value) for value in values):
                return function(*args, **kwargs)
            return torch.compiler.disable(call)(*args, **kwargs)
        if private.count_dispatch_modes() and private.is_in_selective_checkpoint():
            with private.without_dispatch_modes():
                return call(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BAD_INPUT as error:
            for value in values:
                # In its own constructor, a graph has no edges yet.
                if isinstance(value, HasEdges) and hasattr(value, "edges"):
                    value.edges.fail(error)
            raise
        for value in values:
            if isinstance(value, HasEdges):
                value.edges.finish(values, result)
        return result

    # The compiler counts its recompilations by code object, so each wrapper needs its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


def _is_traceable(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.layout == torch.strided
    if isinstance(value, (tuple, list)):
        return all(_is_traceable(item) for item in value)
    if isinstance(value, HasEdges):
        return not hasattr(value, "edges") or value.edges.traceable
    return value is None or isinstance(value, (torch.nn.Module, int, float, str, type))
