"""Classify a graph's nodes with gcn_ext's layers, beside the framework's built-in ones.

    python examples/node_classification.py
    python examples/node_classification.py --dataset Cora --variant all --plot cora.png

The recipe is Kipf and Welling's. Test accuracy is taken at the epoch of least validation loss.
"""

import itertools
import statistics
import sys
import warnings
from typing import NamedTuple

import common
import data
import torch
import torch.nn.functional as F

from gcn_ext import measure

LAPLACIANS = ["laplacian_sym", "laplacian_rw", "laplacian"]
VARIANTS = {"gcn": ["sym", "rw", "self_loop", "sum", *LAPLACIANS], "cheb": LAPLACIANS}
BUILTIN, HIDDEN, TERMS = "built-in", 16, 3


class Run(NamedTuple):
    accuracy: float
    seconds: float  # of one training step
    losses: list
    val_accuracies: list
    embedding: torch.Tensor


class BuiltinModel(torch.nn.Module):
    """The same network on the framework's own layers, from the same initial weights."""

    def __init__(self, framework, layer, ours):
        super().__init__()
        nn, self.framework, self.input_dropout = framework.builtin, framework, ours.input_dropout
        make = {
            ("pyg", "gcn"): lambda a, b: nn.GCNConv(a, b, bias=False, cached=True),
            ("pyg", "cheb"): lambda a, b: nn.ChebConv(a, b, TERMS, bias=False),
            ("dgl", "gcn"): lambda a, b: nn.GraphConv(a, b, bias=False),
            ("dgl", "cheb"): lambda a, b: nn.ChebConv(a, b, TERMS, None, bias=False),
        }[framework.name, layer]
        widths = ours.in_channels, HIDDEN, ours.out_channels
        self.convs = torch.nn.ModuleList(make(*pair) for pair in itertools.pairwise(widths))
        self.convs.load_state_dict(ours.convs.state_dict())
        # The sparsest form of features that each layer accepts.
        sparse = (
            torch.Tensor.to_sparse_csr if framework.name == "pyg" else torch.Tensor.to_sparse_coo
        )
        self.as_input = sparse if layer == "gcn" else torch.Tensor.to_dense

    def forward(self, *inputs):
        x, graph = inputs if self.framework.name == "pyg" else inputs[::-1]
        x = self.framework.call(self.convs[0], self.as_input(self.input_dropout(x)), graph)
        return self.framework.call(self.convs[1], F.dropout(x.relu(), 0.5, self.training), graph)


def build(framework, nodes, layer, variant):
    """A model, and the graph to call it on."""
    sizes = nodes.x.size(1), HIDDEN, 2, int(nodes.y.max()) + 1
    options = {"dropout": 0.5, "input_dropout": 0.5, "bias": False}
    options["variant"] = VARIANTS[layer][0] if variant == BUILTIN else variant
    options["weight_initializer"] = torch.nn.init.xavier_uniform_
    if layer == "gcn":
        model = framework.ours.GCN(*sizes, **options)
    else:
        model = framework.ours.ChebNet(*sizes, K=TERMS, **options)
    graph = framework.graph(nodes.edge_index, len(nodes.x))
    if variant == BUILTIN:
        with torch.random.fork_rng([]):
            model = BuiltinModel(framework, layer, model)
        if (framework.name, layer) == ("dgl", "gcn"):
            graph = graph.add_self_loop()
    return model.to(framework.device), graph


