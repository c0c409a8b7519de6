"""How sharded_training.py makes sure that its parts, flags and checkpoint belong together.

A fault that one rank finds stops them all, with the same message. Ranks exchange only a few numbers
for this, so that none has to hold the whole graph.
"""

import contextlib
import os

import torch
import torch.distributed as dist

PART_KEYS = {"parts", "classes", "ids", "edge_index", "x", "y", "train", "val", "test"}
CHECKPOINT_KEYS = {"model", "optimiser", "epoch"}


def gather(value):
    """Each rank's value."""
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


@contextlib.contextmanager
def together():
    """If the block exits on any rank, all exit with its message. It must not communicate."""
    message = None
    try:
        yield
    except SystemExit as error:
        message = str(error)
    for rank, found in enumerate(gather(message)):
        if found is not None:
            raise SystemExit(f"On rank {rank}: {found}")


def require(holds, message):
    if not holds:
        raise SystemExit(message)


def require_same(name, value, advice):
    """All ranks must have the same value, apart from those that have None."""
    known = [(rank, found) for rank, found in enumerate(gather(value)) if found is not None]
    for rank, found in known:
        first, expected = known[0]
        cause = f"{name} is {expected} on rank {first}, but {found} on rank {rank}"
        require(found == expected, f"{cause}. {advice}")


def same_flags(args, *names):
    for name in names:
        require_same(f"--{name}", getattr(args, name), "Give every rank the same flags.")


def checksum(*columns):
    """A hash of the rows of all ranks' integer columns, whatever their order and their ranks."""
    hashes = torch.ones(len(columns[0]), dtype=torch.long)
    for column in columns:
        hashes = hashes + column
        for _ in range(2):  # multiplying, which wraps around, and shifting mix all the bits
            hashes = (hashes ^ (hashes >> 31)) * 0x2545F4914F6CDD1D
    return sum(gather(int(hashes.sum()))) % 2**64


def load(path, keys, kind, advice):
    try:
        found = torch.load(path, weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}. {advice}") from None
    except Exception:  # a damaged file raises whichever error its bytes happen to lead to
        raise SystemExit(f"{path} is damaged, or is not {kind}. {advice}") from None
    missing = sorted(keys - found.keys() if isinstance(found, dict) else keys)
    require(not missing, f"{path} is not {kind}: it lacks {', '.join(missing)}. {advice}")
    return found


def own_range(part):
    """The first id of this rank's nodes in `edge_index`, and the one after its last."""
    sizes, rank = gather(len(part["ids"])), dist.get_rank()
    return sum(sizes[:rank]), sum(sizes[: rank + 1])


def load_part(folder):
    """This rank's part, once all ranks are known to have their own parts of one split."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    path = folder / f"part{rank}.pt"
    advice = f"Run split_graph.py --parts {ranks} once, and give each rank its file from that run."
    with together():
        part = load(path, PART_KEYS, "a part of a graph", advice)
        cause = f"{path} is one of {part['parts']} parts, but there are {ranks} ranks"
        require(part["parts"] == ranks, f"{cause}. {advice}")
        owner = part.get("rank", rank)
        require(owner == rank, f"{path} holds the part of rank {owner}. {advice}")

    mixed = f"The parts come from different splits. {advice}"
    require_same("The number of features", part["x"].size(1), mixed)
    require_same("The number of classes", part["classes"], mixed)
    require_same("The name of the split", part.get("split"), mixed)

    # A part need not name its split or its rank, so the contents must fit together too.
    mixed = f"The parts come from different splits, or are on the wrong ranks. {advice}"
    (first, stop), (src, dst) = own_range(part), part["edge_index"]
    with together():
        cause = f"{path} has edges that end outside this rank's {stop - first} nodes from {first}"
        require(((first <= dst) & (dst < stop)).all(), f"{cause}. {mixed}")
    if None in gather(part.get("split")):
        named = 'If they do fit, give all of them the same name under the key "split".'
        once_each = checksum(part["ids"]) == checksum(torch.arange(first, stop))
        require(once_each, f"Some nodes are in two parts, or in none. {mixed} {named}")
        # Parts with the right nodes may still number each other's nodes differently. That shows
        # in an undirected graph, which is the only kind that split_graph.py writes.
        undirected = checksum(src, dst) == checksum(dst, src)
        require(undirected, f"Some edges lack their reverse. {mixed} {named}")
    return part


def data_checksum(part):
    """It stands for the features, labels, in-degrees and training set, however they are split."""
    ids, x, (first, stop) = part["ids"], part["x"].to_sparse(), own_range(part)
    degree = (part["edge_index"][1] - first).bincount(minlength=stop - first)
    (row, column), bits = x.indices(), x.values().float().view(torch.int32)
    both = checksum(ids, part["y"], part["train"], degree) ^ checksum(ids[row], column, bits)
    return f"{both:016x}"


def load_checkpoint(path, model, run):
    """What `path` holds, if it fits this model and run, or None if it is yet to be written."""
    advice = "Pass another --checkpoint to start afresh."
    if not os.path.exists(path):
        writable = os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)
        require(writable, f"Cannot write {path}: {path.parent} is not a writable folder.")
        return None
    state = load(path, CHECKPOINT_KEYS, "a checkpoint of this example", advice)
    saved, wanted = state["model"], model.state_dict()

    # Our layers load the other framework's weights by transposing them, but the optimiser's state
    # would stay as it is. Where no framework is recorded, the names of the weights tell.
    framework = state.get("framework", run["framework"])
    cause = f"{path} was saved with --framework {framework}, but this run has {run['framework']}"
    require(framework == run["framework"], f"{cause}. Resume it with --framework {framework}.")
    require(
        saved.keys() == wanted.keys(),
        f"{path} was saved with another --framework or another model: it has {', '.join(saved)} "
        f"in place of {', '.join(wanted)}. Resume it with the flags that saved it.",
    )
    for name, weight in wanted.items():
        require(
            saved[name].shape == weight.shape,
            f"{path} was saved for another data set or size of model: its {name} is "
            f"{list(saved[name].shape)} in place of {list(weight.shape)}. {advice}",
        )
    cause = f"{path} was saved for another data set, with other features, labels or edges"
    require(state.get("data", run["data"]) == run["data"], f"{cause}. {advice}")
    return state
