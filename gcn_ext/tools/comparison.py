"""Run a model of built-in layers beside its converted copy."""

import contextlib
import copy
import functools
import importlib
import random
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gcn_ext import measure
from gcn_ext.nn.layer import Layer
from gcn_ext.tools.conversion import FUSION, convert, detach_fusion, message_passing_layers


@dataclass(frozen=True)
class Report:
    """What `compare` found. It prints as a small table.

    Attributes:
        max_abs_diff: The largest difference between the two outputs, in eval mode.
        max_grad_diff: The largest difference between their gradients, for the parameters and for
            the inputs that require one, along a random direction of length 1 in the output.
        speedup: `builtin_seconds / seconds`.
        builtin_peak_bytes: The most tensor memory that a step of the built-ins adds.
        peak_bytes: The same for gcn_ext, whose graph is prepared by then.
        builtin_seconds: The median time of a step of the built-ins: forward plus backward, in the
            model's own mode, with no loss and no optimiser.
        seconds: The same for gcn_ext.
        layers: The layers that gained, by their names in `model.named_modules()`.
        share: The fraction of the built-ins' step that those layers take, forward and backward.
            It is timed by running their calls again without the rest of the model.
        fused: Those of `layers` that kept their class, and whose messages were fused.
        unchanged: For each other graph layer, why it ran as before.
    """

    max_abs_diff: float
    max_grad_diff: float
    speedup: float
    builtin_peak_bytes: int
    peak_bytes: int
    builtin_seconds: float
    seconds: float
    layers: tuple[str, ...]
    share: float
    fused: tuple[str, ...] = ()
    unchanged: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = [
            ("", "built-in", "gcn_ext"),
            ("step (ms)", f"{self.builtin_seconds * 1e3:.2f}", f"{self.seconds * 1e3:.2f}"),
            ("peak (MB)", f"{self.builtin_peak_bytes / 1e6:.2f}", f"{self.peak_bytes / 1e6:.2f}"),
            ("layers' share", f"{self.share:.0%}", ""),
            ("speedup", "", f"{self.speedup:.1f}x"),
            ("max_abs_diff", "", f"{self.max_abs_diff:.1e}"),
            ("max_grad_diff", "", f"{self.max_grad_diff:.1e}"),
        ]
        lines = [f"{name:<14}{left:>10}{right:>10}".rstrip() for name, left, right in rows]
        converted = [name for name in self.layers if name not in self.fused]
        groups = [("converted", converted, ""), ("fused", list(self.fused), "")]
        for reason in dict.fromkeys(self.unchanged.values()):
            names = [name for name, found in self.unchanged.items() if found == reason]
            groups.append(("as before", names, f": {reason}"))
        for title, names, reason in groups:
            if listed := ", ".join(name or "the model itself" for name in names):
                lines += textwrap.wrap(
                    f"{title:<14}{listed}{reason}", 80, subsequent_indent=" " * 14
                )
        return "\n".join(lines)

    __repr__ = __str__


Report.__module__ = "gcn_ext"


