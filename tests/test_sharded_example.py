"""The example that splits a graph and trains on its parts."""

import argparse
import contextlib
import functools
import importlib.util
import io
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from adapters import Adapter
from conftest import INSTALLED
from ranks import LOOPBACK, Ranks

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")

ROOT = Path(__file__).parent.parent
HOMES = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in INSTALLED]


@pytest.fixture(scope="module")
def ranks():
    yield (found := Ranks())
    found.stop()


def example(name):
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        return importlib.import_module(name)


def split_graph(*flags):
    with mock.patch.object(sys, "argv", ["split_graph.py", *map(str, flags)]):
        example("split_graph").main()


def trained(_, **options):
    defaults = {"epochs": 20, "every": 20, "dropout": 0, "seed": 0, "checkpoint": None}
    with contextlib.redirect_stdout(output := io.StringIO()):
        example("sharded_training").train(argparse.Namespace(**defaults | options))
    return output.getvalue()


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize(("dataset", "method"), [("karate", "ranges"), ("Cora", "metis")])
def test_the_example_learns_what_one_process_does(ranks, request, tmp_path, home, dataset, method):
    """Karate's ranges leave two ranks without a labelled node."""
    if dataset == "Cora":
        request.getfixturevalue("data")
        method = method if importlib.util.find_spec("pymetis") else "ranges"
    split_graph(tmp_path, "--dataset", dataset, "--method", method, "--parts", 4)
    options = {"framework": home, "folder": tmp_path, "checkpoint": tmp_path / "saved.pt"}
    output = ranks.run(4, functools.partial(trained, **options))[0]

    nodes, adapter = example("data").nodes(dataset, home), Adapter(home)
    torch.manual_seed(0)
    model = adapter.module.GCN(nodes.x.size(1), 16, 2, int(nodes.y.max()) + 1)
    optimiser = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(20):
        optimiser.zero_grad()
        logits = adapter(model, nodes.x, nodes.edge_index)
        loss = torch.nn.functional.cross_entropy(logits[nodes.train], nodes.y[nodes.train])
        loss.backward()
        optimiser.step()
    correct = adapter(model, nodes.x, nodes.edge_index).argmax(1) == nodes.y
    found_loss, _, accuracy = map(float, re.findall(r"\d+\.\d+", output))
    assert found_loss == pytest.approx(loss.item(), abs=1e-4)
    assert accuracy == pytest.approx(100 * correct[nodes.test].float().mean().item(), abs=0.25)
    saved = torch.load(options["checkpoint"])["model"]
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=2e-3)


@pytest.mark.parametrize("home", HOMES)
def test_a_resumed_run_ends_where_an_unbroken_one_does(ranks, tmp_path, home):
    split_graph(tmp_path, "--dataset", "karate", "--method", "ranges", "--parts", 4)
    for name, epochs in ("unbroken", 6), ("resumed", 3), ("resumed", 6):
        options = {"checkpoint": tmp_path / name, "epochs": epochs, "dropout": 0.5}
        output = ranks.run(
            4, functools.partial(trained, framework=home, folder=tmp_path, **options)
        )
    assert "resuming after epoch 3" in output[0]
    torch.testing.assert_close(
        *[torch.load(tmp_path / n)["model"] for n in ("unbroken", "resumed")]
    )


QUARTERS = torch.arange(34) * 4 // 34  # the rank of each of the karate club's members
# Ranks 2 and 3 trade two members. Ranks 0 and 1 keep theirs, and every part keeps its size.
TRADED = QUARTERS.index_put((torch.tensor([19, 31]),), torch.tensor([3, 2]))
HOME = "pyg" if INSTALLED["pyg"] else "dgl"
NAMED = pytest.mark.parametrize("named", [True, False], ids=["named", "as 0.2.0 wrote them"])


def write_parts(folder, owner=QUARTERS, named=True, **changes):
    """Split the karate club, with some of its fields changed."""
    nodes = example("data").nodes("karate", HOME)._replace(**changes)
    folder.mkdir(exist_ok=True)
    for rank, part in enumerate(example("split_graph").split(nodes, owner, 4)):
        torch.save(part, path := folder / f"part{rank}.pt")
        if not named:
            remove_keys(path, "split", "rank")
    return folder


def remove_keys(path, *keys):
    torch.save({key: value for key, value in torch.load(path).items() if key not in keys}, path)


