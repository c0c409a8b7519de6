"""Steps of a model, and of parts of it, that leave the caller's model and arguments alone."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Method = str | None  # the name of a module's method, to call in place of the module itself


class Step:
    """Forward plus backward, on its own copy of the arguments. It stores no gradient."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any, method: Method = None) -> None:
        copied: dict[int, Any] = {}  # reaches the tensors inside a `Data` or any other object
        self.model, self.arguments = model, copy_of((args, kwargs), copied)
        self.inputs = [t for t in copied.values() if isinstance(t, Tensor)]
        self.method = method
        self.seeds: list[Tensor] = []
        self.device = torch.device("cpu")

    def __call__(self, keep: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """With `keep` the outputs, which a backward pass is free to destroy; and the gradients."""
        args, kwargs = _scoped(self.arguments)
        run = self.model if self.method is None else getattr(self.model, self.method)
        outputs = _floats(run(*args, **kwargs))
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


class _Replay(nn.ModuleList):
    """Makes recorded calls of its layers, each on the inputs that it had."""

    def forward(self, *calls: tuple[int, bool, Any, Any]) -> list[Any]:
        outputs = []
        for index, grad_mode, args, kwargs in calls:
            with torch.set_grad_enabled(grad_mode):
                outputs.append(self[index].forward(*args, **kwargs))
        return outputs


def layers_alone(step: Step, names: tuple[str, ...]) -> Step:
    """The part of `step` that the named layers do.

    Timing them inside the model would take hooks, which can change a layer's route, and a wait for
    the device around each. So a spare copy records their calls, to be timed as a step of their own.
    """
    spare, calls = copy_of(step.model), []
    layers = _Replay(spare.get_submodule(name) for name in names)

    def record(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls.append((index, torch.is_grad_enabled(), *copy_of((args, kwargs))))
        return forward(*args, **kwargs)

    for index, layer in enumerate(layers):
        layer.forward = functools.partial(record, index, layer.forward)
    Step(spare, step.arguments[0], step.arguments[1], step.method)()
    for layer in layers:
        del layer.forward
    return Step(layers, calls, {})


class _Dropouts(torch.overrides.TorchFunctionMode):
    """Records each call of `F.dropout` that draws numbers, which `nn.Dropout` makes too."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, float]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            self.calls.append((copy_of(args[0]), kwargs["p"]))
        return func(*args, **(kwargs or {}))


class _DropoutReplay(nn.Module):
    def forward(self, *calls: tuple[Tensor, float]) -> list[Tensor]:
        return [F.dropout(x, p) for x, p in calls]


def dropout_alone(step: Step) -> tuple[Step, int, int]:
    """The part of `step` that dropout does, and how many calls come from modules and otherwise."""
    spare, from_modules = copy_of(step.model), []
    for module in spare.modules():
        if type(module) is nn.Dropout and module.training and module.p:
            module.register_forward_pre_hook(lambda *_: from_modules.append(1))
    (args, kwargs), recorder = step.arguments, _Dropouts()
    spare_step = Step(spare, args, kwargs, step.method)
    with recorder:
        spare_step()
    replay = Step(_DropoutReplay(), recorder.calls, {})
    return replay, len(from_modules), len(recorder.calls) - len(from_modules)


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


def copy_of(value: Any, memo: dict[int, Any] | None = None) -> Any:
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
def random_state_kept() -> Iterator[None]:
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
