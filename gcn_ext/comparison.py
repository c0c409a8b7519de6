"""Run a model of built-in layers beside its converted copy."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from gcn_ext import measure
from gcn_ext.conversion import convert, replacements
from gcn_ext.core import checks


@dataclass(frozen=True)
class Report:
    """What `compare` found. It prints as a small table.

    Attributes:
        max_abs_diff: The largest difference between the two outputs.
        max_grad_diff: The largest difference between their gradients, for the parameters and for
            the inputs that require one, along a random direction of length 1 in the output.
        speedup: `builtin_seconds / seconds`.
        builtin_peak_bytes: The most tensor memory that a step of the built-ins adds.
        peak_bytes: The same for gcn_ext, whose graph is prepared by then.
        builtin_seconds: The median time of a step of the built-ins: forward plus backward.
        seconds: The same for gcn_ext.
    """

    max_abs_diff: float
    max_grad_diff: float
    speedup: float
    builtin_peak_bytes: int
    peak_bytes: int
    builtin_seconds: float
    seconds: float

    def __str__(self) -> str:
        rows = [
            ("", "built-in", "gcn_ext"),
            ("step (ms)", f"{self.builtin_seconds * 1e3:.2f}", f"{self.seconds * 1e3:.2f}"),
            ("peak (MB)", f"{self.builtin_peak_bytes / 1e6:.2f}", f"{self.peak_bytes / 1e6:.2f}"),
            ("speedup", "", f"{self.speedup:.1f}x"),
            ("max_abs_diff", "", f"{self.max_abs_diff:.1e}"),
            ("max_grad_diff", "", f"{self.max_grad_diff:.1e}"),
        ]
        return "\n".join(f"{name:<14}{left:>10}{right:>10}" for name, left, right in rows)

    __repr__ = __str__


def compare(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` as it is and converted, in eval mode, and report on both.

    It works on copies, so the model, the arguments and the random state stay as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but got {checks.describe(model)}.")
    if not any(type(layer) in replacements() for layer in model.modules()):
        raise ValueError(
            "`model` has no built-in GCNConv, ChebConv or GraphConv to compare with. Call "
            "`compare` before `convert`."
        )
    tensors = [
        t for t in (*model.parameters(), *tree_flatten((args, kwargs))[0]) if isinstance(t, Tensor)
    ]
    device = tensors[0].device if tensors else torch.device("cpu")
    devices = [device] if device.type == "cuda" else []
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices):
        builtin = _Step(_copy(model).eval(), args, kwargs)
        builtin()  # lazy layers take their shape before they are copied
        steps = {"builtin": builtin, "ours": _Step(convert(_copy(builtin.model)), args, kwargs)}
        with torch.random.fork_rng(devices):
            expected = builtin(keep=True)
        found = steps["ours"](keep=True)
        differences = [_largest_difference(a, b) for a, b in zip(expected, found)]
        seconds = measure.race(steps, device, seconds=0.4, rounds=3)
        peaks = [measure.peak_bytes(step, device) for step in steps.values()]
    speedup = seconds["builtin"] / seconds["ours"]
    return Report(differences[0], differences[1], speedup, peaks[0], peaks[1], *seconds.values())


class _Step:
    """Forward plus backward, on its own copy of the arguments. It stores no gradient."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self.model, (self.arguments, self.shape) = model, tree_flatten(_copy((args, kwargs)))
        self.seeds: list[Tensor] = []

    def __call__(self, keep: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """The gradients and, with `keep`, the outputs, which a backward pass is free to destroy."""
        args, kwargs = tree_unflatten([_scoped(value) for value in self.arguments], self.shape)
        outputs = _floats(self.model(*args, **kwargs))
        kept = [out.detach().clone() for out in outputs if keep]
        if not outputs:
            raise TypeError(
                "`model` must return floating-point tensors, alone or in a list, tuple or dict."
            )
        live = [out for out in outputs if out.requires_grad]
        sources = [
            t for t in (*self.model.parameters(), *_floats(self.arguments)) if t.requires_grad
        ]
        sources = [t for t in sources if not nn.parameter.is_lazy(t)]
        if not live or not sources:
            return kept, []
        if not self.seeds:  # unequal entries, since a plain sum would hide a wrong transpose
            generator = torch.Generator().manual_seed(0)
            drawn = [torch.randn(out.shape, generator=generator) for out in live]
            self.seeds = [(seed / seed.norm()).to(out) for seed, out in zip(drawn, live)]
        grads = torch.autograd.grad(live, sources, self.seeds, retain_graph=True, allow_unused=True)
        return kept, [torch.zeros_like(t) if g is None else g for t, g in zip(sources, grads)]


def _scoped(value: Any) -> Any:
    """A model may assign to the fields of a `Data` or DGL graph. The next step must not see it."""
    if isinstance(value, Tensor):
        return value
    return value.local_var() if hasattr(value, "local_var") else copy.copy(value)


def _floats(tree: Any) -> list[Tensor]:
    return [t for t in tree_flatten(tree)[0] if isinstance(t, Tensor) and t.is_floating_point()]


class _Detaching(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` take the tensors that it refuses: sparse ones, and computed ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))


def _copy(value: Any) -> Any:
    with _Detaching():
        return copy.deepcopy(value)


def _largest_difference(left: list[Tensor], right: list[Tensor]) -> float:
    gaps = [
        (a.detach().to_dense().double() - b.detach().to_dense()).abs() for a, b in zip(left, right)
    ]
    return torch.tensor([0.0, *[gap.max().item() for gap in gaps if gap.numel()]]).max().item()
