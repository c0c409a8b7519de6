"""Turn a model's built-in layers into ours and back, in place."""

import copy
import importlib
import sys
import warnings
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from gcn_ext import checks
from gcn_ext.core.conventions import VARIANTS
from gcn_ext.nn.drop_in import AnyLayer, DropIn, first_reason
from gcn_ext.nn.dropout import Dropout
from gcn_ext.nn.layer import Layer
from gcn_ext.operator.lambda_max import LambdaMax, read_lambda

Model = TypeVar("Model", bound=nn.Module)

_ADAPTERS = {"torch_geometric.nn": "gcn_ext.pyg", "dgl.nn.pytorch": "gcn_ext.dgl"}
FUSION = "gcn_ext.pyg.fusion.hooks"  # which can be imported only if PyG can
# What follows from a built-in's lack of an option. The others are initialisers.
_WITHOUT = {
    "variant": "so the answers would change wherever its own matrix differs; keep our layer",
    "activation": "so the answers would change; apply it after the layer, and set it to None",
    "lambda_max": "so the answers would change unless λ is the default; pass λ to `forward` as "
    "the built-in takes it, and set it to None",
}
_WITHOUT_INITIALIZER = "which changes no answer once the weights are drawn; set it to None first"


def replacements() -> dict[type, AnyLayer]:
    """Our class for each built-in one. A framework that is not imported has no layers about."""
    adapters = [
        importlib.import_module(a) for name, a in _ADAPTERS.items() if sys.modules.get(name)
    ]
    found = [getattr(adapter, name) for adapter in adapters for name in adapter.__all__]
    return {cls._drop_in.builtin: cls for cls in found if getattr(cls, "_drop_in", None)}


