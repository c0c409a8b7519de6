"""How torch is running this call: eagerly, or under a tracer or a function transform.

torch has no public test for some of these states, and its private names are kept to this file.
Where one is missing we assume the state, whose route is slower but right in every other state too.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import forward_ad

T = TypeVar("T")


def _find(name: str, otherwise: Any) -> Any:
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return otherwise


# Not `is_compiling`, which is also true in every other thread while one compiles.
compiling: Callable[[], bool] = _find("compiler.is_dynamo_compiling", lambda: False)
exporting: Callable[[], bool] = _find("compiler.is_exporting", compiling)
_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_functorch = _find("_C._are_functorch_transforms_active", lambda: True)
_keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
_saving_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
_dispatch_depth = _find("_C._len_torch_dispatch_stack", lambda: 1)
_dispatch_mode = _find("_C._get_dispatch_mode", None)
_TRACERS = [_find(f"_C._TorchDispatchModeKey.{name}", None) for name in ("PROXY", "FAKE")]
_dispatch_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack", None)
_without_dispatch_modes = _find("utils._python_dispatch._disable_current_modes", None)
_SELECTIVE = tuple(
    _find(f"utils.checkpoint._{name}TorchDispatchMode", None) for name in ("Caching", "Cached")
)
_HIDES = None not in (_dispatch_modes, _without_dispatch_modes, *_SELECTIVE)
_GLOBAL_HOOKS = tuple(
    _find(f"nn.modules.module._global_{name}_hooks", True)
    for name in ("forward_pre", "forward", "backward_pre", "backward")
)
_AUTOCAST_BY_DEVICE = hasattr(torch, "get_autocast_dtype")  # from torch 2.4


def traced() -> bool:
    """Whether operations are being recorded, to be replayed on other tensors."""
    if compiling() or _jit_tracing():
        return True
    return _dispatch_depth() > 0 and (
        not _dispatch_mode or any(key is None or _dispatch_mode(key) for key in _TRACERS)
    )


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return _functorch() or getattr(forward_ad, "_current_level", 0) >= 0


def eager() -> bool:
    """Whether tensors are plain data, which may be cached, written over and given to any kernel."""
    if compiling() or _jit_tracing() or _functorch():
        return False
    if getattr(forward_ad, "_current_level", 0) >= 0:
        return False
    return not _dispatch_depth() or (_HIDES and not traced())


def batched(grad: Tensor) -> bool:
    """Whether `grad` reaches a backward pass under vmap, as in a vectorised Jacobian."""
    try:
        grad.data_ptr()
    except RuntimeError:  # such a tensor has no memory of its own
        return True
    return transformed()


def capturing(like: Tensor) -> bool:
    """Whether a CUDA graph is being captured, so that nothing is computed yet."""
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def readable(like: Tensor) -> bool:
    """Whether the values in `like` may be read and branched on."""
    return not (traced() or _functorch() or like.is_meta or capturing(like))


def recording() -> bool:
    """Whether autograd is recording."""
    return torch.is_grad_enabled() and (compiling() or not torch.is_inference_mode_enabled())


def saving_hooked() -> bool:
    """Whether saved tensors pass through hooks, as under activation checkpointing."""
    return _saving_hooks(False) is not None


def lasting() -> contextlib.AbstractContextManager[Any]:
    """Make tensors that a later call can use in any grad mode."""
    leaves = not compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if leaves else contextlib.nullcontext()


def last_use(ctx: Any, name: str) -> Any:
    """An attribute of a backward pass's `ctx`, let go of when autograd frees its saved tensors."""
    return getattr(ctx, name) if _keeps_graph() else ctx.__dict__.pop(name)


def refuse_recording(like: Tensor, what: str, fix: str) -> None:
    """Raise in a trace or a CUDA graph, which would keep this call's data as constants."""
    if traced():
        raise ValueError(f"{what} cannot be traced or exported. {fix}")
    refuse_capture(like, what, fix)


def refuse_capture(like: Tensor, what: str, fix: str) -> None:
    if capturing(like):
        raise ValueError(f"{what} cannot be captured in a CUDA graph. {fix}")


def outside_compiler(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, run eagerly even when the caller is being compiled."""
    return torch.compiler.disable(function) if compiling() else function


def selecting() -> bool:
    """Whether selective activation checkpointing is on, and `unselected` can hide from it."""
    return (
        _dispatch_depth() > 0
        and _HIDES
        and any(isinstance(mode, _SELECTIVE) for mode in _dispatch_modes())
        and not traced()
    )


def unselected() -> contextlib.AbstractContextManager[Any]:
    """Hide operations from selective checkpointing, which then runs all of them again.

    It would hand back results that we have since written over. It also pairs operations by their
    order, which differs once the graph is prepared.
    """
    return _without_dispatch_modes()


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    """The dtype to which autocast lowers products on the device of `like`, if it is on."""
    if not _AUTOCAST_BY_DEVICE:
        if like.is_cpu:
            return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    device = "cpu" if like.is_cpu or like.is_meta else like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def full_precision(function: Callable[..., T]) -> Callable[..., T]:
    """`function(x, ...)`, with autocast off on the device of `x`."""

    @functools.wraps(function)
    def run(x: Tensor, *args: Any) -> T:
        if autocast_dtype(x) is None or x.is_meta:
            return function(x, *args)
        with torch.autocast(x.device.type, enabled=False):
            return function(x, *args)

    return run


def member(module: torch.nn.Module, name: str) -> Any:
    """`module.name` for a parameter or a submodule, found five times as fast as torch does."""
    try:
        found = module._parameters
        return found[name] if name in found else module._modules[name]
    except (AttributeError, KeyError):
        return getattr(module, name)


def hooked(module: torch.nn.Module, globally: bool = True) -> bool:
    """Whether calling `module` would run anything besides its class's `forward`."""
    try:
        return bool(
            module._forward_pre_hooks
            or module._forward_hooks
            or module._backward_pre_hooks
            or module._backward_hooks
            or "forward" in module.__dict__
            or (globally and any(_GLOBAL_HOOKS))
        )
    except AttributeError:
        return True