def compare(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` as it is and converted with `force=True`, and report on both.

    Differences are taken in eval mode. Times and memory are taken in the mode that each module is
    in, so pass the model as you train it. It works on copies, so the model, the arguments and the
    random state stay as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but got {type(model).__name__}.")
    with torch.inference_mode(False), torch.enable_grad(), _random_state_kept():
        if not (replaced := _convert(_copy(model))) and not _keeping_their_class(model):
            raise ValueError(
                "`model` has no built-in layer that `gcn_ext.convert` can convert. Call `compare` "
                "before `convert`, whose warning says why it leaves a layer."
            )
        evaluated = _copy(model)
        evaluated.eval()
        differences = _differences(*_pair(evaluated, args, kwargs))
        builtin, ours = _pair(_copy(model), args, kwargs)
        fused, unchanged = _what_was_fused(ours)
        layers = tuple(name for name, _ in model.named_modules() if name in (*replaced, *fused))
        steps = {"builtin": builtin, "ours": ours}
        if layers:
            steps["layers"] = _layers_alone(builtin, layers)
        # A gain of a tenth shows above the noise only after some tens of steps of each.
        seconds = min(max(100 * measure.once(builtin, builtin.device), 0.5), 5)
        times = measure.race(steps, builtin.device, seconds, rounds=3)
        peaks = [measure.peak_bytes(step, builtin.device) for step in (builtin, ours)]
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
    )


class _Step:
    """Forward plus backward, on its own copy of the arguments. It stores no gradient."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        copied: dict[int, Any] = {}  # reaches the tensors inside a `Data` or any other object
        self.model, self.arguments = model, _copy((args, kwargs), copied)
        self.inputs = [t for t in copied.values() if isinstance(t, Tensor)]
        self.seeds: list[Tensor] = []
        self.device = torch.device("cpu")

    def __call__(self, keep: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """With `keep` the outputs, which a backward pass is free to destroy; and the gradients."""
        args, kwargs = _scoped(self.arguments)
        outputs = _floats(self.model(*args, **kwargs))
        tensors = [*self.model.parameters(), *self.inputs]
        if keep:
            devices = (t.device for t in (*tensors, *outputs) if t.device.type != "cpu")
            self.device = next(devices, self.device)
            if not outputs:
                raise TypeError(
                    "`model` must return floating-point tensors, alone or in a list, tuple or dict."
                )
        kept = [out.detach().clone() for out in outputs if keep]
        live = [out for out in outputs if out.requires_grad]
        sources = [t for t in tensors if t.requires_grad and not nn.parameter.is_lazy(t)]
        if not live or not sources:
            return kept, []
        # A model that samples in training may give another shape at each step.
        if [seed.shape for seed in self.seeds] != [out.shape for out in live]:
            self.seeds = _directions(live)
        grads = torch.autograd.grad(live, sources, self.seeds, retain_graph=True, allow_unused=True)
        if not keep:
            return [], []
        return kept, [torch.zeros_like(t) if g is None else g for t, g in zip(sources, grads)]


def _directions(outputs: list[Tensor]) -> list[Tensor]:
    """Unit vectors with unequal entries, since a plain sum would hide a wrong transpose."""
    generator = torch.Generator("cpu").manual_seed(0)
    drawn = [torch.randn(out.shape, generator=generator, device="cpu") for out in outputs]
    return [(seed / seed.norm()).to(out) for seed, out in zip(drawn, outputs)]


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


def _what_was_fused(step: _Step) -> tuple[tuple[str, ...], dict[str, str]]:
    """The layers whose messages a step fuses, and for each of the others, why it does not."""
    if not (layers := _keeping_their_class(step.model)):
        return (), {}
    with importlib.import_module(FUSION).outcomes() as outcomes:
        step()
    unseen = ["it was not called, or PyG did not call the hooks on its `propagate`"]
    found = {name: outcomes.get(layer, unseen) for name, layer in layers.items()}
    fused = tuple(name for name, reasons in found.items() if None in reasons)
    return fused, {name: reasons[0] for name, reasons in found.items() if name not in fused}


def _pair(model: nn.Module, args: Any, kwargs: Any) -> tuple[_Step, _Step]:
    """The steps of `model` and of a converted copy."""
    detach_fusion(model)  # in case it was converted already
    builtin = _Step(model, args, kwargs)
    builtin(keep=True)  # lazy layers take their shape before they are copied
    converted = _copy(model)
    _convert(converted)
    return builtin, _Step(converted, args, kwargs)


def _differences(builtin: _Step, ours: _Step) -> tuple[float, float]:
    with _random_state_kept():  # some models draw numbers in eval mode too
        expected = builtin(keep=True)
    outputs, gradients = map(_largest_difference, expected, ours(keep=True))
    return outputs, gradients


def _largest_difference(left: list[Tensor], right: list[Tensor]) -> float:
    def exact(t: Tensor) -> Tensor:
        return t.detach().cpu().to_dense().double()  # on the CPU, since MPS has no float64

    gaps = [(exact(a) - exact(b)).abs().max().item() for a, b in zip(left, right) if a.numel()]
    return float(np.max(gaps, initial=0))  # unlike Python's `max`, it keeps a NaN


class _Replay(nn.ModuleList):
    """Makes recorded calls of its layers, each on the inputs that it had."""

    def forward(self, *calls: tuple[int, bool, Any, Any]) -> list[Any]:
        outputs = []
        for index, grad_mode, args, kwargs in calls:
            with torch.set_grad_enabled(grad_mode):
                outputs.append(self[index].forward(*args, **kwargs))
        return outputs


def _layers_alone(step: _Step, names: tuple[str, ...]) -> _Step:
    """The part of `step` that the named layers do.

    Timing them inside the model would take hooks, which can change a layer's route, and a wait for
    the device around each. So a spare copy records their calls, to be timed as a step of their own.
    """
    spare, calls = _copy(step.model), []
    layers = _Replay(spare.get_submodule(name) for name in names)

    def record(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls.append((index, torch.is_grad_enabled(), *_copy((args, kwargs))))
        return forward(*args, **kwargs)

    for index, layer in enumerate(layers):
        layer.forward = functools.partial(record, index, layer.forward)
    _Step(spare, *step.arguments)()
    for layer in layers:
        del layer.forward
    return _Step(layers, calls, {})


def _scoped(value: Any) -> Any:
    """A model may assign to the fields of a `Data` or DGL graph. The next step must not see it."""
    if isinstance(value, (Tensor, nn.Module)):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_scoped, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_scoped, value))
    if isinstance(value, dict):
        scoped = copy.copy(value)
        for key, item in value.items():
            scoped[key] = _scoped(item)
        return scoped
    return value.local_var() if hasattr(value, "local_var") else copy.copy(value)


def _floats(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [t for item in value for t in _floats(item)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() else []


class _Detaching(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` take the tensors that it refuses: sparse ones, and computed ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))


def _copy(value: Any, memo: dict[int, Any] | None = None) -> Any:
    # PyG 2.6 copies its `Linear` by making a new one, which has lost its hooks and its pruning.
    modules = value.modules() if isinstance(value, nn.Module) else []
    linears = [m for m in modules if type(m).__module__ == "torch_geometric.nn.dense.linear"]
    memo = {} if memo is None else memo
    memo.update({id(linear): object.__new__(type(linear)) for linear in linears})
    with _Detaching():
        for linear in linears:
            vars(memo[id(linear)]).update(copy.deepcopy(vars(linear), memo))
        return copy.deepcopy(value, memo)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    """Put back every global generator that a model may draw from."""
    generators: list[tuple[Any, Any]] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        (torch.get_rng_state, torch.set_rng_state),
    ]
    if torch.cuda.is_initialized():
        generators.append((torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all))
    if torch.backends.mps.is_available():
        generators.append((torch.mps.get_rng_state, torch.mps.set_rng_state))
    with contextlib.ExitStack() as stack:
        for read, write in generators:
            stack.callback(write, read())
        yield
