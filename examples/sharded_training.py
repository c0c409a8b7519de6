"""Train a GCN on a whole graph that no process holds.

    python examples/split_graph.py parts --dataset Cora --parts 2
    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py parts

Each rank loads only its own part. With --checkpoint, a run goes on from its last saved epoch, so
torchrun's --max-restarts recovers from a lost rank. Only rank 0 reads and writes that file.
Parts or a checkpoint that do not belong together stop every rank before the first epoch.
"""

import gc
import os
from datetime import timedelta
from pathlib import Path

import common
import sharded_checks as checks
import torch
import torch.distributed as dist
import torch.distributed.nn  # now, or it would hold the process group for good
import torch.nn.functional as F

from gcn_ext.distributed import shard


def join(timeout):
    """torchrun's store outlives a restart, and ranks would dial their dead predecessors from it."""
    store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)


def total(*numbers):
    """The sum of each number over all ranks."""
    dist.all_reduce(sums := torch.tensor([float(n) for n in numbers], dtype=torch.float64))
    return sums.tolist()


def save(state, path):
    """Whenever the process dies, `path` holds either the last checkpoint or this one, whole."""
    with open(partial := path.with_name(path.name + ".partial"), "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def resume(path, model, optimiser, run):
    """The last epoch that was saved. Rank 0 tells the others, so they need no shared disk."""
    with checks.together():
        reads = dist.get_rank() == 0 and path is not None
        box = [checks.load_checkpoint(path, model, run) if reads else None]
    dist.broadcast_object_list(box)
    if (state := box[0]) is None:
        return 0
    model.load_state_dict(state["model"])
    optimiser.load_state_dict(state["optimiser"])
    report(f"resuming after epoch {state['epoch']}")
    return state["epoch"]


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(args):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    checks.same_flags(args, "framework", "epochs", "every")
    with checks.together():
        framework = common.Framework(args.framework)
    part = checks.load_part(args.folder)
    run = {"framework": args.framework, "data": checks.data_checksum(part)}
    x, y, labelled = part["x"].to_sparse_csr(), part["y"], part["train"]
    graph = shard(part.pop("edge_index"), num_local_nodes=len(y))
    (count,) = total(labelled.sum())

    torch.manual_seed(args.seed)
    sizes = x.size(1), 16, 2, part["classes"]
    model = framework.ours.GCN(*sizes, dropout=args.dropout, input_dropout=args.dropout)
    optimiser = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    done = resume(args.checkpoint, model, optimiser, run)
    shared = torch.nn.parallel.DistributedDataParallel(model)

    @torch.no_grad()
    def accuracy(name):
        correct = framework.call(model.eval(), x, graph).argmax(1) == y
        right, size = total(correct[part[name]].sum(), part[name].sum())
        return 100 * right / size

    for epoch in range(done + 1, args.epochs + 1):
        # Each rank has its own dropout, which a resumed run repeats.
        torch.manual_seed(hash((args.seed, epoch, rank)))
        logits = framework.call(shared.train(), x, graph)
        # The ranks' shares add up to the mean over all labelled nodes, however those are spread.
        # A rank with none still runs its backward pass, which the others' gradients go through.
        share = F.cross_entropy(logits[labelled], y[labelled], reduction="sum") / count
        optimiser.zero_grad()
        (share * ranks).backward()  # DistributedDataParallel divides by `ranks`
        optimiser.step()
        if epoch % args.every == 0 or epoch == args.epochs:
            if args.checkpoint and rank == 0:
                state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
                save(state | run | {"epoch": epoch}, args.checkpoint)
            (loss,) = total(share.item())
            report(f"epoch {epoch}: loss {loss:.6f}, validation accuracy {accuracy('val'):.1f}")
    report(f"{ranks} rank(s): test accuracy {accuracy('test'):.1f}")


def main():
    parser = common.parser(__doc__)
    parser.add_argument("folder", type=Path, help="the parts from split_graph.py")
    parser.add_argument("--epochs", type=common.positive, default=200)
    parser.add_argument("--dropout", type=float, default=0.5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--checkpoint", type=Path, metavar="FILE", help="save to it, resume from it"
    )
    parser.add_argument("--every", type=common.positive, default=20, help="epochs between saves")
    parser.add_argument("--timeout", type=common.positive, default=120, help="seconds, for a rank")
    args = parser.parse_args()
    if args.device.type != "cpu":
        parser.error("this example runs on CPUs")
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun: see --help")
    join(timedelta(seconds=args.timeout))
    train(args)
    gc.collect()  # the model holds the group, whose threads must stop first: see distributed.py
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
