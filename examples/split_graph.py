"""Split a graph into one file for each rank of sharded_training.py.

    python examples/split_graph.py parts --dataset Cora --parts 2

METIS keeps neighbours together, so that ranks exchange few rows. It needs `pip install pymetis`.
Ranges of ids need nothing, and do as well where neighbours already have nearby ids.
This step holds the whole graph. Whatever writes the same files can take its place: see `split`.
"""

import hashlib
import importlib.util
from pathlib import Path

import common
import data
import scipy.sparse
import torch


def by_ranges(edge_index, num_nodes, parts):
    return torch.arange(num_nodes) * parts // num_nodes


def by_metis(edge_index, num_nodes, parts):
    import pymetis

    # METIS wants each edge once in each direction, and no loops.
    src, dst = edge_index[:, edge_index[0] != edge_index[1]].numpy()
    matrix = scipy.sparse.csr_array((src != dst, (src, dst)), shape=(num_nodes, num_nodes))
    matrix = matrix + matrix.T
    adjacency = pymetis.CSRAdjacency(matrix.indptr, matrix.indices)
    return torch.tensor(list(pymetis.part_graph(parts, adjacency)[1]))


def split(nodes, owner, parts):
    """Each rank's part. Nodes are numbered anew, so that a rank's ids follow the last rank's."""
    new_id, digest = owner.argsort(stable=True).argsort(), hashlib.sha256()
    for tensor in *nodes, owner:
        digest.update(tensor.contiguous().numpy())
    for rank in range(parts):
        ids = (owner == rank).nonzero()[:, 0]
        yield {
            "split": digest.hexdigest()[:16],  # any name that only this split's parts share
            "rank": rank,
            "parts": parts,
            "classes": int(nodes.y.max()) + 1,
            "ids": ids,  # the original ones, to map predictions back
            "edge_index": new_id[nodes.edge_index[:, owner[nodes.edge_index[1]] == rank]],
            "x": nodes.x[ids],
            "y": nodes.y[ids],
        } | {name: torch.isin(ids, getattr(nodes, name)) for name in ("train", "val", "test")}


def main():
    parser, has_metis = common.parser(__doc__), importlib.util.find_spec("pymetis")
    parser.add_argument("folder", type=Path, help="where to write part0.pt, part1.pt and so on")
    parser.add_argument("--dataset", choices=["karate", "Cora", "CiteSeer"], default="Cora")
    parser.add_argument("--parts", type=common.positive, default=2)
    default = "metis" if has_metis else "ranges"
    parser.add_argument("--method", choices=["metis", "ranges"], default=default)
    args = parser.parse_args()
    if args.method == "metis" and not has_metis:
        parser.error("METIS needs `pip install pymetis`. Without it, pass --method ranges")

    nodes = data.nodes(args.dataset, args.framework)
    method = by_metis if args.method == "metis" else by_ranges
    owner = method(nodes.edge_index, len(nodes.x), args.parts)
    src, dst = nodes.edge_index
    args.folder.mkdir(parents=True, exist_ok=True)
    for rank, part in enumerate(split(nodes, owner, args.parts)):
        torch.save(part, path := args.folder / f"part{rank}.pt")
        boundary = src[(owner[dst] == rank) & (owner[src] != rank)].unique()
        sizes = f"{len(part['x'])} nodes, {part['edge_index'].size(1)} edges"
        print(f"{path}: {sizes}, {len(boundary)} boundary rows, by {args.method}")


if __name__ == "__main__":
    main()
