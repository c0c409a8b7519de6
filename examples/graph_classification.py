"""Classify whole graphs with GraphClassifier, with and without coarsening.

The folds are stratified. In each round one fold tests, the next chooses the epoch by its loss, and
the other eight train. Nothing is chosen on a test fold.
"""

import statistics
import sys

import common
import data
import torch
import torch.nn.functional as F

FOLDS = 10


def stratified_folds(y):
    """Each graph's fold. Graphs are shuffled, grouped by class, and dealt out in turn."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    order = order[y[order].argsort(stable=True)]
    return torch.empty_like(y).scatter_(0, order, torch.arange(len(y)) % FOLDS)


def logits(framework, model, graphs, chosen):
    """The model's output for some graphs, joined into one batch."""
    features, edges = zip(*[graphs[i] for i in chosen.tolist()])
    x, sizes = torch.cat(features).to(framework.device), torch.tensor([len(f) for f in features])
    starts = (sizes.cumsum(0) - sizes).tolist()
    graph = framework.graph(torch.cat([e + start for e, start in zip(edges, starts)], 1), len(x))
    if framework.name == "pyg":
        return model(x, graph, batch=torch.repeat_interleave(sizes).to(x.device))
    graph.set_batch_num_nodes(sizes.to(x.device))
    return model(graph, x)


def test_accuracy(framework, graphs, y, fold, pool_levels, args):
    folds, y = stratified_folds(y), y.to(framework.device)
    is_test, is_val = folds == fold, folds == (fold + 1) % FOLDS
    test, val, train = (mask.nonzero()[:, 0] for mask in (is_test, is_val, ~is_test & ~is_val))
    torch.manual_seed(fold)
    sizes = graphs[0][0].size(1), 64, 3, int(y.max()) + 1
    model = framework.ours.GraphClassifier(*sizes, pool_levels=pool_levels, readout=args.readout)
    optimiser = torch.optim.Adam(model.to(framework.device).parameters(), 3e-3)
    least, accuracy = torch.inf, 0.0
    for _ in range(args.epochs):
        for batch in train[torch.randperm(len(train))].split(32):
            optimiser.zero_grad()
            F.cross_entropy(logits(framework, model, graphs, batch), y[batch]).backward()
            optimiser.step()
        with torch.no_grad():
            if (loss := F.cross_entropy(logits(framework, model, graphs, val), y[val])) < least:
                correct = logits(framework, model, graphs, test).argmax(1) == y[test]
                least, accuracy = loss, 100 * correct.float().mean().item()
    print(f"pool_levels={pool_levels}, fold {fold + 1}/{FOLDS}: {accuracy:.1f}", file=sys.stderr)
    return accuracy


def main():
    parser = common.parser(__doc__)
    names = ["MUTAG", "PROTEINS"]
    parser.add_argument("--dataset", choices=names, nargs="+", default=names)
    parser.add_argument("--readout", choices=["sum", "mean", "max"], default="sum")
    parser.add_argument("--epochs", type=common.positive, default=100)
    args = parser.parse_args()

    framework, lines = common.Framework(args.framework, args.device), []
    for name in args.dataset:
        graphs, y = data.graphs(name, args.framework)
        lines.append(f"{name:<10}")
        for levels in 0, 1:
            scores = [
                test_accuracy(framework, graphs, y, fold, levels, args) for fold in range(FOLDS)
            ]
            lines[-1] += f"{statistics.mean(scores):>14.1f} ± {statistics.stdev(scores):4.1f}"
    print(f"\n{'accuracy':<10}{'without coarsening':>21}{'with coarsening':>21}", *lines, sep="\n")


if __name__ == "__main__":
    main()
