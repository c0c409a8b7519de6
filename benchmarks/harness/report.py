"""A suite's progress lines, tables and chart."""

import platform
from importlib.metadata import version
from statistics import geometric_mean
from typing import NamedTuple

import torch

from harness import data
from harness.contenders import BUILTINS, DENSE, is_ours

FASTEST, REPLACED = "the fastest peer", "the built-in"


class Result(NamedTuple):
    times: dict  # median seconds of a step, by contender
    notes: dict  # further cells of the row, by column
    costs: dict | None = None  # its cells in a second table, each as "ours / built-in"

    @property
    def ours(self):
        return [name for name in BUILTINS if name in self.times]

    def peer(self, ours, baseline):
        """The contender that `baseline` stands for in this row, or None if it did not run."""
        if baseline == FASTEST:
            return min((name for name in self.times if not is_ours(name)), key=self.times.get)
        names = (BUILTINS[ours], DENSE[ours]) if baseline == REPLACED else (baseline,)
        return next((name for name in names if name in self.times), None)

    def speedup(self, ours, baseline):
        peer = self.peer(ours, baseline)
        return self.times[peer] / self.times[ours] if peer and ours in self.times else None


def ms(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def pair(times, *names):
    return " / ".join(ms(times[name]) if name in times else "fails" for name in names)


def _ratio(value):
    return f"{value:.2f}x" if value else "–"


def progress(name, result, baseline):
    gains = " ".join(_ratio(result.speedup(ours, baseline)) for ours in result.ours)
    times = ", ".join(f"{contender} {ms(time)}" for contender, time in result.times.items())
    notes = "".join(f"; {title} {note}" for title, note in result.notes.items())
    return f"{name}: {gains} (ms: {times}{notes})"


def _markdown(corner, rows):
    """`rows` maps each row's name to its cells by column."""
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    lines = [[corner, *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *[cells.get(c, "–") for c in columns]] for name, cells in rows.items()]
    return "".join("| " + " | ".join(line) + " |\n" for line in lines)


def _where(setting):
    device = setting.device
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    where = f"{cpu}, {torch.get_num_threads()} thread(s)"
    if device.type != "cpu":
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    packages = ["torch", "torch-geometric", "dgl"][: 2 + setting.dgl]
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    text = f"{where}, {str(setting.dtype).removeprefix('torch.')}, {versions}."
    if not setting.dgl:
        text += " DGL is left out: it is not installed, or cannot use this device."
    if not data.ROOT:
        text += (
            " GCN_EXT_DATA is not set, so generated graphs and features of the same sizes stand in"
            " for every named data set."
        )
    return text


def _summary(results, baselines):
    rows = {}
    for baseline in baselines:
        gains = {
            (name, ours): gain
            for name, result in results.items()
            for ours in result.ours
            if (gain := result.speedup(ours, baseline))
        }
        if not gains:
            continue
        cells = {"geometric mean": f"**{_ratio(geometric_mean(gains.values()))}**"}
        for ours in BUILTINS:
            if found := [gain for key, gain in gains.items() if key[1] == ours]:
                cells[f"through {ours}"] = _ratio(geometric_mean(found))
        for title, pick in ("worst row", min), ("best row", max):
            name, ours = key = pick(gains, key=gains.get)
            cells[title] = f"{_ratio(gains[key])}: {name} ({ours})"
        rows[baseline] = cells
    return _markdown("over", rows)


def _cells(result, baselines, columns):
    cells = {}
    for title, ours in columns:
        gains = [_ratio(result.speedup(ours, baseline)) for baseline in baselines]
        gains[0] = f"**{gains[0]}**"
        cells[title] = f"{ms(result.times[ours])} ({', '.join(gains)})"
    for baseline in baselines:
        peers = dict.fromkeys(filter(None, (result.peer(o, baseline) for o in result.ours)))
        if peers:
            named = f", {next(iter(peers))}" if baseline == FASTEST else ""
            cells[baseline] = pair(result.times, *peers) + named
    return cells | result.notes


def table(results, baselines, setting):
    def columns(result):
        return [("converted" if baselines == (REPLACED,) else o, o) for o in result.ours]

    steps = {name: _cells(r, baselines, columns(r)) for name, r in results.items()}
    parts = [
        f"{_where(setting)}\n",
        _summary(results, baselines),
        f"In brackets: times as fast as {', and as '.join(baselines)}.\n",
        _markdown("step (ms)", steps),
    ]
    if costs := {name: result.costs for name, result in results.items() if result.costs}:
        parts.append(_markdown("ours / built-in", costs))
    return "\n".join(parts)


def chart(results, baseline, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return
    figure = Figure(figsize=(9, 1 + 0.32 * len(results)), layout="constrained")
    axes = figure.subplots()
    for ours in BUILTINS:
        bars = [
            (row - 0.4 + 0.8 * (r.ours.index(ours) + 0.5) / len(r.ours), gain, 0.8 / len(r.ours))
            for row, r in enumerate(results.values())
            if (gain := r.speedup(ours, baseline))
        ]
        if bars:
            axes.bar_label(axes.barh(*zip(*bars), label=ours), fmt="%.1f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), list(results), fontsize=8)
    axes.set(xlabel=f"times as fast as {baseline}", ylim=(len(results) - 0.5, -0.5))
    axes.legend()
    figure.savefig(path, dpi=100)
