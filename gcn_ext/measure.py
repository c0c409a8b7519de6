"""Time and peak memory of a step, for `compare` and the benchmark."""

import gc
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch

Step = Callable[[], object]

_TURN = 0.02  # seconds
_SLOW = 2.0  # a step this long is not run twice in a turn
_QUEUED = 3  # the fewest steps between two waits for a device


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def _mean(step: Step, device: torch.device, count: int) -> float:
    _wait(device)
    start = time.perf_counter()
    for _ in range(count):
        step()
    _wait(device)
    return (time.perf_counter() - start) / count


def once(step: Step, device: torch.device) -> float:
    """The seconds that one step takes, with the device's queue drained before and after."""
    return _mean(step, device, 1)


def race(
    steps: Mapping[str, Step], device: torch.device, seconds: float, rounds: int
) -> dict[str, float]:
    """Each step's median seconds.

    They take short turns, so a busy moment slows all alike. The order is shuffled, since a step is
    also slowed by what the one before it leaves behind, such as another library's spinning threads.

    On a GPU, several steps run between waits, as in a training loop. A step that reads a value back
    stops the host from running ahead, and draining the queue before each step would hide that cost.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    deadline, draw = time.perf_counter() + seconds, random.Random(0)
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for name, step in draw.sample(list(steps.items()), len(steps)):
            # A turn's first step pays for the caches and memory that the one before it used.
            if (first := once(step, device)) > _SLOW:
                samples[name].append(first)
                continue
            queued = device.type in ("cuda", "mps")
            count = max(_QUEUED, int(_TURN / first)) if queued else 1
            end = time.perf_counter() + _TURN
            while True:
                samples[name].append(_mean(step, device, count))
                if time.perf_counter() > end:
                    break
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most tensor memory that one step holds at once, beyond what was held before it."""
    gc.collect()  # or garbage that is freed during the step would be taken off its peak
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type == "mps":
        return _sampled_peak(step, torch.mps.current_allocated_memory)
    quiet = mock.patch.dict(os.environ, KINETO_LOG_LEVEL="6")  # it would log each start and stop
    with quiet, torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = profile.kineto_results.events()
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(itertools.accumulate(changes, initial=0))


def _sampled_peak(step: Step, allocated: Callable[[], int]) -> int:
    """For a device that keeps no peak. Scratch memory inside one operation is not seen."""
    try:  # nothing public sees the operations of a backward pass
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError as error:
        raise RuntimeError(
            f"Peak memory on MPS cannot be measured with torch {torch.__version__}. Use the CPU."
        ) from error

    class Sampling(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = op(*args, **(kwargs or {}))
            samples.append(allocated())
            return result

    samples = [allocated()]
    with Sampling():
        step()
    return max(samples) - samples[0]