def _labelled(model: nn.Module) -> Iterator[tuple[str, AnyLayer]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but got {checks.describe(model)}.")
    for name, layer in model.named_modules():
        yield f"{name or 'the model'} ({type(layer).__name__})", layer


def message_passing_layers(model: nn.Module) -> list[AnyLayer]:
    cls = getattr(sys.modules.get("torch_geometric.nn"), "MessagePassing", ())
    return [layer for layer in model.modules() if isinstance(layer, cls)]


def detach_fusion(model: nn.Module) -> None:
    for layer in message_passing_layers(model):
        importlib.import_module(FUSION).detach(layer)


def convert(
    model: Model,
    *,
    variant: str | None = None,
    lambda_max: LambdaMax = None,
    dropout: bool = False,
    force: bool = False,
) -> Model:
    """Speed up the graph layers of a model, in place.

    The built-in layers that `gcn_ext.pyg` and `gcn_ext.dgl` offer become ours. Every other PyG
    `MessagePassing` layer keeps its class, and gets fused messages. Each layer stays the same
    object with the same parameters, so optimisers, hooks and checkpoints go on working.

    One warning lists the layers of a class that we replace, or of a subclass, that kept their
    class. It also names an option that reached no layer, or says that there was no graph layer to
    work on. After an error, the model is as it was.

    Args:
        model: Any module, or a single layer.
        variant: Given to the GCN layers and their relatives.
        lambda_max: Given to the Chebyshev layers.
        dropout: Also turn each `nn.Dropout` into `gcn_ext.Dropout`, which draws other numbers.
        force: Also convert layers that could then answer differently, or have nothing to gain.

    Returns:
        `model`.
    """
    checks.choice("variant", variant, (None, *VARIANTS))
    given, ours = read_lambda(lambda_max), replacements()
    plan, left = [], []
    for label, layer in _labelled(model):
        cls = type(layer)
        if isinstance(layer, tuple(ours)) and not isinstance(layer, Layer):
            if reason := _reason_to_leave(
                layer, ours[cls]._drop_in if cls in ours else None, force
            ):
                left.append(f"{label}: {reason}")
                continue
            cls = ours[cls]
        elif not isinstance(layer, Layer):
            continue
        plan.append((layer, cls))
        if variant is not None and not cls._takes_lambda:
            trial = copy.copy(layer)
            trial.__class__ = cls
            try:
                trial._set_variant(variant)
            except ValueError as error:
                raise ValueError(f"Cannot convert {label}: {error}") from None

    detach_fusion(model)
    for layer, cls in plan:
        if type(layer) is not cls:
            layer.__class__ = cls
            for name in cls._drop_in.extras:
                if not hasattr(layer, name):
                    setattr(layer, name, None)
            layer._after_convert()
        if cls._takes_lambda:
            layer.lambda_max = layer.lambda_max if given is None else given
        elif variant is not None:
            layer._set_variant(variant)

    others = [layer for layer in message_passing_layers(model) if not isinstance(layer, Layer)]
    for layer in others:
        importlib.import_module(FUSION).attach(layer)

    dropouts = [m for m in model.modules() if type(m) in (nn.Dropout, Dropout)] if dropout else []
    for module in dropouts:
        module.__class__ = Dropout

    notes = []
    if left:
        notes.append("left these layers in their own class:\n  " + "\n  ".join(left))
    elif not (plan or others or dropouts):
        offered = ", ".join(sorted({cls.__name__ for cls in ours})) or "DGL's GCN family"
        notes.append(
            f"found nothing to convert in {type(model).__name__}. It works on every PyG "
            f"`MessagePassing` layer, and on {offered}."
        )
    if variant is not None and all(cls._takes_lambda for _, cls in plan):
        notes.append("gave `variant` to no layer. It is for GCN layers and their relatives.")
    if lambda_max is not None and not any(cls._takes_lambda for _, cls in plan):
        notes.append("gave `lambda_max` to no layer. It is for Chebyshev layers.")
    if dropout and not dropouts:
        notes.append(
            "found no `nn.Dropout`. Replace calls of `F.dropout` with `gcn_ext.dropout` yourself."
        )
    if notes:
        warnings.warn("\n".join(f"gcn_ext.convert {note}" for note in notes), stacklevel=2)
    return model


def _reason_to_leave(layer: AnyLayer, record: DropIn | None, force: bool) -> str | None:
    if record is None:
        return "it is a subclass; derive it from the gcn_ext layer instead"
    if "forward" in layer.__dict__:
        return "its `forward` was replaced; convert it before wrapping it"
    reason = None if force else first_reason(record.differs + record.gains_nothing, layer)
    return reason and f"{reason}; `convert(force=True)` accepts that"


def revert(model: Model) -> Model:
    """Undo `convert`, in place. The model then pickles without gcn_ext.

    It raises a `ValueError`, and changes nothing, if a layer uses something that its built-in
    lacks, is a subclass of ours, or could answer differently as a built-in. `cached=True`, which
    changes no result in our layers, is switched off, as the built-in would ignore later graphs.

    Returns:
        `model`.
    """
    ours, plan, reasons = replacements().values(), [], []
    for label, layer in _labelled(model):
        if type(layer) is Dropout:
            continue
        if not any(cls.__module__.partition(".")[0] == "gcn_ext" for cls in type(layer).__mro__):
            continue
        reason: str | None
        if type(layer) not in ours:
            is_subclass = isinstance(layer, tuple(ours))
            reason = "it is a subclass of our layer" if is_subclass else "it has no built-in"
        elif "forward" in layer.__dict__:
            reason = "its `forward` was replaced"
        elif extras := [name for name in layer._drop_in.extras if getattr(layer, name) is not None]:
            advice = _WITHOUT.get(extras[0], _WITHOUT_INITIALIZER)
            reason = f"the built-in has no `{extras[0]}`, {advice}"
        else:
            reason = first_reason(layer._drop_in.differs, layer)
        plan.append(layer)
        reasons += [f"{label}: {reason}"] if reason else []
    if reasons:
        raise ValueError("Cannot revert `model`, which is unchanged:\n  " + "\n  ".join(reasons))
    detach_fusion(model)
    for module in model.modules():
        if type(module) is Dropout:
            module.__class__ = nn.Dropout  # type: ignore[assignment]
    for layer in plan:
        cls = type(layer)
        for name in cls._drop_in.extras:
            layer.__dict__.pop(name, None)
        layer.__class__ = cls._drop_in.builtin
        cls._after_revert(layer)
    return model
