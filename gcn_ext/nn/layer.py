"""What every layer has: its options, its place beside a built-in, and its way to an operator."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gcn_ext import checks, modes
from gcn_ext.core.conventions import VARIANTS
from gcn_ext.kernels.snapshot import PLAIN
from gcn_ext.nn import twins

Activation = Callable[[Tensor], Tensor] | None
Initializer = Callable[[Tensor], object] | None


class Layer(torch.nn.Module):
    """Mixed into each layer of both adapters."""

    # Class defaults, since a built-in's constructor resets parameters before these can be set.
    variant: str | None = None
    weight_initializer: Initializer = None
    bias_initializer: Initializer = None

    _replaces: ClassVar[Any] = None  # the built-in that `convert` turns into this class
    _extras: ClassVar[tuple[str, ...]] = ("variant",)  # the options that the built-in lacks
    _variants: Collection[str | None] = (None, *VARIANTS)
    _takes_lambda: ClassVar[bool] = False
    _walks: ClassVar[bool] = False  # whether it takes several steps, and so needs a square graph
    _stored_as: ClassVar[str | None] = None  # its adapter and layout, if it has a twin

    if TYPE_CHECKING:  # the built-ins that this is mixed with carry no types

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def _could_differ(cls, layer: Any) -> str | None:
        """Why `layer` could answer differently as ours and as the built-in."""
        return None

    @classmethod
    def _cannot_gain(cls, layer: Any) -> str | None:
        """Why the built-in `layer` would be no faster as ours."""
        return None

    def _adopt(self) -> None:
        """Finish turning a built-in instance into one of this class."""
        for name in self._extras:
            if not hasattr(self, name):
                setattr(self, name, None)

    def _abandon(self) -> None:
        """Become the built-in."""
        for name in self._extras:
            self.__dict__.pop(name, None)
        self.__class__ = self._replaces

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        """The built-in options of this layer that contradict `variant`."""
        return {}

    def _set_variant(self, variant: str | None) -> None:
        checks.choice("variant", variant, self._variants)
        if variant is not None and (found := self._contradictions(variant)):
            listed = " and ".join(f"`{name}={value!r}`" for name, value in found.items())
            raise ValueError(
                f"{listed} contradicts `variant={variant!r}`. Remove it, or pass `variant=None`."
            )
        self.variant = variant

    def _variant_or(self, convention: str) -> str:
        if (variant := self.variant) is None:
            return convention
        if variant not in self._variants and not (variant in VARIANTS and not self._takes_lambda):
            checks.choice("variant", variant, self._variants)
        return variant

    def _variant_repr(self) -> str:
        return "" if self.variant is None else f", variant={self.variant!r}"

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        """A view of each W_k as [out, in], and the bias."""
        raise NotImplementedError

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

    def _inward(self, x: Any, name: str = "x") -> Tensor:
        """The caller's features, checked, as [..., N, F]."""
        raise NotImplementedError

    def _outward(self, out: Tensor, x: Tensor, activation: Activation = None) -> Tensor:
        """A filter's result in the caller's order of dimensions and the dtype of `x`, activated."""
        raise NotImplementedError

    def _caller(self, module: Any, x: Tensor) -> Callable[[Tensor], Tensor]:
        """`module`, as a function of features that are [..., N, F]."""
        return lambda h: self._inward(module(self._outward(h, x)))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._stored_as is not None:
            getattr(destination, "_metadata", {}).get(prefix[:-1], {}).update(twins.record(self))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        if self._stored_as is not None:
            twins.accept(self, state_dict, prefix, local_metadata)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def __prepare_scriptable__(self) -> Any:
        raise TypeError(
            f"torch.jit.script cannot compile gcn_ext's {type(self).__name__}. Call "
            "`gcn_ext.revert(model)` first, or use `torch.export.export` in its place."
        )


def plain_weight(module: Any, types: tuple[type, ...]) -> Tensor | None:
    """The weight of `module`, if it is a stock linear layer that does nothing else."""
    if type(module) not in types or modes.hooked(module):
        return None
    weight = modes.member(module, "weight")
    return weight if type(weight) in PLAIN else None
