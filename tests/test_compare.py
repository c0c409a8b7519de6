"""`compare`, and the measurements behind it. No test here depends on a real clock."""

import copy
import importlib
import itertools
import math
import random
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from adapters import Net
from strategies import random_graph, undirected

import gcn_ext
from gcn_ext import measure
from gcn_ext.tools import comparison


@pytest.fixture
def clock():
    """A clock that moves only when a test moves it, or by a microsecond when it is read."""

    def read():
        clock.now += 1e-6
        return clock.now

    clock = SimpleNamespace(now=0.0, perf_counter=read)
    with mock.patch.object(measure, "time", clock):
        yield clock


@pytest.fixture
def pyg():
    return importlib.import_module("torch_geometric.nn")


EDGES = undirected(random_graph().edge_index)


def test_compare_reports_and_leaves_everything_as_it_was(adapter, inputs):
    model, leaf = Net(adapter), inputs[0].requires_grad_()
    model(*inputs).sum().backward()
    leaf.grad = None

    def state():
        grads = [p.grad for p in model.parameters()]
        draws = [
            torch.get_rng_state(),
            random.getstate()[1],
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        ]
        return copy.deepcopy([model.state_dict(), grads, draws, model.training])

    before, types = state(), [type(m) for m in model.modules()]
    with torch.no_grad():
        report = gcn_ext.compare(model, leaf * 2, graph=inputs[1])
    gcn_ext.compare(model, leaf * 2, inputs[1])
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert leaf.grad is None
    assert types == [type(m) for m in model.modules()]
    assert max(report.max_abs_diff, report.max_grad_diff) < 1e-9
    assert min(report.speedup, report.peak_bytes, report.builtin_peak_bytes) > 0
    assert report.layers == ("gcn", "cheb")
    for part in f"{report.speedup:.1f}x", f"{report.share:.0%}", "gcn, cheb":
        assert part in str(report)


class Costly(torch.nn.Module):
    """It copies x, and moves the clock on the way forward (if training) and on the way back."""

    def __init__(self, clock, forward, backward):
        super().__init__()
        self.costs = forward, backward
        self.spend = lambda seconds: setattr(clock, "now", clock.now + seconds)

    def forward(self, x):
        self.spend(self.costs[0] * self.training)
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda _: self.spend(self.costs[1]))
        return x


class Slow(Costly):
    pass


class Fast(Costly):
    def forward(self, x):
        return x.clone()


@pytest.fixture
def stand_in():
    """A `convert` that makes each `Slow` layer free."""

    def convert(model, force):
        for layer in model.modules():
            layer.__class__ = Fast if type(layer) is Slow else type(layer)

    with mock.patch.object(comparison, "convert", convert):
        yield


@pytest.mark.parametrize(("training", "rest"), [(True, 0.09), (False, 0.01)])
def test_times_and_share_are_those_of_each_modules_own_mode(clock, stand_in, training, rest):
    layer = Slow(clock, 0.002, 0.003)
    model = torch.nn.Sequential(layer, Costly(clock, 0.08, 0.01).train(training), layer)
    report = gcn_ext.compare(model, torch.ones(3, requires_grad=True))
    found = report.builtin_seconds, report.seconds, report.speedup, report.share
    wanted = rest + 0.01, rest, 1 + 0.01 / rest, 0.01 / (rest + 0.01)
    assert found == pytest.approx(wanted, rel=1e-2)
    assert report.layers == ("0",)


def test_a_layer_without_a_gradient_has_only_its_forward_pass_in_the_share(clock, stand_in):
    class Frozen(torch.nn.ModuleList):
        def forward(self, x):
            with torch.no_grad():
                h = self[0].forward(x)
            return self[1](x + h)

    model = Frozen([Slow(clock, 0.01, 0.05), Costly(clock, 0.01, 0.02)])
    report = gcn_ext.compare(model, torch.ones(3, requires_grad=True))
    assert report.share == pytest.approx(0.25, rel=1e-2)


def test_no_parameters_nested_values_and_a_shape_that_changes(clock, stand_in):
    class Sampler(Slow):
        def forward(self, data):
            x = data["pair"][0].x = self.layer(data["pair"][0].x[1:])
            return {"out": [x[: random.randint(1, 4)], x.long()], "size": len(x)}

    model = Sampler(clock, 0, 0)
    model.layer = Slow(clock, 0.01, 0.01)
    data = {"pair": (SimpleNamespace(x=torch.ones(6, requires_grad=True)), None)}
    with mock.patch.object(Fast, "forward", lambda self, x: Costly.forward(self, x) * 3):
        report = gcn_ext.compare(model, data)
    assert report.max_abs_diff == 2
    assert report.max_grad_diff > 0.9


