"""How torch is running this call: eagerly, or under a tracer or a function transform.

torch has no public test for some of these states. Its private names are kept to this file.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, checkpoint

T = TypeVar("T")

# Not `is_compiling`, which is also true in every other thread while one compiles.
compiling: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", lambda: False)
exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", compiling)
_autocast_dtype = getattr(torch, "get_autocast_dtype", lambda _: torch.float16)
_legacy_batched = getattr(torch._C._functorch, "is_legacy_batchedtensor", lambda _: False)
_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_SELECTIVE = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode


def traced() -> bool:
    """Whether operations are being recorded, to be replayed on other tensors."""
    return (
        compiling()
        or torch.jit.is_tracing()
        or torch._C._get_dispatch_mode(_PROXY) is not None
        or torch._C._get_dispatch_mode(_FAKE) is not None
    )


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def batched(grad: torch.Tensor) -> bool:
    """Whether `grad` reaches a backward pass under vmap, as in a vectorised Jacobian."""
    return transformed() or _legacy_batched(grad)


def readable() -> bool:
    """Whether the values in tensors may be read and branched on."""
    return not (traced() or torch._C._are_functorch_transforms_active())


def eager() -> bool:
    """Whether tensors are plain data, which may also be cached and given to any kernel."""
    return not (traced() or transformed())


def refuse_trace(what: str, fix: str) -> None:
    """Raise in a trace, which would record this call's data as constants."""
    if traced():
        raise ValueError(f"{what} cannot be traced or exported. {fix}")


def outside_compiler(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, run eagerly even when the caller is being compiled."""
    return torch.compiler.disable(function) if compiling() else function


def recomputed_whole(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, hidden from selective checkpointing, which then runs all of it again.

    Selective checkpointing would hand back results that we have since written over. It also pairs
    operations by their order, which differs once the graph is prepared.
    """

    @functools.wraps(function)
    def run(*args: Any) -> T:
        if compiling() or not _selecting() or traced():
            return function(*args)
        with _python_dispatch._disable_current_modes():
            return function(*args)

    return run


def _selecting() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        isinstance(mode, _SELECTIVE) for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def autocasting() -> bool:
    """Whether autocast is on for any device."""
    return torch._C._is_any_autocast_enabled()


def autocasts_to_float16(x: torch.Tensor) -> bool:
    return autocasting() and _autocast_dtype(x.device.type) == torch.float16


def hooked(module: torch.nn.Module) -> bool:
    """Whether calling `module` would run anything besides its class's `forward`."""
    every = torch.nn.modules.module
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every._global_forward_pre_hooks
        or every._global_forward_hooks
        or "forward" in module.__dict__
    )
