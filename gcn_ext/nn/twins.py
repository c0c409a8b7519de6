"""Load a layer's `state_dict` into its twin in the other adapter, which lays it out differently."""

from collections.abc import Callable
from typing import Any

import torch


def translate(state: dict[str, Any], prefix: str, form: str, terms: Callable[[], int]) -> None:
    """Rewrite the twin's entries under `prefix` in `form`. Any other entry is left for torch."""

    def move(old: str, new: str, change: Callable[[Any], Any] = lambda value: value) -> None:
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
        for k, part in enumerate(state.pop(prefix + "linear.weight").tensor_split(terms(), 1)):
            state[f"{prefix}lins.{k}.weight"] = part.contiguous()
    elif form == "dgl cheb" and prefix + "lins.0.weight" in state:
        move("bias", "linear.bias")
        parts: list[Any] = []
        while (key := f"{prefix}lins.{len(parts)}.weight") in state:
            parts.append(state.pop(key))
        state[prefix + "linear.weight"] = torch.cat(parts, 1)
