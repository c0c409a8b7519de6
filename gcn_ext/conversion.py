"""Turn a model's built-in layers into ours, in place."""

import copy
import importlib
import sys
import warnings
from typing import Any, TypeVar

from torch import nn

from gcn_ext.core import checks
from gcn_ext.core.spectrum import LambdaMax, read_lambda
from gcn_ext.core.variants import VARIANTS

Model = TypeVar("Model", bound=nn.Module)

_ADAPTERS = {
    "torch_geometric.nn": ("gcn_ext.pyg", "GCNConv", "ChebConv"),
    "dgl.nn.pytorch": ("gcn_ext.dgl", "GraphConv", "ChebConv"),
}


def replacements() -> dict[type, type]:
    """Our class for each built-in one. A framework that is not imported has no layers about."""
    return {
        getattr(sys.modules[framework], name): getattr(importlib.import_module(adapter), name)
        for framework, (adapter, *names) in _ADAPTERS.items()
        if sys.modules.get(framework) is not None
        for name in names
    }


def convert(
    model: Model, *, variant: str | None = None, lambda_max: LambdaMax = None, force: bool = False
) -> Model:
    """Turn PyG's `GCNConv` and `ChebConv` and DGL's `GraphConv` and `ChebConv` into ours, in place.

    Each layer stays the same object with the same parameters, so optimisers, hooks and checkpoints
    go on working. Subclasses are never touched. One warning lists the layers that were left. After
    an error, the model is as it was.

    Args:
        model: Any module, or a single layer.
        variant: Given to the GCN layers.
        lambda_max: Given to the Chebyshev layers.
        force: Also convert layers with `improved=True` or `normalization="rw"`, whose trained
            weights could answer differently.

    Returns:
        `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but got {checks.describe(model)}.")
    checks.choice("variant", variant, (None, *VARIANTS))
    lambda_max, ours = read_lambda(lambda_max), replacements()
    plan: list[tuple[Any, type]] = []
    left = []
    layer: Any
    for name, layer in model.named_modules():
        label = f"{name or 'the model'} ({type(layer).__name__})"
        if type(layer) in ours.values():
            plan.append((layer, type(layer)))
        elif isinstance(layer, tuple(ours)) and not isinstance(layer, tuple(ours.values())):
            if reason := _reason_to_leave(layer, ours, force):
                left.append(f"{label}: {reason}")
                continue
            plan.append((layer, ours[type(layer)]))
        else:
            continue
        if variant is not None and plan[-1][1].__name__ != "ChebConv":
            trial: Any = copy.copy(layer)
            trial.__class__ = plan[-1][1]
            try:
                trial._set_variant(variant)
            except ValueError as error:
                raise ValueError(f"Cannot convert {label}: {error}") from None

    for layer, cls in plan:
        if type(layer) is not cls:
            layer.__class__ = cls
            layer._adopt()
        if cls.__name__ == "ChebConv":
            layer.lambda_max = layer.lambda_max if lambda_max is None else lambda_max
        elif variant is not None:
            layer._set_variant(variant)
    if left:
        warnings.warn(
            "gcn_ext.convert left these layers as they were:\n  " + "\n  ".join(left), stacklevel=2
        )
    return model


def _reason_to_leave(layer: object, ours: dict[type, type], force: bool) -> str | None:
    if type(layer) not in ours:
        return "it is a subclass; derive it from the gcn_ext layer instead"
    if "forward" in layer.__dict__:
        return "its `forward` was replaced; convert it before wrapping it"
    for option, value in (("improved", True), ("normalization", "rw")):
        if not force and getattr(layer, option, None) == value:
            return (
                f"`{option}={value!r}` could answer differently; `convert(force=True)` accepts that"
            )
    return None