def outcome(group, options, on_rank_1):
    options = {"framework": HOME, "epochs": 2} | options
    try:
        return False, trained(group, **options | (on_rank_1 if dist.get_rank() == 1 else {}))
    except SystemExit as error:
        return True, str(error)


def accepted(ranks, **options):
    stopped, texts = zip(*ranks.run(4, outcome, options, {}))
    assert not any(stopped), texts
    return texts[0]


def refused(ranks, cause, on_rank_1=(), **options):
    stopped, texts = zip(*ranks.run(4, outcome, options, dict(on_rank_1)))
    assert all(stopped) and len(set(texts)) == 1, texts
    assert re.search(cause, texts[0]), texts[0]


@NAMED
@pytest.mark.parametrize(
    ("rank", "other"),
    [
        (3, {"owner": TRADED}),
        (0, {"owner": TRADED}),
        (1, {"owner": torch.arange(34) % 4}),
        (2, {"x": torch.eye(34, 40)}),
        (2, {"y": torch.arange(34) % 3}),
    ],
    ids=["other nodes", "the same nodes", "other sizes", "other features", "other classes"],
)
def test_parts_from_two_splits_are_refused(ranks, tmp_path, named, rank, other):
    write_parts(tmp_path, named=named)
    shutil.copy(write_parts(tmp_path / "other", named=named, **other) / f"part{rank}.pt", tmp_path)
    refused(ranks, "different splits.*split_graph.py --parts 4", folder=tmp_path)


def test_a_part_of_other_data_with_the_same_shapes_is_refused(ranks, tmp_path):
    write_parts(tmp_path)
    shutil.copy(write_parts(tmp_path / "other", x=torch.rand(34, 34)) / "part2.pt", tmp_path)
    refused(ranks, "on rank 2.*different splits", folder=tmp_path)


SPOILED = {
    "missing": (Path.unlink, "No such file"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-500]), "damaged"),
    "empty": (lambda path: path.write_bytes(b""), "damaged"),
    "a tensor": (lambda path: torch.save(torch.ones(2), path), "not a part"),
    "no labels": (lambda path: remove_keys(path, "y"), "lacks y"),
    "of five": (lambda path: torch.save(torch.load(path) | {"parts": 5}, path), "5 parts.*4 ranks"),
    "a copy": (lambda path: shutil.copy(path.with_name("part0.pt"), path), "of rank 0|wrong ranks"),
}


@NAMED
@pytest.mark.parametrize("fault", SPOILED)
def test_a_bad_part_on_one_rank_stops_all(ranks, tmp_path, named, fault):
    spoil, cause = SPOILED[fault]
    spoil(write_parts(tmp_path, named=named) / "part2.pt")
    refused(ranks, f"On rank 2: .*part2.pt.*({cause})", folder=tmp_path)


@pytest.mark.parametrize("flag", [{"epochs": 3}, {"every": 1}, {"framework": "other"}], ids=str)
def test_ranks_with_different_flags_are_refused(ranks, tmp_path, flag):
    refused(ranks, f"--{next(iter(flag))} is .* on rank 1", flag, folder=write_parts(tmp_path))


def test_parts_and_a_checkpoint_as_0_2_0_wrote_them_still_train(ranks, tmp_path):
    unbroken = accepted(ranks, folder=write_parts(tmp_path / "named"), epochs=4)
    options = {"folder": write_parts(tmp_path, named=False), "checkpoint": tmp_path / "saved.pt"}
    accepted(ranks, **options)
    remove_keys(options["checkpoint"], "framework", "data")
    shutil.copy(tmp_path / "named" / "part1.pt", tmp_path)
    assert accepted(ranks, epochs=4, **options) == "resuming after epoch 2\n" + unbroken


def test_parts_of_a_directed_graph_train_once_they_name_their_split(ranks, tmp_path):
    ring = torch.stack([torch.arange(34), torch.arange(34).roll(1)])
    write_parts(tmp_path, named=False, edge_index=ring)
    refused(ranks, 'same name under the key "split"', folder=tmp_path)
    for path in tmp_path.glob("part*.pt"):
        torch.save(torch.load(path) | {"split": "ring"}, path)
    assert "epoch 2" in accepted(ranks, folder=tmp_path)


