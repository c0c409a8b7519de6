"""Time and peak memory of a step, for `compare` and the benchmark."""

import gc
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from unittest import mock

import torch

Step = Callable[[], object]

_TURN = 0.02  # seconds
_SLOW = 2.0  # a step this long is not run twice in a turn


def once(step: Step, device: torch.device) -> float:
    """The seconds that one step takes, with the device's queue drained before and after."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    start = time.perf_counter()
    step()
    wait(device)
    return time.perf_counter() - start


def race(
    steps: Mapping[str, Step], device: torch.device, seconds: float, rounds: int
) -> dict[str, float]:
    """Each step's median seconds.

    They take short turns, so a busy moment slows all alike. The order is shuffled, since a step is
    also slowed by what the one before it leaves behind, such as another library's spinning threads.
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
            end = time.perf_counter() + _TURN
            while True:
                samples[name].append(once(step, device))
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
    quiet = mock.patch.dict(os.environ, KINETO_LOG_LEVEL="6")  # it would log each start and stop
    with quiet, torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = profile.kineto_results.events()
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(itertools.accumulate(changes, initial=0))
