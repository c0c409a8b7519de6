"""What torch tells only through private names.

If a release drops a name, we assume the state that it would have reported. The route for that state
is slower, but right in every other state too.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad


def _find(name: str, otherwise: Any) -> Any:
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return otherwise


# This is true only in code that the compiler is tracing. `torch.compiler.is_compiling` is also true
# in other threads at that time, although they run eagerly.
is_compiling: Callable[[], bool] = _find("compiler.is_dynamo_compiling", lambda: False)
# The compiler runs some functions as they are, but still traces those that they call. There, this
# is true although `is_compiling` is not.
compiler_hook: Callable[[], object] = _find("_C._dynamo.eval_frame.get_eval_frame_callback", bool)
_may_be_exporting: Callable[[], bool] = _find("compiler.is_exporting", is_compiling)
is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)
is_in_torch_func: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: True)
is_any_autocast_on: Callable[[], bool] = _find("_C._is_any_autocast_enabled", lambda: True)
retains_graph = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
count_dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 1)
without_dispatch_modes: Callable[[], AbstractContextManager[None]] = _find(
    "utils._python_dispatch._disable_current_modes", None
)
GLOBAL_MODULE_HOOKS = tuple(
    _find(f"nn.modules.module._global_{name}_hooks", True)
    for name in ("forward_pre", "forward", "backward_pre", "backward")
)
_dispatch_mode = _find("_C._get_dispatch_mode", None)
_dispatch_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack", None)
_TRACERS = [_find(f"_C._TorchDispatchModeKey.{name}", None) for name in ("PROXY", "FAKE")]
_SELECTIVE = tuple(
    _find(f"utils.checkpoint._{name}TorchDispatchMode", None) for name in ("Caching", "Cached")
)
KNOWS_DISPATCH_MODES = None not in (_dispatch_modes, without_dispatch_modes, *_SELECTIVE)
_thread_has = _find("_C._is_key_in_tls", lambda _: False)
_get_from_thread = _find("_C._get_obj_in_tls", None)
make_wrapper = _find("Tensor._make_wrapper_subclass", None)
_forbid_access = _find("_C._set_storage_data_ptr_access_error_msg", None)
# Whether a tensor without values can stand in for one, and later become it. That needs torch 2.3.
CAN_STAND_IN = bool(make_wrapper) and hasattr(torch.utils, "swap_tensors")


def forbid_memory_access(tensor: torch.Tensor, message: str) -> None:
    """Make C++ code that asks for the address of its memory raise, if torch can."""
    if _forbid_access is not None:
        _forbid_access(tensor.untyped_storage()._cdata, message)


def is_exporting() -> bool:
    """In torch 2.11, the public function is also true in all code that is being compiled."""
    return getattr(torch.compiler, "_is_exporting_flag", True) and _may_be_exporting()


def is_traced() -> bool:
    """Whether `torch.jit.trace`, `torch.export` or `make_fx` is recording operations."""
    if is_jit_tracing():
        return True
    return count_dispatch_modes() > 0 and (
        not _dispatch_mode or any(key is None or _dispatch_mode(key) for key in _TRACERS)
    )


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return is_in_torch_func() or getattr(forward_ad, "_current_level", 0) >= 0


def is_in_selective_checkpoint() -> bool:
    """Whether selective activation checkpointing is watching eager operations."""
    return (
        KNOWS_DISPATCH_MODES
        and any(isinstance(mode, _SELECTIVE) for mode in _dispatch_modes())
        and not is_traced()
    )


def context_of_backward() -> Context | None:
    """The context variables of the thread that called the backward pass, if this is in one.

    torch runs a GPU's backward pass on a thread of its own, which does not inherit them.
    """
    return _get_from_thread("context") if _get_from_thread and _thread_has("context") else None


def count_writes(tensor: torch.Tensor) -> int | None:
    """How often torch has changed `tensor` in place, if it tells."""
    return getattr(tensor, "_version", None)
