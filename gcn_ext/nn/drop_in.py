"""The record that ties one of our layers to the built-in layer that it replaces."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from gcn_ext.core.conventions import Convention
from gcn_ext.graph.graph import Graph

AnyLayer: TypeAlias = Any  # a built-in layer or ours; the frameworks' classes carry no types
Reason = Callable[[AnyLayer], str | None]  # it gives None if it does not apply to the layer


class DropIn(NamedTuple):
    """A layer holds one as `_drop_in`. `convert`, `revert` and the tests all work from these."""

    builtin: type[nn.Module]
    # The matrix that the built-in makes of a graph, given the options that a layer has now.
    convention: Callable[[AnyLayer, Graph], Convention]
    extras: tuple[str, ...] = ("variant",)  # our options, which the built-in lacks
    differs: tuple[Reason, ...] = ()  # why the two could answer differently
    gains_nothing: tuple[Reason, ...] = ()  # why ours would be no faster


def first_reason(reasons: Iterable[Reason], layer: AnyLayer) -> str | None:
    return next((found for reason in reasons if (found := reason(layer))), None)


def keeps_features(layer: AnyLayer) -> str | None:
    if getattr(layer, "cached", False) or getattr(layer, "_cached", False):
        return "`cached=True` keeps propagated features unchecked, which is quicker than ours"
    return None
