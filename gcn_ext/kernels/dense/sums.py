"""Sums of scaled features, in as few passes and new buffers as torch allows."""

from collections.abc import Iterable

from torch import Tensor

from gcn_ext.core.protocols import Scalar, Term


def add_terms(out: Tensor, a: Scalar, terms: Iterable[Term], in_place: bool) -> Tensor:
    """a·out + Σ b·y over the terms (b, y), in at least float32. `in_place` writes over `out`."""
    if isinstance(a, Tensor):
        out, a = out * a, 1.0
    # A write to an empty view would drop it from a second backward pass. A rank that owns no nodes
    # would then miss the exchanges that the other ranks make in that pass.
    in_place = in_place and out.numel() > 0
    for b, y in terms:
        if y is None or (isinstance(b, float) and not b):
            continue
        if out.itemsize < 4:
            out = out.float()
        if not in_place:
            out = (out if a == 1 else a * out) + (y if isinstance(b, float) and b == 1 else b * y)
        elif isinstance(b, Tensor):
            out = (out if a == 1 else out.mul_(a)).addcmul_(b, y)
        elif a == 1:
            out = out.add_(y, alpha=b)
        elif abs(a + b - 1) < 1e-15 and y.dtype == out.dtype:
            out = out.lerp_(y, b)
        else:
            out = out.mul_(a).add_(y, alpha=b)
        a = 1.0
    return out if a == 1 else out.mul_(a) if in_place else out * a