def train(framework, nodes, layer, variant, epochs, seed):
    torch.manual_seed(seed)
    model, graph = build(framework, nodes, layer, variant)
    x, y = nodes.x.to(framework.device).to_sparse_csr(), nodes.y.to(framework.device)
    first, second = (conv.parameters() for conv in model.convs)
    optimiser = torch.optim.Adam(
        [{"params": first, "weight_decay": 5e-4}, {"params": second}], 0.01
    )
    times, losses, val_accuracies, least, best = [], [], [], torch.inf, None

    def step():
        optimiser.zero_grad()
        loss = F.cross_entropy(framework.call(model.train(), x, graph)[nodes.train], y[nodes.train])
        loss.backward()
        optimiser.step()
        losses.append(loss.item())

    for epoch in range(1, epochs + 1):
        times.append(measure.once(step, x.device))
        with torch.no_grad():
            logits = framework.call(model.eval(), x, graph)
        correct = (logits.argmax(1) == y).float()
        val_accuracies.append(correct[nodes.val].mean().item())
        val_loss = F.cross_entropy(logits[nodes.val], y[nodes.val])
        if best is None or val_loss < least:
            least, best = val_loss, (correct[nodes.test].mean().item(), logits.cpu())
        if epoch == epochs or (sys.stderr.isatty() and epoch % 5 == 0):
            status = f"{variant}, seed {seed}: epoch {epoch}/{epochs}, loss {losses[-1]:.3f}"
            print(f"{status:<60}", end="\n" if epoch == epochs else "\r", file=sys.stderr)
    return Run(best[0], statistics.median(times), losses, val_accuracies, best[1])


def plot(runs, nodes, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="constrained")
    loss, accuracy, embedding = figure.subplots(1, 3)
    for variant, run in runs.items():
        style = "k:" if variant == BUILTIN else "-"
        loss.semilogy(run.losses, style, label=variant, linewidth=1)
        accuracy.plot(run.val_accuracies, style, linewidth=1)
    loss.set(title="Training loss", xlabel="epoch")
    accuracy.set(title="Validation accuracy", xlabel="epoch")
    figure.legend(loc="outside lower center", ncols=len(runs))
    variant, run = next(iter(runs.items()))
    directions = F.normalize(run.embedding)  # a hub's output is long, and would set the scale
    centred = directions - directions.mean(0)
    points = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T
    embedding.scatter(*points.T, c=nodes.y, cmap="tab10", vmax=9, s=max(4, 1500 / len(points)))
    embedding.set(title=f"Output of {variant} (PCA), by true class", xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--layer", choices=VARIANTS, default="gcn")
    parser.add_argument(
        "--variant", choices=[*VARIANTS["gcn"], "all"], help="default: the symmetric one"
    )
    parser.add_argument("--dataset", choices=["karate", "Cora", "CiteSeer"], default="karate")
    parser.add_argument("--epochs", type=common.positive, default=200)
    parser.add_argument("--seeds", type=common.positive, default=1, help="runs to average")
    parser.add_argument("--no-builtin", action="store_true", help="skip the built-in layers")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curves and the embedding")
    args = parser.parse_args()
    allowed = VARIANTS[args.layer]
    if args.variant not in (None, "all", *allowed):
        parser.error(f"--layer {args.layer} takes these variants: {', '.join(allowed)}")
    variants = allowed if args.variant == "all" else [args.variant or allowed[0]]
    warnings.filterwarnings("ignore", "lambda_max is not provided")  # DGL's layer, at every call

    framework = common.Framework(args.framework, args.device)
    nodes = data.nodes(args.dataset, args.framework)
    runs = {
        variant: [
            train(framework, nodes, args.layer, variant, args.epochs, seed)
            for seed in range(args.seeds)
        ]
        for variant in variants + [BUILTIN] * (not args.no_builtin)
    }
    print(f"\n{args.dataset}, {args.layer} layers through {args.framework}, {args.seeds} seed(s)")
    print(f"{'variant':<15}{'test accuracy':>16}{'ms per epoch':>14}")
    for variant, found in runs.items():
        scores = [100 * run.accuracy for run in found]
        score = f"{statistics.mean(scores):.1f}" + (
            f" ± {statistics.stdev(scores):.1f}" if args.seeds > 1 else ""
        )
        seconds = statistics.median(run.seconds for run in found)
        print(f"{variant:<15}{score:>16}{1e3 * seconds:>14.2f}")
    if args.plot:
        plot({variant: found[0] for variant, found in runs.items()}, nodes, args.plot)
        print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
