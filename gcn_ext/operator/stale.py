"""Refuse a gradient for learnable values that have changed since an operator copied them."""

import itertools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from gcn_ext.graph.edges import Edges
from gcn_ext.runtime.autograd import hooks_saved_tensors
from gcn_ext.runtime.mode import find_mode
from gcn_ext.runtime.private import count_writes


def refuse_changes(
    name: str, source: Tensor, copy: Tensor, edges: Edges, read: Callable[[Tensor], Tensor]
) -> None:
    """Make a backward pass through `copy`, which is `read(source)`, raise if `source` has changed.

    A loss that is kept for logging keeps the hook, so the hook refers to everything weakly.
    """
    if not copy.requires_grad:
        return
    writes, passes = count_writes(source), itertools.count()
    hooked = hooks_saved_tensors()  # torch then allows writes before the first backward pass
    source_ref, copy_ref = weakref.ref(source), weakref.ref(copy)

    def has_changed(now: Tensor | None, before: Tensor | None) -> bool:
        is_first = not next(passes)
        if now is None or (is_first and hooked):
            return False
        if count_writes(now) != writes:
            return True
        # A fused optimiser's writes are not counted, so the values are compared. That makes a GPU
        # wait, so it is left out of the first backward pass, which comes before any step.
        if is_first or before is None or not find_mode(before.device).readable:
            return False
        return not torch.equal(read(now).detach().flatten().to(before), before.detach().flatten())

    def check(_: Tensor) -> None:
        if has_changed(source_ref(), copy_ref()):
            raise RuntimeError(
                f"This operator was made from {name} that have since been changed in place, as by "
                "an optimiser, and it still has the old values. Hold the `Graph`, and call "
                "`operator()` or `scaled_laplacian()` at each step."
            )

    copy.register_hook(unserializable_hook(edges.on_all_ranks(check)))
