"""Draw the manual's pictures with the layers themselves: `python docs/figures.py`."""

from pathlib import Path

import networkx
import torch
from matplotlib.figure import Figure

from gcn_ext.core.conventions import VARIANTS
from gcn_ext.pyg import ChebConv, GCNConv

HERE = Path(__file__).parent
torch.set_grad_enabled(False)


def edges_of(graph):
    return torch.tensor(list(graph.to_directed().edges)).T


def variants():
    graph = networkx.Graph([(0, 1), (0, 2), (0, 3), (1, 2), (3, 4), (4, 5)])
    places = {0: (0, 0), 1: (-1, 0.7), 2: (-1, -0.7), 3: (1, 0), 4: (1.7, 0.7), 5: (1.7, -0.7)}
    x = torch.tensor([[1.0], [0], [0], [1], [1], [1]])
    signals = {"input x": x}
    for name in VARIANTS:
        layer = GCNConv(1, 1, variant=name, weight_initializer=torch.nn.init.ones_)
        signals[name] = layer(x, edges_of(graph))
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    for axes, (name, signal) in zip(figure.subplots(2, 5).flat, signals.items()):
        values = signal.flatten().tolist()
        labels = {i: f"{round(value, 2) + 0:g}" for i, value in enumerate(values)}
        colours = {"node_color": values, "cmap": "RdBu_r", "vmin": -4, "vmax": 4, "edgecolors": "k"}
        networkx.draw(graph, places, axes, labels=labels, node_size=900, font_size=9, **colours)
        axes.set(title=name, xlim=(-1.5, 2.2), ylim=(-1.1, 1.1))
    figure.savefig(HERE / "variants.png", dpi=90)


def response():
    """On a ring, each cosine is an eigenvector, so filtering one shows the filter's response."""
    n, cutoff = 200, 0.7
    angles = torch.arange(n // 2 + 1) * 2 * torch.pi / n
    waves = (angles[:, None] * torch.arange(n)).cos().unsqueeze(-1)
    eigenvalues, edge = 1 - angles.cos(), torch.tensor(cutoff - 1).acos()
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(eigenvalues, eigenvalues < cutoff, "k:", label="wanted: a low pass")
    for terms in 2, 4, 12:
        layer = ChebConv(1, 1, terms, variant="laplacian_sym")
        for k, lin in enumerate(layer.lins):  # the Chebyshev series of a step
            lin.weight.fill_(-2 * (k * edge).sin() / (k * torch.pi) if k else 1 - edge / torch.pi)
        gains = layer(waves, edges_of(networkx.cycle_graph(n)))[:, 0, 0]
        axes.plot(eigenvalues, gains, label=f"K = {terms}")
    axes.set(xlabel="eigenvalue of L (smooth signals on the left)", ylabel="gain")
    axes.legend()
    figure.savefig(HERE / "response.png", dpi=90)


if __name__ == "__main__":
    variants()
    response()
