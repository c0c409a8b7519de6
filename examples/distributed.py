"""Train a GCN on neighbour-sampled blocks, in several processes. It uses DGL's sampler.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py --dataset Cora

Each process holds the whole graph, and takes its share of each batch of seed nodes.
"""

import argparse
import gc

import common
import data
import torch
import torch.distributed as dist
import torch.distributed.nn  # now, or it would hold the process group for good
import torch.nn.functional as F

import gcn_ext


def train(args):
    framework = common.Framework("dgl")
    import dgl

    rank, processes = dist.get_rank(), dist.get_world_size()
    nodes = data.nodes(args.dataset, "dgl")
    graph = framework.graph(nodes.edge_index, len(nodes.x))
    degree = gcn_ext.degree(nodes.edge_index, num_nodes=len(nodes.x))
    sampler = dgl.dataloading.NeighborSampler([args.fanout] * 2)

    torch.manual_seed(rank)  # DistributedDataParallel gives everyone the weights of rank 0
    dgl.seed(rank)
    model = framework.ours.GCN(nodes.x.size(1), 16, 2, int(nodes.y.max()) + 1, args.dropout)
    shared = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    shuffle, gradients = torch.Generator().manual_seed(0), []

    for epoch in range(1, args.epochs + 1):
        order = nodes.train[torch.randperm(len(nodes.train), generator=shuffle)]
        for batch in order.split(args.batch_size):
            inputs, seeds, blocks = sampler.sample(graph, batch[rank::processes].contiguous())
            logits = shared(blocks, nodes.x[inputs], degree=degree[inputs])
            # Gradients are averaged over processes, whose shares may be unequal or empty.
            loss = F.cross_entropy(logits, nodes.y[seeds], reduction="sum") * processes / len(batch)
            optimiser.zero_grad()
            loss.backward()
            if args.save_gradients:
                gradients.append([p.grad.clone() for p in model.parameters()])
            optimiser.step()
        if rank == 0 and (epoch % 10 == 0 or epoch == args.epochs):
            with torch.no_grad():
                correct = (model.eval()(graph, nodes.x).argmax(1) == nodes.y).float()
            model.train()
            print(f"epoch {epoch}: validation accuracy {100 * correct[nodes.val].mean():.1f}")
    if rank == 0:
        print(f"{processes} process(es): test accuracy {100 * correct[nodes.test].mean():.1f}")
        if args.save_gradients:
            torch.save(gradients, args.save_gradients)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--dataset", choices=["karate", "Cora", "CiteSeer"], default="Cora")
    parser.add_argument("--epochs", type=common.positive, default=50)
    parser.add_argument("--batch-size", type=common.positive, default=64, help="over all processes")
    parser.add_argument("--fanout", type=int, default=5, help="neighbours per node; -1 takes all")
    parser.add_argument("--dropout", type=float, default=0.5)
    parser.add_argument("--save-gradients", metavar="FILE", help="save those of every step")
    args = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun: see --help")
    dist.init_process_group("gloo")
    train(args)
    # Gloo's threads can abort a process that exits with them running, and stop only when nothing
    # holds the group. The model holds it, and torch leaves the model in a reference cycle.
    # Collect first: a model that is the last holder can deadlock with those threads.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
