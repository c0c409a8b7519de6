"""One layer, or a few in a row, beside every peer at its best.

A step is forward plus backward. In a fresh row, building and preparing the graph is inside the
time, for everyone. The floor is the row's dense products alone. Features are random, except in the
rows with Cora's own words, which come as a dense tensor of mostly zeros, and in its whole model.
"""

from functools import partial

import gcn_ext
from gcn_ext import measure
from harness import report, timing
from harness.contenders import BUILTINS, DEFAULT, is_ours
from harness.rows import ROWS, Problem, drawn

SECONDS = 3
BASELINES = report.FASTEST, DEFAULT
QUICK = (
    "Cora, GCN 1433→16",
    "Cora, Chebyshev K=3 16→7",
    "medium, GCN 64→64",
    "medium, Chebyshev K=3 64→64",
    "tolokers, GCN 64→64",
    "fresh PROTEINS, GCN 3→64→64→64",
    "fresh tolokers blocks, GCN 10→64→64→2",
)


def race(row, setting, entered):
    """Race the contenders that `entered` accepts. Returns the result, and their makers of steps."""
    problem = Problem(row, setting.device, setting.dtype)
    makers = {n: partial(problem.step, c) for n, c in row.contenders().items() if entered(n, c)}
    steps = timing.checked(makers, setting, len(problem.samples))  # a compiled peer meets each size
    times = timing.race({**steps, "floor": problem.floor()}, setting)
    floor = report.ms(times.pop("floor"))
    return report.Result(times, {"floor (ms)": floor}), {name: makers[name] for name in steps}


def _measure(row, setting):
    result, makers = race(row, setting, lambda _, entrant: setting.compiled or not entrant.compiled)
    names = [name for name in makers if is_ours(name) or name in BUILTINS.values()]
    first = {name: timing.first_step(makers[name], setting) for name in names}
    peaks = []
    for name in [name for name in ("gcn_ext.pyg", DEFAULT) if name in makers]:
        gcn_ext.clear_cache()
        step = makers[name]()
        peaks.append([measure.peak_bytes(step, setting.device) for _ in ("first", "later")])
    costs = {
        f"first step, {name.split('.')[1]} (ms)": report.pair(first, name, BUILTINS[name])
        for name in result.ours
    }
    for title, sizes in zip(("first step's peak (MB)", "later peak (MB)"), zip(*peaks)):
        costs[title] = " / ".join(f"{size / 1e6:.1f}" for size in sizes)
    return result._replace(costs=costs)


def rows(setting):
    for row in ROWS if setting.draw is None else drawn(setting.draw):
        yield row.name, partial(_measure, row)
