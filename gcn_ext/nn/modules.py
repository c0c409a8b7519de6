"""Look into a `torch.nn.Module`: its members, its hooks, and whether it is more than a weight."""

from typing import Any

from torch import Tensor, nn

from gcn_ext.runtime.mode import PLAIN_TENSORS
from gcn_ext.runtime.private import GLOBAL_MODULE_HOOKS


def member(module: nn.Module, name: str) -> Any:
    """`module.name` for a parameter or a submodule, found five times as fast as torch does."""
    try:
        found = module._parameters
        return found[name] if name in found else module._modules[name]
    except (AttributeError, KeyError):
        return getattr(module, name)


def is_hooked(module: nn.Module, globally: bool = True) -> bool:
    """Whether calling `module` would run anything besides its class's `forward`."""
    try:
        return bool(
            module._forward_pre_hooks
            or module._forward_hooks
            or module._backward_pre_hooks
            or module._backward_hooks
            or "forward" in module.__dict__
            or (globally and any(GLOBAL_MODULE_HOOKS))
        )
    except AttributeError:  # this torch keeps its hooks elsewhere, so there may be some
        return True


def plain_linear(module: nn.Module, types: tuple[type, ...]) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias of `module`, if it is a stock linear layer that does nothing else."""
    if type(module) not in types or is_hooked(module):
        return None
    try:
        weight, bias = (found := module._parameters)["weight"], found["bias"]
    except (AttributeError, KeyError):
        weight, bias = module.weight, module.bias  # type: ignore[assignment]
    return (weight, bias) if type(weight) in PLAIN_TENSORS else None  # type: ignore[return-value]
