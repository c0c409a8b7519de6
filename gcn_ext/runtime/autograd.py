"""What our own gradients, and tensors that outlive a call, need to know of autograd."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from gcn_ext.runtime import private

T = TypeVar("T")
Context: TypeAlias = Any  # the `ctx` of an autograd function, which takes any attribute
Gradients: TypeAlias = tuple[Tensor | None, ...]
Memo: TypeAlias = dict[Hashable, Any]  # what was worked out from an object, and goes with it

_NOTHING = contextlib.nullcontext()


def is_recording() -> bool:
    """Whether autograd is recording."""
    return torch.is_grad_enabled() and (
        private.is_compiling() or not torch.is_inference_mode_enabled()
    )


def hooks_saved_tensors() -> bool:
    """Whether saved tensors pass through hooks, as under activation checkpointing."""
    return private.saved_tensor_hooks(False) is not None


def is_batched(grad: Tensor) -> bool:
    """Whether `grad` reaches a backward pass under vmap, as in a vectorised Jacobian."""
    try:
        grad.data_ptr()
    except RuntimeError:  # a batched tensor has no memory of its own
        return True
    return private.is_transformed()


def release(ctx: Context, name: str) -> Any:
    """Take an attribute from `ctx`, unless the backward pass retains its graph.

    Autograd frees only saved tensors, so a loss that is kept for logging would keep the attribute.
    """
    value = getattr(ctx, name)
    if not private.retains_graph():
        ctx.__dict__.pop(name, None)  # compiled autograd passes a proxy, which has no attributes
    return value


def outside_inference_mode() -> contextlib.AbstractContextManager[None]:
    """Make tensors that can be kept. Those made in inference mode fail in a later training step."""
    inside = not private.is_compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inside else _NOTHING


def remember(memo: Memo, key: Hashable, make: Callable[[], T]) -> T:
    """`memo[key]`, which `make` works out the first time, fit for a later call in any grad mode."""
    if (found := memo.get(key)) is None:
        with outside_inference_mode(), torch.enable_grad():
            found = memo[key] = make()
    return found