def test_a_nan_is_reported_as_a_difference(clock, stand_in):
    with mock.patch.object(Fast, "forward", lambda self, x: Costly.forward(self, x) * math.nan):
        assert math.isnan(gcn_ext.compare(Slow(clock, 0.01, 0), torch.ones(2)).max_abs_diff)


def test_another_default_device(clock, stand_in):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), Costly(clock, 0.01, 0), Slow(clock, 0.01, 0))
    x = torch.ones(3, 2)
    with torch.device("meta"):
        report = gcn_ext.compare(model, x)
    assert (report.max_abs_diff, report.max_grad_diff) == (0, 0)
    assert report.peak_bytes > 0


def test_differences_take_float64_only_on_the_cpu():
    class Remote(torch.Tensor):
        """Like a tensor on MPS, it has no float64."""

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            out = super().__torch_function__(func, types, args, kwargs)
            if func is torch.Tensor.cpu:
                return out.as_subclass(torch.Tensor)
            assert not (isinstance(out, Remote) and func is torch.Tensor.double)
            return out

    left, right = (torch.tensor([v]).half().as_subclass(Remote) for v in (6e4, -6e4))
    assert comparison._largest_difference([left], [right]) == 12e4


def test_converted_layers_run_with_nothing_attached(adapter, inputs):
    cls, attached = type(adapter.cheb(1, 1, 1)), []

    def forward(self, *args, original=cls.forward):
        attached.append(
            any(vars(m).keys() & {"forward"} or m._forward_hooks for m in self.modules())
        )
        return original(self, *args)

    with mock.patch.object(cls, "forward", forward):
        gcn_ext.compare(Net(adapter), *inputs)
    assert set(attached) == {False}


def test_nothing_to_convert_is_an_error_and_no_warning(adapter):
    class Own(type(Net(adapter).gcn)):
        pass

    subclass = [Own(2, 2)] if adapter.name == "dgl" else []  # in PyG it gets fused messages
    for model in torch.nn.Linear(2, 2), *subclass, gcn_ext.convert(Net(adapter)):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(ValueError, match="`model` has no built-in layer"):
                gcn_ext.compare(model)


@pytest.mark.pyg
@pytest.mark.filterwarnings("ignore:Sparse")
def test_graph_unet_has_its_seven_layers_converted(pyg):
    model = pyg.GraphUNet(3, 8, 2, depth=3).double()
    report = gcn_ext.compare(model, torch.randn(12, 3).double(), EDGES)
    assert report.layers == (
        *(f"down_convs.{i}" for i in range(4)),
        *(f"up_convs.{i}" for i in range(3)),
    )
    assert max(report.max_abs_diff, report.max_grad_diff) < 1e-9


def test_no_contender_in_a_race_always_follows_the_same_one():
    calls = []
    steps = {name: lambda name=name: calls.append(name) for name in "abc"}
    with mock.patch.object(measure, "_TURN", 0):
        times = measure.race(steps, torch.device("cpu"), seconds=0, rounds=20)
    assert list(times) == list("abc")
    assert set(itertools.pairwise(calls)) >= set(itertools.permutations("abc", 2))


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_race_on_a_gpu_shows_what_a_read_back_costs(clock, kind):
    """Each step takes the host 1 ms to queue, and the device 1 ms to run."""
    queue = SimpleNamespace(empty_at=0.0)

    def wait(*_):
        clock.now = max(clock.now, queue.empty_at)

    def step():
        clock.now += 1e-3
        queue.empty_at = max(clock.now, queue.empty_at) + 1e-3

    steps, device = {"queues": step, "reads": lambda: (step(), wait())}, torch.device(kind)
    with mock.patch.object(getattr(torch, kind), "synchronize", wait):
        times = measure.race(steps, device, seconds=0, rounds=3)
        step()  # work that is already queued is not the next step's
        single = measure.once(step, device)
    assert times["queues"] == pytest.approx(1.1e-3, rel=0.05)
    assert [times["reads"], single] == pytest.approx([2e-3, 2e-3], rel=0.01)


def test_peak_bytes_on_mps_sees_memory_that_the_backward_pass_frees_again():
    held = [500]

    def spike(grad):
        held.append(4000)
        grad.clone()
        held.pop()

    def step():
        out = torch.ones(3, requires_grad=True) * 2
        out.register_hook(spike)
        out.sum().backward()

    with mock.patch.object(torch.mps, "current_allocated_memory", lambda: sum(held)):
        assert measure.peak_bytes(step, torch.device("mps")) == 4000
