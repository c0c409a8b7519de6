"""Refuse a gradient for learnable values that have changed since an operator copied them."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from gcn_ext import modes
from gcn_ext.kernels import forms
from gcn_ext.kernels.pattern import Pattern


def refuse_changes(name: str, source: Tensor, copy: Any, edges: Pattern, reader: str = "") -> None:
    """Make a backward pass through `copy` raise if `source` has been changed in place.

    A loss that is kept keeps the hook, so that holds no tensor.
    """
    if not copy.requires_grad:
        return
    version, passes, shard = _writes(source), itertools.count(), None if edges.local else edges
    hooked = modes.saving_hooked()  # torch then allows writes before the first backward pass
    references = weakref.ref(source), weakref.ref(copy)

    def changed(now: Any, before: Any) -> bool:
        first = not next(passes)
        if now is None or (first and hooked):
            return False
        if _writes(now) != version:
            return True
        # A fused optimiser leaves the version as it is. Comparing makes a GPU wait, so the first
        # backward pass, which comes before any step, is spared that.
        if first or before is None or not modes.readable(before):
            return False
        if now.layout != torch.strided:
            now = forms.read_sparse(now, name)[2]
        elif reader == "dgl" and now.ndim > 1:
            now = now.movedim(0, -2)
        return not torch.equal(now.detach().flatten().to(before), before.detach().flatten())

    def check(_: Tensor) -> None:
        if changed(*[reference() for reference in references]):
            error = RuntimeError(
                f"This operator was made from {name} that have since been changed in place, as by "
                "an optimiser, and it still has the old values. Hold the `Graph`, and call "
                "`operator()` or `scaled_laplacian()` at each step."
            )
            if shard is not None:
                shard.fail(error)
            raise error
        if shard is not None:
            shard.meet()

    copy.register_hook(unserializable_hook(check))


def _writes(tensor: Tensor) -> int | None:
    return getattr(tensor, "_version", None)
