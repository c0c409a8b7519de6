"""Load a layer's `state_dict` into its twin in the other adapter, if the two are one function.

A layer records the options that decide its function in the `state_dict`'s metadata. Later releases
compare those strings with their own, so their spelling must stay as it is.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gcn_ext.nn.drop_in import AnyLayer
from gcn_ext.runtime.mode import find_mode

# For each layout that differs from its twin's, a key of its own and the twin's for the same weight.
_KEYS = {
    "pyg gcn": ("lin.weight", "weight"),
    "dgl gcn": ("weight", "lin.weight"),
    "pyg cheb": ("lins.0.weight", "linear.weight"),
    "dgl cheb": ("linear.weight", "lins.0.weight"),
}
# The activations that are compared, and their settings. A function stands for its module.
_NAMES = "ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Softplus Softsign Sigmoid Tanh"
_ACTIVATIONS = {name.lower(): getattr(nn, name) for name in _NAMES.split()}
_SETTINGS = "negative_slope", "alpha", "approximate", "beta", "threshold"


def record(layer: AnyLayer) -> dict[str, str]:
    """The adapter and the options of `layer`, in one spelling. An unknown value is left out."""
    is_graph_conv = layer._stored_as == "dgl gcn"
    activation = layer._activation if is_graph_conv else getattr(layer, "activation", None)
    found = {
        "gcn_ext": layer._stored_as.split()[0],
        "variant": repr(layer.variant),
        "activation": _spell_activation(activation),
        "lambda_max": layer._takes_lambda and _spell_lambda(layer.lambda_max, layer.variant),
    }
    return {name: value for name, value in found.items() if value}


def _spell_activation(value: object) -> str | None:
    if not value or type(value) is nn.Identity:
        return "None"
    name = getattr(value, "__name__", "")
    if any(value is getattr(home, name, None) for home in (torch, nn.functional, Tensor)):
        value = _ACTIVATIONS.get(name.replace("_", ""), object)()
    if type(value) not in _ACTIVATIONS.values():
        return None
    settings = {name: getattr(value, name) for name in _SETTINGS if hasattr(value, name)}
    listed = [f"{k}={v!r}" if isinstance(v, str) else f"{k}={v:g}" for k, v in settings.items()]
    return f"torch.nn.{type(value).__name__}({', '.join(listed)})"


def _spell_lambda(value: object, variant: str | None) -> str | None:
    if isinstance(value, nn.Parameter):  # its value is among the checkpoint's tensors
        return "torch.nn.Parameter(...)"
    if value is None and variant in ("laplacian_sym", "laplacian_rw"):
        value = 2
    if value is None or isinstance(value, str):
        return repr(value)
    if isinstance(value, Tensor) and not find_mode(value.device).readable:
        return None
    rounded = torch.as_tensor(value, dtype=torch.float32, device="cpu")
    numbers = [f"{number:g}" for number in rounded.flatten().tolist()]
    return numbers[0] if len(set(numbers)) == 1 else f"[{', '.join(numbers)}]"


def accept(layer: AnyLayer, state: dict[str, Tensor], prefix: str, saved: dict[str, str]) -> None:
    """If `state` holds the twin of `layer`, refuse it or translate it. `saved` is its metadata."""
    if not _is_twins(layer, state, prefix, saved.get("gcn_ext")):
        return
    ours = record(layer)
    shared = [name for name in ours if name in saved and name != "gcn_ext"]
    differing = [name for name in shared if ours[name] != saved[name]]
    if saved.get("variant") == "None":
        problem = (
            "was saved with `variant=None`, which follows that framework's own conventions. Give "
            "both layers the same `variant`, and save it again."
        )
    elif differing:
        theirs, mine = (
            " and ".join(f"`{name}={side[name]}`" for name in differing) for side in (saved, ours)
        )
        problem = (
            f"was saved with {theirs}, but this layer has {mine}, so the answers would change. "
            f"Construct it with {theirs}."
        )
    elif layer.variant is None:
        problem = (
            "needs a `variant`, since the two frameworks' own conventions differ. Construct this "
            "layer with the one that the weights were trained for."
        )
    else:
        return _translate(layer, state, prefix)
    label = f"{prefix[:-1] or 'the model'} ({type(layer).__name__})"
    raise RuntimeError(f"Cannot load {label}: the other framework's checkpoint {problem}")


def _is_twins(layer: AnyLayer, state: dict[str, Tensor], prefix: str, adapter: str | None) -> bool:
    if adapter is not None:
        has_entries = any(key.startswith(prefix) for key in state)
        return has_entries and not layer._stored_as.startswith(adapter)
    if layer._stored_as not in _KEYS:
        return False
    own, other = _KEYS[layer._stored_as]
    is_subclass_member = hasattr(layer, other.split(".")[0])
    return prefix + other in state and prefix + own not in state and not is_subclass_member


def _translate(layer: AnyLayer, state: dict[str, Tensor], prefix: str) -> None:
    """Rewrite the twin's entries under `prefix` as this layer's. Any other is left for torch."""
    form = layer._stored_as

    def move(old: str, new: str, change: Callable[[Tensor], Tensor] = lambda value: value) -> None:
        if prefix + old in state and prefix + new not in state:
            state[prefix + new] = change(state.pop(prefix + old))

    if form in ("pyg gcn", "dgl gcn"):
        step = 1 if form == "pyg gcn" else -1
        old, new = ("weight", "lin.weight")[::step]
        move(old, new, lambda weight: weight.t().contiguous())
        old, new = ("_activation.", "activation.")[::step]
        for name in [key[len(prefix + old) :] for key in state if key.startswith(prefix + old)]:
            move(old + name, new + name)
    elif form == "pyg cheb" and prefix + "linear.weight" in state:
        move("linear.bias", "bias")
        for k, part in enumerate(
            state.pop(prefix + "linear.weight").tensor_split(len(layer.lins), 1)
        ):
            state[f"{prefix}lins.{k}.weight"] = part.contiguous()
    elif form == "dgl cheb" and prefix + "lins.0.weight" in state:
        move("bias", "linear.bias")
        parts: list[Tensor] = []
        while (key := f"{prefix}lins.{len(parts)}.weight") in state:
            parts.append(state.pop(key))
        state[prefix + "linear.weight"] = torch.cat(parts, 1)
