"""The examples, run as a user would run them."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from conftest import INSTALLED

ROOT = Path(__file__).parent.parent
FRAMEWORKS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in INSTALLED]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def in_this_process(script, flags, environment):
        """Which saves importing the frameworks again. The script's own modules are dropped."""
        with mock.patch.dict(os.environ, environment, clear=True), monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            patch.syspath_prepend(script.parent)
            patch.setattr(sys, "argv", [str(script), *map(str, flags)])
            before = set(sys.modules)
            try:
                runpy.run_path(str(script), run_name="__main__")
            finally:
                for name in set(sys.modules) - before:
                    if script.parent in Path(vars(sys.modules[name]).get("__file__") or "").parents:
                        del sys.modules[name]
        return capsys.readouterr().out

    def run(script, *flags, data=None, launcher=None):
        """With a `launcher`, the script gets a process of its own."""
        environment = {k: v for k, v in os.environ.items() if k != "GCN_EXT_DATA"}
        environment |= {"GCN_EXT_DATA": str(data.resolve())} if data else {}
        if launcher is None:
            return in_this_process(ROOT / script, flags, environment)
        command = [sys.executable, *launcher, ROOT / script, *map(str, flags)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def figures(output, label):
    return [float(n) for n in re.findall(r"\d+\.\d+", re.search(f"^{label} .*", output, re.M)[0])]


@pytest.mark.parametrize("framework", FRAMEWORKS)
class TestEachFramework:
    def test_karate_with_every_variant(self, run, framework, tmp_path):
        flags = f"--framework {framework} --variant all --plot a.png --epochs 50"
        output = run("examples/node_classification.py", *flags.split())
        assert figures(output, "sym")[0] == figures(output, "built-in")[0] > 90
        assert figures(output, "laplacian_rw")
        assert (tmp_path / "a.png").stat().st_size > 10_000

    @pytest.mark.parametrize(("layer", "variant"), [("gcn", "sym"), ("cheb", "laplacian_sym")])
    def test_cora(self, run, data, framework, layer, variant):
        flags = "--framework", framework, "--layer", layer, "--dataset", "Cora", "--no-builtin"
        output = run("examples/node_classification.py", *flags, "--seeds", 2, data=data)
        assert figures(output, variant)[0] > 80

    def test_simulated_traffic(self, run, framework, tmp_path):
        output = run("examples/traffic_forecast.py", "--framework", framework, "--epochs", 4)
        errors = [
            figures(output, name)[1]
            for name in ("with the graph", "without the graph", "last value")
        ]
        assert errors == sorted(errors)
        assert "simulated" in output
        assert (tmp_path / "forecast.png").exists()

    def test_mutag(self, run, data, framework):
        flags = "--framework", framework, "--dataset", "MUTAG", "--epochs", 12
        scores = figures(run("examples/graph_classification.py", *flags, data=data), "MUTAG")
        assert min(scores[::2]) > 68  # always naming the larger class gives 66.5


def test_los_loop_beats_the_last_value(run, data):
    output = run("examples/traffic_forecast.py", "--epochs", 1, data=data)
    assert figures(output, "with the graph")[1] < figures(output, "last value")[1]


def test_compare_with_builtins(run):
    output = run("examples/compare_with_builtins.py", "--nodes", 300)
    differences = [float(n) for n in re.findall(r"_diff +(\S+)", output)]
    assert len(differences) == 4 * sum(INSTALLED.values())
    assert max(differences) < 1e-5


def torchrun(count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"--master-addr 127.0.0.1 --master-port {port}"
    return f"-m torch.distributed.run --nproc-per-node {count} {address}".split()


WATCH_THE_GROUP = """
import gc, runpy, sys, weakref
import torch.distributed as dist

def destroy(original=dist.destroy_process_group):
    group = weakref.ref(dist.group.WORLD)
    original()
    print(f"group freed: {{group() is None}}")

gc.disable()  # so that a well-timed collection cannot hide a holder
dist.destroy_process_group = destroy
sys.path.insert(0, {examples!r})
runpy.run_module("distributed", run_name="__main__")
"""


@pytest.mark.dgl
def test_two_processes_get_the_gradients_of_one_and_free_their_group(run, data, tmp_path):
    """The threads of a group that is still held abort the process at exit, now and then."""
    script = tmp_path / "watch.py"
    script.write_text(WATCH_THE_GROUP.format(examples=str(ROOT / "examples")))
    for count in 1, 2:
        # Of 140 seeds, the last batch holds one, so the second process has none.
        flags = f"--epochs 2 --batch-size 139 --fanout -1 --dropout 0 --save-gradients {count}.pt"
        output = run(script, *flags.split(), data=data, launcher=torchrun(count))
        assert output.count("group freed: True") == count
    one, two = (torch.load(tmp_path / f"{count}.pt") for count in (1, 2))
    assert len(one) == 4
    assert all(g.any() for step in one for g in step)
    torch.testing.assert_close(one, two, rtol=1e-3, atol=1e-6)


@pytest.mark.pyg
def test_the_benchmark_runs_and_its_contenders_agree(run, data, tmp_path):
    flags = "--seconds", 0, "--no-compile", "--only", "GCN 16→7", "fresh PROTEINS", "whole model"
    assert run("benchmarks/run.py", *flags, data=data).count("**") > 8
    assert (tmp_path / "results" / "cpu.png").exists()


def test_the_first_command_needs_no_data_and_learns_a_generated_graph(run):
    output = run("examples/node_classification.py", "--epochs", 60)
    karate, generated = output.split("generated (20,000 nodes")
    assert figures(karate, "sym")
    assert figures(generated, "sym")[0] == pytest.approx(figures(generated, "built-in")[0], abs=1)
    assert figures(generated, "sym")[0] > 50  # one class in eight is 12.5
