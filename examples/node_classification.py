"""Classify a graph's nodes with gcn_ext's layers, beside the framework's built-in ones.

    python examples/node_classification.py
    python examples/node_classification.py --dataset Cora --variant all --plot cora.png
    python examples/node_classification.py --dataset Cora --layer chebnet2 --plot filter.png

`gcn` and `cheb` follow Kipf and Welling's recipe, and `chebnet2` that of He, Wei and Wen. `appnp`
is the same network with personalised PageRank in place of the learned filter. Test accuracy is
taken at the epoch of least validation loss, and training stops 200 epochs after it.
"""

import itertools
import statistics
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import common
import data
import torch
import torch.nn.functional as F

from gcn_ext import dropout, measure

LAPLACIANS = ["laplacian_sym", "laplacian_rw", "laplacian"]
VARIANTS = {
    "gcn": ["sym", "rw", "sym_no_loops", "mean", "self_loop", "sum", *LAPLACIANS],
    "cheb": LAPLACIANS,
    "appnp": ["sym", "rw"],  # ten steps of an unnormalised matrix would blow up
    "chebnet2": LAPLACIANS,
}
EPOCHS = {"gcn": 200, "cheb": 200, "appnp": 1000, "chebnet2": 1000}
DATASETS = ["karate", "generated", "Cora", "CiteSeer"]
BUILTIN, HIDDEN, TERMS = "built-in", 16, 3
WIDE = 64  # hidden units of APPNP and ChebNetII
PATIENCE = 200  # epochs without a lower validation loss, after which training stops
FREQUENCIES = torch.linspace(0, 1, 101)


class Training(NamedTuple):
    model: torch.nn.Module
    step: Callable
    predict: Callable


class Run(NamedTuple):
    accuracy: float
    losses: list
    val_accuracies: list
    embedding: torch.Tensor
    response: torch.Tensor | None  # of a learned filter, at FREQUENCIES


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
        return self.framework.call(self.convs[1], dropout(x.relu(), 0.5, self.training), graph)


class PageRankModel(torch.nn.Module):
    """APPNP: two linear layers, then ten steps of personalised PageRank."""

    def __init__(self, framework, features, classes, variant):
        super().__init__()
        self.framework = framework
        self.first, self.second = torch.nn.Linear(features, WIDE), torch.nn.Linear(WIDE, classes)
        name = "APPNP" if framework.name == "pyg" else "APPNPConv"
        if variant == BUILTIN:
            options = {"cached": True} if framework.name == "pyg" else {}
            self.pagerank = getattr(framework.builtin, name)(10, 0.1, **options)
        else:
            self.pagerank = getattr(framework.ours, name)(10, 0.1, variant=variant)

    def forward(self, *inputs):
        x, graph = inputs if self.framework.name == "pyg" else inputs[::-1]
        x = x.clone()
        F.dropout(x.values(), 0.5, self.training, inplace=True)  # the features stay sparse
        x = self.second(F.dropout(self.first(x).relu(), 0.5, self.training))
        return self.framework.call(self.pagerank, x, graph)


def stack(framework, features, classes, layer, variant):
    """Two graph layers."""
    sizes = features, HIDDEN, 2, classes
    options = {"dropout": 0.5, "input_dropout": 0.5, "bias": False}
    options["variant"] = VARIANTS[layer][0] if variant == BUILTIN else variant
    options["weight_initializer"] = torch.nn.init.xavier_uniform_
    if layer == "gcn":
        model = framework.ours.GCN(*sizes, **options)
    else:
        model = framework.ours.ChebNet(*sizes, K=TERMS, **options)
    if variant == BUILTIN:
        with torch.random.fork_rng([]):
            model = BuiltinModel(framework, layer, model)
    return model


def build(framework, nodes, args, variant):
    """A model, and its optimiser."""
    features, classes = nodes.x.size(1), int(nodes.y.max()) + 1
    if args.layer == "chebnet2":
        options = {"dropout": 0.5, "input_dropout": 0.5, "variant": variant}
        options["filter_dropout"] = 0.8 if args.dataset == "Cora" else 0.5
        model = framework.ours.ChebNetII(features, WIDE, 2, classes, **options)
        groups = [(model.lins, 0.01, 5e-4), (model.filter, 0.001, 0.05)]
    elif args.layer == "appnp":
        model = PageRankModel(framework, features, classes, variant)
        groups = [(model, 0.01, 5e-4)]
    else:
        model = stack(framework, features, classes, args.layer, variant)
        groups = [(model.convs[0], 0.01, 5e-4), (model.convs[1], 0.01, 0)]
    return model.to(framework.device), torch.optim.Adam(
        {"params": part.parameters(), "lr": rate, "weight_decay": decay}
        for part, rate, decay in groups
    )


