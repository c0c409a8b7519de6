"""Checks on a GPU, where each answer that Python reads makes the host wait."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class DeferredChecks:
    """Checks that are assumed to pass, and are then all read with one wait.

    If one fails, the caller does the work again without deferring, and so finds out which.
    """

    def __init__(self) -> None:
        self.flags: list[Tensor] = []  # each is true if its check fails
        self.if_passed: list[Callable[[], None]] = []  # such as caching what was made meanwhile

    def passed(self) -> bool:
        if any_fails(self.flags):
            return False
        for action in self.if_passed:
            action()
        return True


def any_fails(flags: Sequence[Tensor], deferred: DeferredChecks | None = None) -> bool:
    """Whether any of the `flags` is true. With `deferred`, assume not, and read them later."""
    if deferred is not None:
        deferred.flags += flags
        return False
    return bool(flags) and bool(flags[0] if len(flags) == 1 else torch.stack(list(flags)).any())
