"""The example that splits a graph and trains on its parts."""

import argparse
import contextlib
import functools
import importlib.util
import io
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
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
