"""Checks on a GPU, where each answer that Python reads makes the host wait."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# A check is two tensors that must be equal, such as ids and the same ids clamped to their range.
Check = tuple[Tensor, Tensor]


class DeferredChecks:
    """Checks that are assumed to pass, and are then all read with one wait.

    If one fails, the caller does the work again without deferring, and so finds out which.
    """

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.if_passed: list[Callable[[], None]] = []  # such as caching what was made meanwhile

    def passed(self) -> bool:
        if not all_equal(self.checks):
            return False
        for action in self.if_passed:
            action()
        return True


def all_equal(checks: Sequence[Check], deferred: DeferredChecks | None = None) -> bool:
    """Whether all `checks` pass. With `deferred`, assume so, and read them later."""
    if len(checks) == 1 and deferred is None:
        return torch.equal(*checks[0])
    if any(a.shape != b.shape for a, b in checks):
        return False
    if deferred is not None:
        deferred.checks += checks
        return True
    return not checks or not any_unequal(checks)


def any_unequal(checks: Sequence[Check]) -> Tensor:
    """Whether one of `checks` fails, as a tensor that has not been read yet."""
    return torch.cat([(a != b).flatten() for a, b in checks]).any()
