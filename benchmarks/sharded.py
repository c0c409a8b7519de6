"""Memory, traffic and time of a training step on one graph across processes. It needs Linux.

    python benchmarks/sharded.py

The graph is directed, with communities of equal size and consecutive ids. Each process generates
only its own communities, so the split is that of a partitioner which found them all.
"""

import argparse
import gc
import math
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.nn  # now, or it would hold the process group for good
import torch.nn.functional as F

import gcn_ext
import gcn_ext.pyg
from gcn_ext.distributed import shard

COMMUNITIES, CLASSES = 100, 16
# Ranks and threads. No ranks is one process with a plain `Graph`, beside which the others are read.
SETUPS = [(0, 2), (1, 1), (2, 1), (4, 1)]


def generate(communities, args):
    """The edges that end in these communities, in no order within one, with features and labels."""
    size = args.nodes // COMMUNITIES
    edge_index = torch.empty(2, len(communities), count := size * args.degree, dtype=torch.long)
    x = torch.empty(len(communities), size, args.width)
    for place, community in enumerate(communities):
        torch.manual_seed(community)
        src = edge_index[:, place].random_(community * size, (community + 1) * size)[0]
        src[: round(args.mixing * count)].random_(size * COMMUNITIES)
        x[place].normal_()
    y = torch.tensor(communities).repeat_interleave(size) % CLASSES
    return edge_index.flatten(1), x.flatten(0, 1), y


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def bytes_sent(step):
    """What this rank hands to the exchanges of one step."""
    sizes, exchange = [], dist.all_to_all_single

    def counted(output, rows, *args, **kwargs):
        sizes.append(rows.nbytes)
        return exchange(output, rows, *args, **kwargs)

    with mock.patch.object(dist, "all_to_all_single", counted):
        step()
    return sum(sizes)


def measure(rank, ranks, args):
    torch.manual_seed(0)
    model = gcn_ext.pyg.GCN(args.width, args.width, 2, CLASSES)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    if ranks:
        model = torch.nn.parallel.DistributedDataParallel(model)
    parts, baseline = max(ranks, 1), resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here

    own = range(rank * COMMUNITIES // parts, (rank + 1) * COMMUNITIES // parts)
    edge_index, x, y = generate(own, args)
    if ranks:
        graph = shard(edge_index, num_local_nodes=len(x))
    else:
        graph = gcn_ext.Graph(edge_index, num_nodes=len(x))
    del edge_index
    losses, seconds = [], []

    def step():
        optimiser.zero_grad()
        loss = F.cross_entropy(model(x, graph), y, reduction="sum") / args.nodes
        (loss * parts).backward()
        optimiser.step()
        losses.append(loss.item())

    step()  # it prepares the matrix
    sent = bytes_sent(step)
    for _ in range(args.steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return resident("VmHWM") - baseline, sent, statistics.median(seconds), losses[-1]


def work(rank, ranks, threads, args, folder, results):
    torch.set_num_threads(threads)
    if ranks:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    results.put(measure(rank, ranks, args))
    if ranks:
        gc.collect()  # the model holds the group, whose threads must stop before the process does
        dist.destroy_process_group()


def run(ranks, threads, args):
    """Each process's figures. They are fresh processes, so that none reuses another's memory."""
    results, count = multiprocessing.get_context("spawn").SimpleQueue(), max(ranks, 1)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (ranks, threads, args, folder, results), count)
    return [results.get() for _ in range(count)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=1_000_000, help="a multiple of 100")
    parser.add_argument("--degree", type=int, default=20, help="mean in-edges per node")
    parser.add_argument("--mixing", type=float, default=0.01, help="share of edges from anywhere")
    parser.add_argument("--width", type=int, default=64, help="of features and hidden layer")
    parser.add_argument("--steps", type=int, default=5, help="to time")
    args = parser.parse_args()
    if args.nodes % COMMUNITIES or min(args.nodes, args.degree, args.width, args.steps) < 1:
        parser.error(f"sizes must be positive, and --nodes a multiple of {COMMUNITIES}")
    if not 0 <= args.mixing <= 1:
        parser.error("--mixing must be from 0 to 1")

    print(f"{args.nodes:,} nodes, {args.nodes * args.degree:,} edges, mixing {args.mixing}\n")
    print("| processes | threads each | peak MB, largest | share | MB sent per step | s per step |")
    print("|---|--:|--:|--:|--:|--:|")
    whole = None
    for ranks, threads in SETUPS:
        peaks, sent, seconds, losses = zip(*run(ranks, threads, args))
        whole = whole or (max(peaks), sum(losses))
        if not math.isclose(sum(losses), whole[1], rel_tol=1e-3):
            raise SystemExit(f"{ranks} ranks reach a loss of {sum(losses)}, not {whole[1]}.")
        name = f"{ranks} rank{'s' * (ranks > 1)}" if ranks else "one, not sharded"
        memory = f"{max(peaks) / 1e6:.0f} | {max(peaks) / whole[0]:.2f}"
        print(
            f"| {name} | {threads} | {memory} | {sum(sent) / 1e6:.1f} | {max(seconds):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
