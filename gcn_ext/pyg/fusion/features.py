"""Node features on their way through `propagate`, which notice when they are gathered."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gcn_ext.pyg.fusion import operations
from gcn_ext.pyg.fusion.operations import Function
from gcn_ext.pyg.fusion.stand_in import Gather, substitute
from gcn_ext.runtime.mode import Mode


class Features(Tensor):
    """A view of the caller's tensor. A gather gives a stand-in, and any other use goes to that."""

    original: Tensor
    layer: nn.Module
    _mode: Mode
    _gathers: list[Gather]

    @staticmethod
    def of(original: Tensor, layer: nn.Module, mode: Mode) -> "Features":
        features = original.as_subclass(Features)
        features.original, features.layer = original, layer
        features._mode, features._gathers = mode, []
        return features

    def end(self) -> list[Gather]:
        """Become a plain view, and return what was gathered."""
        self.__class__, gathers = Tensor, self._gathers  # type: ignore[assignment]
        vars(self).clear()
        return gathers

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.index_select and not kwargs and type(features := args[0]) is Features:
            messages = operations.gather(features.layer, features.original, *args[1:])
            if messages is not None:
                features._gathers.append(gather := Gather(features._mode))
                return gather.add(messages)
        args, kwargs = with_originals((args, kwargs or {}))
        return func(*args, **kwargs)


def with_originals(value: Any) -> Any:
    """`value`, with the caller's own tensor in place of each `Features` in it."""
    return substitute(value, lambda features: features.original, Features)