@pytest.mark.pyg
@pytest.mark.dgl
@NAMED
@pytest.mark.parametrize(("home", "other"), [("pyg", "dgl"), ("dgl", "pyg")])
def test_a_checkpoint_of_the_other_framework_is_refused(ranks, tmp_path, named, home, other):
    options = {"folder": write_parts(tmp_path), "checkpoint": tmp_path / "saved.pt"}
    accepted(ranks, framework=home, **options)
    if not named:
        remove_keys(options["checkpoint"], "framework", "data")
    cause = f"with --framework {home}" if named else "with another --framework"
    refused(ranks, f"saved.pt was saved {cause}", framework=other, epochs=4, **options)
    assert "resuming after epoch 2" in accepted(ranks, framework=home, epochs=4, **options)


@pytest.mark.parametrize(
    ("named", "other"),
    [
        (False, {"x": torch.eye(34, 40)}),
        (False, {"y": torch.arange(34) % 3}),
        (True, {"x": torch.eye(34).flip(0)}),
        (True, {"y": torch.arange(34) % 2}),
        (True, {"train": torch.arange(5)}),
        (True, {"edge_index": torch.tensor([[0, 1], [1, 0]])}),
    ],
    ids=["width", "classes", "features", "labels", "training set", "edges"],
)
def test_a_checkpoint_of_other_data_is_refused(ranks, tmp_path, named, other):
    accepted(ranks, folder=write_parts(tmp_path, **other), checkpoint=(path := tmp_path / "saved"))
    if not named:
        remove_keys(path, "framework", "data")
    refused(ranks, "saved for another data set", folder=write_parts(tmp_path), checkpoint=path)


def test_a_checkpoint_resumes_on_another_split_of_its_data(ranks, tmp_path):
    """The last rank of the second split has no nodes."""
    accepted(ranks, folder=write_parts(tmp_path), checkpoint=(path := tmp_path / "saved.pt"))
    write_parts(tmp_path, torch.arange(34) % 3)
    assert "resuming after epoch 2" in accepted(ranks, folder=tmp_path, checkpoint=path, epochs=4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("text", "damaged"), ("part0.pt", "not a checkpoint"), ("absent/saved.pt", "Cannot write")],
)
def test_an_unusable_checkpoint_stops_all_ranks(ranks, tmp_path, name, cause):
    (tmp_path / "text").write_text("epoch 3")
    refused(
        ranks, f"On rank 0: .*{cause}", folder=write_parts(tmp_path), checkpoint=tmp_path / name
    )


def test_a_save_that_is_cut_short_leaves_the_last_checkpoint(tmp_path):
    save, path = example("sharded_training").save, tmp_path / "saved.pt"
    save({"epoch": 1}, path)
    with pytest.raises(TypeError, match="pickle"):
        save({"epoch": (n for n in [2])}, path)
    assert torch.load(path) == {"epoch": 1}


KILL_RANK_1 = """
import gc, itertools, os, runpy, signal, sys, weakref
import torch, torch.distributed as dist

def backward(loss, original=torch.Tensor.backward, epochs=itertools.count(1)):
    if (next(epochs), dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (6, 1, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    original(loss)

def destroy(original=dist.destroy_process_group):
    group = weakref.ref(dist.group.WORLD)
    original()
    assert group() is None, "the threads of a group that is still held can abort the exit"

gc.disable()  # so that a well-timed collection cannot hide a holder
torch.Tensor.backward, dist.destroy_process_group = backward, destroy
sys.path.insert(0, {examples!r})
runpy.run_module("sharded_training", run_name="__main__")
"""


def test_the_example_resumes_when_torchrun_restarts_a_killed_rank(tmp_path):
    split_graph(tmp_path, "--dataset", "karate", "--method", "ranges")
    (script := tmp_path / "kill.py").write_text(KILL_RANK_1.format(examples=str(ROOT / "examples")))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {port}"
    flags = "--epochs 8 --every 4 --checkpoint saved.pt --timeout 60"
    command = [sys.executable, "-m", "torch.distributed.run", *launcher.split(), script, tmp_path]
    done = subprocess.run(
        [*command, *flags.split()],
        cwd=tmp_path,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.findall(r"epoch \d", done.stdout) == ["epoch 4", "epoch 4", "epoch 8"]
    assert "resuming after epoch 4" in done.stdout
