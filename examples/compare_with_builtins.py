"""Print `gcn_ext.compare`'s report for each built-in layer of each installed framework."""

import argparse
import importlib.util
import warnings

import common
import torch

import gcn_ext


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=common.positive, default=20_000)
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "lambda_max is not provided")  # DGL's layer, at every call

    torch.manual_seed(0)
    n = args.nodes
    half = torch.stack([torch.arange(n).repeat(5), torch.randint(n, (5 * n,))])
    edge_index, x = torch.cat([half, half.flip(0)], 1), torch.randn(n, 64, device=args.device)
    print(f"A random graph of {n:,} nodes and {edge_index.size(1):,} edges")
    for name, package, gcn in ("pyg", "torch_geometric", "GCNConv"), ("dgl", "dgl", "GraphConv"):
        if not importlib.util.find_spec(package):
            print(f"\n{package} is not installed.")
            continue
        framework = common.Framework(name, args.device)
        inputs = (x, framework.graph(edge_index, n))[:: 1 if name == "pyg" else -1]
        for layer, sizes in (gcn, (64, 64)), ("ChebConv", (64, 64, 3)):
            print(f"\n{package}.nn.{layer}{sizes}")
            print(
                gcn_ext.compare(getattr(framework.builtin, layer)(*sizes).to(args.device), *inputs)
            )


if __name__ == "__main__":
    main()
