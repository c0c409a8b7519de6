"""Run a model of built-in layers beside its converted copy."""

import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gcn_ext import measure
from gcn_ext.nn.layer import Layer
from gcn_ext.tools.conversion import FUSION, convert, detach_fusion, message_passing_layers
from gcn_ext.tools.report import Report
from gcn_ext.tools.steps import (
    Method,
    Step,
    copy_of,
    dropout_alone,
    layers_alone,
    random_state_kept,
)

_FOR_MODULES = "`convert(model, dropout=True)` speeds up `nn.Dropout`."
_FOR_FUNCTIONS = "Replace your calls of `F.dropout` with `gcn_ext.dropout`."


def compare(model: nn.Module | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` as it is and converted with `force=True`, and report on both.

    `model` may also be a method of a module, such as `model.encode`.

    Differences are taken in eval mode. Times and memory are taken in the mode that each module is
    in, so pass the model as you train it. It works on copies, so the model, the arguments and the
    random state stay as they were.
    """
    method: Method = None
    if inspect.ismethod(model) and isinstance(model.__self__, nn.Module):
        method, model = model.__name__, model.__self__
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`model` must be a torch.nn.Module or a method of one, but got {type(model).__name__}."
        )
    with torch.inference_mode(False), torch.enable_grad(), random_state_kept():
        if not (replaced := _convert(copy_of(model))) and not _keeping_their_class(model):
            raise ValueError(
                "`model` has no built-in layer that `gcn_ext.convert` can convert. Call `compare` "
                "before `convert`, whose warning says why it leaves a layer."
            )
        evaluated = copy_of(model)
        evaluated.eval()
        differences = _differences(*_pair(evaluated, args, kwargs, method))
        builtin, ours = _pair(copy_of(model), args, kwargs, method)
        fused, unchanged = _what_was_fused(ours)
        layers = tuple(name for name, _ in model.named_modules() if name in (*replaced, *fused))
        steps = {"builtin": builtin, "ours": ours}
        if layers:
            steps["layers"] = layers_alone(builtin, layers)
        dropouts, modules, functions = dropout_alone(builtin)
        if modules or functions:
            steps["dropout"] = dropouts
        # A gain of a tenth shows above the noise only after some tens of steps of each.
        seconds = min(max(100 * measure.once(builtin, builtin.device), 0.5), 5)
        times = measure.race(steps, builtin.device, seconds, rounds=3)
        peaks = [measure.peak_bytes(step, builtin.device) for step in (builtin, ours)]
    dropout_share = min(times.get("dropout", 0) / times["builtin"], 1.0)
    fixes = [_FOR_MODULES] * (modules > 0) + [_FOR_FUNCTIONS] * (functions > 0)
    is_large = dropout_share >= 0.2 and builtin.device.type == "cpu"
    return Report(
        *differences,
        speedup=times["builtin"] / times["ours"],
        builtin_peak_bytes=peaks[0],
        peak_bytes=peaks[1],
        builtin_seconds=times["builtin"],
        seconds=times["ours"],
        layers=layers,
        share=min(times.get("layers", 0) / times["builtin"], 1.0),  # each timing has its noise
        fused=fused,
        unchanged=unchanged,
        dropout_share=dropout_share,
        dropout_advice=" ".join(fixes) if is_large else "",
    )


def _convert(model: nn.Module) -> tuple[str, ...]:
    """Convert `model` in place, and name the layers that this changed."""
    before = [(name, module, type(module)) for name, module in model.named_modules()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        convert(model, force=True)
    return tuple(name for name, module, cls in before if type(module) is not cls)


def _keeping_their_class(model: nn.Module) -> dict[str, nn.Module]:
    """PyG's layers that are not ours, by name. `convert` gives them fused messages."""
    layers = [layer for layer in message_passing_layers(model) if not isinstance(layer, Layer)]
    return {name: module for name, module in model.named_modules() if module in layers}


def _what_was_fused(step: Step) -> tuple[tuple[str, ...], dict[str, str]]:
    """The layers whose messages a step fuses, and for each of the others, why it does not."""
    if not (layers := _keeping_their_class(step.model)):
        return (), {}
    with importlib.import_module(FUSION).outcomes() as outcomes:
        step()
    unseen = ["it was not called, or PyG did not call the hooks on its `propagate`"]
    found = {name: outcomes.get(layer, unseen) for name, layer in layers.items()}
    fused = tuple(name for name, reasons in found.items() if None in reasons)
    return fused, {name: reasons[0] for name, reasons in found.items() if name not in fused}


def _pair(model: nn.Module, args: Any, kwargs: Any, method: Method) -> tuple[Step, Step]:
    """The steps of `model` and of a converted copy."""
    detach_fusion(model)  # in case it was converted already
    builtin = Step(model, args, kwargs, method)
    builtin(keep=True)  # lazy layers take their shape before they are copied
    converted = copy_of(model)
    _convert(converted)
    return builtin, Step(converted, args, kwargs, method)


def _differences(builtin: Step, ours: Step) -> tuple[float, float]:
    with random_state_kept():  # some models draw numbers in eval mode too
        expected = builtin(keep=True)
    outputs, gradients = map(_largest_difference, expected, ours(keep=True))
    return outputs, gradients


def _largest_difference(left: list[Tensor], right: list[Tensor]) -> float:
    def exact(t: Tensor) -> Tensor:
        return t.detach().cpu().to_dense().double()  # on the CPU, since MPS has no float64

    gaps = [(exact(a) - exact(b)).abs().max().item() for a, b in zip(left, right) if a.numel()]
    return float(np.max(gaps, initial=0))  # unlike Python's `max`, it keeps a NaN