def start(framework, nodes, args, variant, seed):
    """A new model, with its training step, which returns the loss."""
    torch.manual_seed(seed)
    model, optimiser = build(framework, nodes, args, variant)
    graph = framework.graph(nodes.edge_index, len(nodes.x))
    if (framework.name, variant) == ("dgl", BUILTIN) and args.layer != "cheb":
        graph = graph.add_self_loop()
    x, y = nodes.x.to(framework.device).to_sparse_csr(), nodes.y.to(framework.device)

    def step():
        optimiser.zero_grad()
        loss = F.cross_entropy(framework.call(model.train(), x, graph)[nodes.train], y[nodes.train])
        loss.backward()
        optimiser.step()
        return loss.item()

    return Training(model, step, torch.no_grad()(lambda: framework.call(model.eval(), x, graph)))


def train(framework, nodes, args, variant, seed):
    model, step, predict = start(framework, nodes, args, variant, seed)
    y, epochs = nodes.y.to(framework.device), args.epochs or EPOCHS[args.layer]
    losses, val_accuracies, least, best = [], [], torch.inf, None
    for epoch in range(1, epochs + 1):
        losses.append(step())
        logits = predict()
        correct = (logits.argmax(1) == y).float()
        val_accuracies.append(correct[nodes.val].mean().item())
        val_loss = F.cross_entropy(logits[nodes.val], y[nodes.val])
        if best is None or val_loss < least:
            least, best_epoch = val_loss, epoch
            response = (
                model.filter.response(FREQUENCIES).cpu() if args.layer == "chebnet2" else None
            )
            best = correct[nodes.test].mean().item(), logits.cpu(), response
        done = epoch in (epochs, best_epoch + PATIENCE)
        if done or (sys.stderr.isatty() and epoch % 5 == 0):
            status = f"{variant}, seed {seed}: epoch {epoch}/{epochs}, loss {losses[-1]:.3f}"
            print(f"{status:<60}", end="\n" if done else "\r", file=sys.stderr)
        if done:
            break
    return Run(best[0], losses, val_accuracies, *best[1:])


def plot(runs, nodes, path):
    from matplotlib.figure import Figure

    learned = any(run.response is not None for run in runs.values())
    figure = Figure(figsize=(13 + 4 * learned, 4), layout="constrained")
    loss, accuracy, embedding, *rest = figure.subplots(1, 3 + learned)
    for variant, run in runs.items():
        style = "k:" if variant == BUILTIN else "-"
        loss.semilogy(run.losses, style, label=variant, linewidth=1)
        accuracy.plot(run.val_accuracies, style, linewidth=1)
        if learned:
            rest[0].plot(FREQUENCIES, run.response, linewidth=1)
            rest[0].set(title="Learned filter", xlabel="eigenvalue / λ", ylabel="gain")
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


def report(framework, variants, args):
    nodes = data.nodes(args.dataset, args.framework)
    runs = {
        variant: [train(framework, nodes, args, variant, seed) for seed in range(args.seeds)]
        for variant in variants
    }
    # The models take turns, so that a busy moment slows them all alike.
    steps = {variant: start(framework, nodes, args, variant, 0).step for variant in variants}
    seconds = measure.race(steps, torch.device(framework.device), seconds=0.5, rounds=5)
    size = f"{len(nodes.x):,} nodes, {nodes.edge_index.size(1):,} edges"
    print(f"\n{args.dataset} ({size}), {args.layer} through {args.framework}, {args.seeds} seed(s)")
    print(f"{'variant':<15}{'test accuracy':>16}{'ms per epoch':>14}")
    for variant, found in runs.items():
        scores = [100 * run.accuracy for run in found]
        score = f"{statistics.mean(scores):.1f}" + (
            f" ± {statistics.stdev(scores):.1f}" if args.seeds > 1 else ""
        )
        print(f"{variant:<15}{score:>16}{1e3 * seconds[variant]:>14.2f}")
    if args.plot:
        plot({variant: found[0] for variant, found in runs.items()}, nodes, args.plot)
        print(f"Saved {args.plot}")


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--layer", choices=VARIANTS, default="gcn")
    parser.add_argument(
        "--variant", choices=[*VARIANTS["gcn"], "all"], help="default: the symmetric one"
    )
    parser.add_argument("--dataset", choices=DATASETS, help="default: the first two in turn")
    parser.add_argument("--epochs", type=common.positive, help="at most; default: 200 or 1000")
    parser.add_argument("--seeds", type=common.positive, default=1, help="runs to average")
    parser.add_argument("--no-builtin", action="store_true", help="skip the built-in layers")
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="save the learning curves, the embedding and any learned filter",
    )
    args = parser.parse_args()
    allowed = VARIANTS[args.layer]
    if args.variant not in (None, "all", *allowed):
        parser.error(f"--layer {args.layer} takes these variants: {', '.join(allowed)}")
    variants = allowed if args.variant == "all" else [args.variant or allowed[0]]
    if not args.no_builtin and args.layer != "chebnet2":  # which neither framework has
        variants = [*variants, BUILTIN]
    warnings.filterwarnings("ignore", "lambda_max is not provided")  # DGL's layer, at every call

    framework = common.Framework(args.framework, args.device)
    usual = DATASETS[: 1 if args.plot else 2]  # a plot is of one data set
    for name in [args.dataset] if args.dataset else usual:
        args.dataset = name
        report(framework, variants, args)


if __name__ == "__main__":
    main()
