"""What every suite does with a row: check that the contenders agree, then race them."""

import random
import statistics
import sys
import time
from collections import deque
from typing import NamedTuple

import torch

import gcn_ext
from gcn_ext import measure
from harness.contenders import is_ours, needs_dgl

TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-4, torch.bfloat16: 5e-2}
SLOW = 0.15  # seconds


class Setting(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    seconds: float
    compiled: bool
    dgl: bool
    draw: int | None

    def put(self, tensor):
        """A copy on the device, which has the run's dtype if it holds floats."""
        dtype = self.dtype if tensor.is_floating_point() else None
        return tensor.to(self.device, dtype, copy=True)


class NoPeerError(Exception):
    """No built-in can run the row, so there is nothing to compare with."""


class Fed:
    """A step that takes a new batch every time, from a stock that is made outside the time."""

    def __init__(self, step, batches):
        self.step, self.batches, self.stock, self.size = step, batches, deque(), 4

    def restock(self):
        self.size *= 1 if self.stock else 2
        self.stock.extend(next(self.batches) for _ in range(self.size - len(self.stock)))
        return self

    def __call__(self):
        return self.step(*(self.stock.popleft() if self.stock else next(self.batches)))


def passes(forward, sources, arrange=lambda out: out):
    """A step of forward and backward, or with no `sources`, of inference.

    `arrange` views the output in the layout in which the row's contenders are compared.
    """
    grad = None

    def step(*inputs):
        nonlocal grad
        with torch.set_grad_enabled(bool(sources)):
            out = forward(*inputs)
        if sources:
            grad = torch.randn_like(out) if grad is None else grad
            torch.autograd.grad(out, sources, grad, allow_unused=True)
        return arrange(out)

    return step


def checked(makers, setting, warm=1):
    """The warmed steps of those contenders that can run, once their first outputs agree.

    `makers` maps each name to a function that returns a new step. One of ours comes first.
    """
    torch.compiler.reset()
    steps, expected = {}, None
    for name, make in makers.items():
        if needs_dgl(name) and not setting.dgl:
            continue
        try:
            step = make()
            random.seed(0)  # a step may sample, and PyG's negative sampling uses both
            torch.manual_seed(0)
            out = step().detach().cpu().double()
            for _ in range(warm):
                step()
        except Exception as error:
            if is_ours(name):
                raise
            reason = repr(error)[:150]
            print(f"  {name} cannot run this row: {reason}", file=sys.stderr)
            continue
        expected = out if expected is None else expected
        gap = (out - expected).norm() / expected.norm().clamp(min=1e-30)
        if not gap < TOLERANCES[setting.dtype]:
            if setting.dtype != torch.bfloat16 or is_ours(name):
                raise AssertionError(f"{name} differs from {next(iter(steps))} by {gap:.1e}")
            print(f"  {name} is off by {gap:.1e}, and is timed all the same", file=sys.stderr)
        steps[name] = step
    if all(map(is_ours, steps)):
        raise NoPeerError
    return steps


def race(steps, setting, rounds=7):
    """Each step's median seconds. Steps that are fed are restocked between rounds."""
    if not (fed := [step for step in steps.values() if isinstance(step, Fed)]):
        return measure.race(steps, setting.device, setting.seconds, rounds=rounds)
    kept, deadline, draw = [], time.perf_counter() + setting.seconds, random.Random(0)
    while len(kept) < rounds or time.perf_counter() < deadline:
        for step in fed:
            step.restock()
        order = dict(draw.sample(list(steps.items()), len(steps)))
        times = measure.race(order, setting.device, 0, rounds=1)
        if all(step.stock for step in fed):  # or else a batch was made inside the time
            kept.append(times)
    return {name: statistics.median(times[name] for times in kept) for name in steps}


def once(step, setting):
    return measure.once(step.restock() if isinstance(step, Fed) else step, setting.device)


def first_step(make, setting):
    """The median seconds of a first step, which has the graph to prepare."""
    return statistics.median(once(make(), setting) for _ in range(3))


def brief_race(makers, setting):
    """For suites of many rows. A peer that is far behind takes no turns, to save time."""
    gcn_ext.clear_cache()
    steps = checked(makers, setting, warm=0)
    warm = {name: once(step, setting) for name, step in steps.items()}
    limit = max(SLOW, *[3 * warm[name] for name in steps if is_ours(name)])
    slow = [name for name in steps if warm[name] > limit]
    times = {name: min(warm[name], once(steps.pop(name), setting)) for name in slow}
    return race(steps, setting, rounds=3) | times
