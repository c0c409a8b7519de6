"""The keyword options that every layer takes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gcn_ext.core import checks, modes

Activation = Callable[[Tensor], Tensor] | None
Initializer = Callable[[Tensor], object] | None


class LayerOptions(torch.nn.Module):
    """`variant` and the initialisers, mixed into each layer."""

    # Class defaults, since a built-in's constructor resets parameters before these can be set.
    variant: str | None = None
    weight_initializer: Initializer = None
    bias_initializer: Initializer = None

    _variants: Collection[str | None]

    if TYPE_CHECKING:  # the built-ins that this is mixed with carry no types

        def __getattr__(self, name: str) -> Any: ...

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        """A view of each W_k as [out, in], and the bias."""
        raise NotImplementedError

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        """The built-in options of this layer that contradict `variant`."""
        return {}

    def _adopt(self) -> None:
        """Finish turning a built-in instance into one of this class."""

    def _variant_repr(self) -> str:
        return "" if self.variant is None else f", variant={self.variant!r}"

    def _set_variant(self, variant: str | None) -> None:
        checks.choice("variant", variant, self._variants)
        if variant is not None and (found := self._contradictions(variant)):
            listed = " and ".join(f"`{name}={value!r}`" for name, value in found.items())
            raise ValueError(
                f"{listed} contradicts `variant={variant!r}`. Remove it, or pass `variant=None`."
            )
        self.variant = variant

    def _set_options(
        self, variant: str | None, activation: Activation, weights: Initializer, bias: Initializer
    ) -> None:
        self._set_variant(variant)
        checks.function("activation", activation, "`torch.relu` or `torch.nn.ReLU()`")
        checks.function("weight_initializer", weights, "`torch.nn.init.orthogonal_`")
        checks.function("bias_initializer", bias, "`torch.nn.init.zeros_`")
        self.weight_initializer, self.bias_initializer = weights, bias
        self._initialise()

    @torch.no_grad()
    def _initialise(self, with_bias: bool = True) -> None:
        """Apply the initialisers. Each sees [out, in], so that fan-in means what torch expects."""
        if self.weight_initializer is None and self.bias_initializer is None:
            return
        weights, bias = self._weights_and_bias()
        for weight in weights:
            if self.weight_initializer is not None and not is_lazy(weight):
                self.weight_initializer(
                    filled := weight.clone(memory_format=torch.contiguous_format)
                )
                weight.copy_(filled)
        if self.bias_initializer is not None and bias is not None and with_bias:
            self.bias_initializer(bias)


def finish(out: Tensor, x: Tensor, activation: Activation) -> Tensor:
    """Give a filter's result the dtype of the features, and activate it."""
    if out.dtype != x.dtype:
        out = out.to(x.dtype)
    return out if activation is None else activation(out)


def is_plain(module: torch.nn.Module, *types: type) -> bool:
    """Whether `module` is a stock linear layer, so that using its weight equals calling it."""
    return (
        type(module) in types
        and not modes.hooked(module)
        and type(module.weight) in (torch.nn.Parameter, Tensor)
    )
