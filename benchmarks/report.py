"""The benchmark's table and chart."""

import platform
from importlib.metadata import version
from statistics import geometric_mean
from typing import NamedTuple

import torch
from contenders import DEFAULT, HAS_DGL, is_ours
from matplotlib.figure import Figure

BUILTINS = {"gcn_ext.pyg": DEFAULT, "gcn_ext.dgl": "DGL"}
OURS = [name for name in BUILTINS if HAS_DGL or name != "gcn_ext.dgl"]


class Result(NamedTuple):
    name: str
    floor: float
    times: dict  # median seconds of a step, by contender
    first: dict  # seconds of a first step on a new graph
    peaks: dict  # peak bytes of a first and of a later step

    @property
    def peer(self):
        return min((name for name in self.times if not is_ours(name)), key=self.times.get)

    def speedup(self, ours, peer=None):
        return self.times[peer or self.peer] / self.times[ours]

    def __str__(self):
        times = ", ".join(f"{name} {_ms(time)}" for name, time in self.times.items())
        gains = " ".join(f"{self.speedup(name):.2f}x" for name in OURS)
        return f"{self.name}: {gains} (ms: floor {_ms(self.floor)}, {times})"


def _ms(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def _markdown(header, lines):
    lines = [header, ["---"] * len(header), *lines]
    return "".join("| " + " | ".join(line) + " |\n" for line in lines)


def setting(device, dtype):
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    threads = f"{cpu}, {torch.get_num_threads()} thread(s)"
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else threads
    packages = ["torch", "torch-geometric", "dgl"][: 2 + HAS_DGL]
    return f"{where}, {dtype}, " + ", ".join(f"{name} {version(name)}" for name in packages)


def table(results, where):
    def means(peer):
        rows = [r for r in results if peer is None or peer in r.times]
        return " and ".join(
            f"{geometric_mean(r.speedup(n, peer) for r in rows):.2f}x" for n in OURS
        )

    worst = min(r.speedup(name) for r in results for name in OURS)
    summary = (
        f"{where}.\n\nGeometric means through {' and '.join(f'`{name}`' for name in OURS)}: "
        f"**{means(None)}** over the fastest peer, and {means(DEFAULT)} over PyG's default. "
        f"The worst row is {worst:.2f}x.\n\n"
    )
    steps = _markdown(
        ["step (ms)", *OURS, "fastest peer", DEFAULT, "floor"],
        [
            [
                r.name,
                *[f"{_ms(r.times[name])} (**{r.speedup(name):.1f}x**)" for name in OURS],
                f"{_ms(r.times[r.peer])}, {r.peer}",
                _ms(r.times[DEFAULT]) if DEFAULT in r.times else "fails",
                _ms(r.floor),
            ]
            for r in results
        ],
    )

    def first(r, ours):
        builtin = r.first.get(BUILTINS[ours])
        return f"{_ms(r.first[ours])} / {_ms(builtin) if builtin else 'fails'}"

    def peak(r, i):
        return " / ".join(f"{r.peaks[n][i] / 1e6:.1f}" for n in (OURS[0], DEFAULT) if n in r.peaks)

    costs = _markdown(
        [
            "ours / built-in",
            *[f"first step, {name.split('.')[1]} (ms)" for name in OURS],
            "first step's peak (MB)",
            "later peak (MB)",
        ],
        [[r.name, *[first(r, name) for name in OURS], peak(r, 0), peak(r, 1)] for r in results],
    )
    return f"{summary}{steps}\n{costs}"


def chart(results, path):
    figure = Figure(figsize=(9, 1 + 0.32 * len(results)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(OURS)
    for i, name in enumerate(OURS):
        places = [row - 0.4 + height * (i + 0.5) for row in range(len(results))]
        bars = axes.barh(places, [r.speedup(name) for r in results], height, label=name)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), [r.name for r in results], fontsize=8)
    axes.set(xlabel="times as fast as the row's fastest peer", ylim=(len(results) - 0.5, -0.5))
    axes.legend()
    figure.savefig(path, dpi=100)
