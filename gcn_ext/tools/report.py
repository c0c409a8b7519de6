"""What `compare` returns."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field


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
        dropout_share: The fraction of the built-ins' step that torch's dropout takes.
        dropout_advice: How to speed that up, if it takes a fifth or more on a CPU.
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
    dropout_share: float = 0.0
    dropout_advice: str = ""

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
        if self.dropout_advice:
            advice = f"{'dropout':<14}{self.dropout_share:.0%} of the step. {self.dropout_advice}"
            lines += textwrap.wrap(advice, 80, subsequent_indent=" " * 14)
        return "\n".join(lines)

    __repr__ = __str__


Report.__module__ = "gcn_ext"
