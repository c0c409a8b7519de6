"""What the examples share: the choice of framework, and its calling convention."""

import argparse
import importlib.util

import torch


def parser(description):
    """A command line with `--framework` and `--device`."""
    found = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    installed = "pyg" if importlib.util.find_spec("torch_geometric") else "dgl"
    found.add_argument("--framework", choices=["pyg", "dgl"], default=installed)
    found.add_argument("--device", type=torch.device, default="cpu")
    return found


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


class Framework:
    """PyG calls `layer(x, edge_index)`, and DGL calls `layer(graph, x)`."""

    def __init__(self, name, device="cpu"):
        self.name, self.device = name, device
        try:
            self.ours = importlib.import_module(f"gcn_ext.{name}")
        except ImportError as error:
            raise SystemExit(error) from None
        self.builtin = importlib.import_module("torch_geometric.nn" if name == "pyg" else "dgl.nn")

    def graph(self, edge_index, num_nodes):
        if self.name == "pyg":
            return edge_index.to(self.device)
        import dgl

        return dgl.graph(tuple(edge_index), num_nodes=num_nodes, device=self.device)

    def call(self, module, x, graph, *more):
        return module(x, graph, *more) if self.name == "pyg" else module(graph, x, *more)
