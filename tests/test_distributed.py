"""One graph across processes gives what it gives in one."""

import importlib.util
import itertools
import os
import pickle
import signal
import sys
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from adapters import Adapter, close
from conftest import INSTALLED
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ranks import Ranks
from strategies import LAPLACIANS, VARIANTS, graphs

import gcn_ext
from gcn_ext.distributed import shard
from gcn_ext.runtime import private

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")

WIDTH, SAMPLES = 3, 2
ROUTES = ["auto", "framework", "per_edge"]
BASES = ["monomial", "chebyshev", ("jacobi", 0.5, 1.5)]
# Each class with its arguments. Widths rise and fall, to propagate on both sides of a weight.
SHARED = {
    "GCN": (WIDTH, 4, 2, 2),
    "ChebNet": (WIDTH, 4, 2, 2),
    "ChebNetII": (WIDTH, 4, 2, 2),
    "ChebConv": (WIDTH, 2, 3),
    "ChebIIConv": (3,),
    "TemporalChebConv": (WIDTH, 2, 3),
    "SGConv": (WIDTH, 2, 2),
    "TAGConv": (WIDTH, 4, 2),
}
MODULES = {
    "pyg": SHARED
    | {
        "GCNConv": (WIDTH, 2),
        "SSGConv": (WIDTH, 4, 0.2, 2),
        "APPNP": (2, 0.2),
        "GCN2Conv": (WIDTH, 0.2, 0.5, 2),
        "LGConv": (),
        "ARMAConv": (WIDTH, 2, 2, 2),
        "MixHopConv": (WIDTH, 2),
    },
    "dgl": SHARED | {"GraphConv": (WIDTH, 2), "APPNPConv": (2, 0.2), "GCN2Conv": (WIDTH, 2)},
    "core": dict.fromkeys(["M", "M.T", "polynomial", "Chebyshev transposed"]),
}
SUBJECTS = [(home, name) for home, names in MODULES.items() for name in names]
HOMES = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in INSTALLED]


def marked(rows):
    """Parameters that are skipped without the framework which their first item names."""
    return [
        pytest.param(
            *row, marks=[getattr(pytest.mark, name) for name in INSTALLED if name == row[0]]
        )
        for row in rows
    ]


@pytest.fixture(scope="module")
def ranks():
    yield (found := Ranks())
    found.stop()


class Case(NamedTuple):
    """A graph and its split. The default has a rank with no node, one with no edge, and one with
    no boundary and no self-loop."""

    sizes: tuple = (4, 0, 2, 3)
    edges: tuple = (
        *((0, 1), (1, 0), (1, 2), (2, 2), (4, 0), (4, 3), (5, 1), (6, 2), (8, 3), (8, 3), (3, 3)),
        *((6, 7), (7, 8), (8, 6), (8, 7)),
    )
    weights: str | None = None  # "constant" or "learnable"
    beside: bool = False
    samples: bool = False
    hook: str | None = None
    hooked_ranks: tuple = (0, 1, 2, 3)
    routes: tuple = ("auto",) * 4
    sparse_rank: int | None = None
    forgetful_rank: int | None = None
    second_order: bool = False

    def part(self, rank):
        """The nodes and the edges of a rank, or with None, of the whole graph."""
        nodes = torch.arange(sum(self.sizes))
        nodes = nodes if rank is None else nodes.split(self.sizes)[rank]
        return nodes, torch.isin(self.edge_index[1], nodes).nonzero()[:, 0]

    @property
    def edge_index(self):
        return torch.tensor(self.edges, dtype=torch.long).view(-1, 2).T


@st.composite
def cases(draw):
    graph, count = draw(graphs(min_nodes=1, weighted=False)), draw(st.integers(2, 4))
    cuts = sorted(draw(st.integers(0, graph.n)) for _ in range(count - 1))
    some_rank = st.none() | st.integers(0, count - 1)
    return Case(
        sizes=tuple(b - a for a, b in itertools.pairwise([0, *cuts, graph.n])),
        edges=tuple(map(tuple, graph.edge_index.T.tolist())),
        weights=draw(st.sampled_from([None, "constant", "learnable"])),
        beside=draw(st.booleans()),
        samples=draw(st.booleans()),
        hook=draw(st.sampled_from([None, None, "message", "message_and_aggregate"])),
        routes=tuple(draw(st.sampled_from(ROUTES)) for _ in range(count)),
        sparse_rank=draw(some_rank),
        forgetful_rank=draw(some_rank),
        second_order=draw(st.booleans()),
    )


def variants(home, name):
    return [None] * (home != "core" and "Temporal" not in name and "II" not in name) + (
        LAPLACIANS if "Cheb" in name else VARIANTS
    )


def build(home, name, variant, hook=None):
    """A module, and a function of (x, graph, weight) with the samples first and nodes next."""
    if home == "core":
        module = torch.nn.ParameterList([torch.randn(3, WIDTH, dtype=torch.float64)])

        def product(x, graph, _):
            if name == "Chebyshev transposed":
                return gcn_ext.polynomial(graph.scaled_laplacian(variant).T, x, [0.5, 1, 2])
            M = graph.operator(variant)
            if name == "polynomial":
                return sum(gcn_ext.polynomial(M, x, module[0], basis) for basis in BASES)
            return (M.T if name == "M.T" else M) @ x

        return module, product

    options = {"variant": variant} | {"Temporal": {"lambda_max": None}, "ChebNetI": {"K": 3}}.get(
        name[:8], {}
    )
    module = getattr(Adapter(home).module, name)(*MODULES[home][name], **options).double()
    for parameter in module.parameters():
        torch.nn.init.uniform_(parameter, -0.5, 1)
    for layer in module.modules():
        if home == "dgl" and hasattr(layer, "set_allow_zero_in_degree"):
            layer.set_allow_zero_in_degree(True)
        if register := getattr(layer, f"register_{hook}_forward_hook", None):
            register(lambda *_: None)

    def call(x, graph, weight):
        temporal, swapped = "Temporal" in name, home == "dgl" and x.ndim == 3
        if temporal:
            steps = torch.stack([x, x.cos()], -1)
            features = [steps if x.ndim == 3 else steps[None]]
        else:
            features = [x.transpose(0, 1) if swapped else x] * (2 if name == "GCN2Conv" else 1)
        if home == "pyg":
            out = module(*features, graph, weight)
        else:
            weight = weight.T[..., None] if weight is not None and weight.ndim == 2 else weight
            keyword = "eweight" if hasattr(module, "num_layers") else "edge_weight"
            out = module(graph, *features, **{keyword: weight})
        return out.flatten(2) if temporal else out.transpose(0, 1) if swapped else out

    return module, call


def evaluate(group, case, home, name, chosen, whole=False):
    """For each variant, the output and the gradients in x, the weights and the parameters."""
    rank = None if whole else dist.get_rank(group)
    (nodes, edges), count = case.part(rank), sum(case.sizes)
    torch.manual_seed(0)
    batch, beside = [SAMPLES] * case.samples, case.beside and home != "core"
    sparse = case.sparse_rank is not None and not case.samples and "Temporal" not in name
    x = torch.randn(*batch, count, WIDTH, dtype=torch.float64)[..., nodes, :]
    x = x.to_sparse() if sparse and rank == case.sparse_rank else x.requires_grad_(not sparse)
    weight = 0.2 + torch.rand(*batch, len(case.edges), dtype=torch.float64)[..., edges]
    weight = weight.requires_grad_(case.weights == "learnable") if case.weights else None
    held = case.edge_index[:, edges], None if beside else weight
    if whole:
        graph = gcn_ext.Graph(*held, num_nodes=count)
    else:
        graph = shard(*held, num_local_nodes=len(nodes), group=group)

    results = []
    for variant in chosen:
        torch.manual_seed(1)
        module, call = build(home, name, variant, case.hook if rank in case.hooked_ranks else None)
        inputs = [x, weight, *module.parameters()]
        learned = [t for t in inputs if t is not None and t.requires_grad]
        with gcn_ext.use_kernel("auto" if whole else case.routes[rank]):
            if case.forgetful_rank is not None:
                call(x, graph, weight if beside else None)
                if rank == case.forgetful_rank:
                    gcn_ext.clear_cache()
            out = call(x, graph, weight if beside else None)
            loss = (out + nodes[:, None]).sin().sum()
            if case.second_order and x.requires_grad:
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            if loss.requires_grad:
                loss.backward()
        grads = [t.grad if any(t is u for u in learned) else None for t in inputs]
        results.append([out.detach(), *grads])
        for t in learned:
            t.grad = None
    return results


def agree(case, whole, parts):
    """The ranks' `parts` are their rows and edges of the `whole`, and add up to its parameters'."""
    for (out, x, weight, *parameters), *found in zip(whole, *parts):
        for rank, own in enumerate(found):
            nodes, edges = case.part(rank)
            close(own[0], out[..., nodes, :])
            if x is not None:
                close(own[1], x[..., nodes, :])
            if weight is not None:
                close(own[2], weight[..., edges])
        for place, wanted in enumerate(parameters, 3):
            if wanted is not None:  # DistributedDataParallel needs one from every rank
                close(sum(own[place] for own in found), wanted)


def check(ranks, case, *subject):
    parts = ranks.run(len(case.sizes), evaluate, case, *subject)
    agree(case, evaluate(None, case, *subject, whole=True), parts)


@pytest.mark.parametrize("home", HOMES)
def test_no_layer_or_model_is_left_out(home):
    assert {*Adapter(home).module.__all__} - {*MODULES[home]} == {"GraphClassifier", "coarsen"}


@pytest.mark.parametrize(("home", "name"), marked(SUBJECTS))
def test_every_variant_on_an_awkward_split(ranks, home, name):
    chosen = variants(home, name)
    check(ranks, Case(), home, name, chosen)
    hardest = Case(weights="learnable", samples=True, second_order=True, routes=(*ROUTES, "auto"))
    check(ranks, hardest, home, name, chosen[-1:])


@pytest.mark.parametrize("home", [*HOMES, "core"])
@settings(phases=[Phase.generate])  # each failure restarts the processes, so shrinking is slow
@given(data=st.data())
def test_any_split_of_any_graph(ranks, home, data):
    case = data.draw(cases())
    for name in data.draw(st.permutations(list(MODULES[home])))[:2]:
        check(ranks, case, home, name, [data.draw(st.sampled_from(variants(home, name)))])


def outcome(function, *args):
    try:
        return function(*args)
    except (ValueError, IndexError, TypeError) as error:
        return error


def evaluate_or_raise(group, *args):
    return outcome(evaluate, group, *args)


@pytest.mark.pyg
@pytest.mark.parametrize("name", ["GCNConv", "ChebIIConv", "SSGConv", "APPNP"])
def test_a_hook_on_one_rank_is_an_error_or_changes_nothing(ranks, name):
    case, subject = Case(hook="message", hooked_ranks=(0,)), ("pyg", name, ["laplacian_rw"])
    parts = ranks.run(4, evaluate_or_raise, case, *subject)
    if not all(isinstance(part, ValueError) for part in parts):
        agree(case, evaluate(None, case, *subject, whole=True), parts)


class Ring:
    """A rank's two nodes of a directed ring, and ways to call on them."""

    def __init__(self, group, home):
        self.group, self.rank, self.home = group, dist.get_rank(group), home
        self.count = 2 * dist.get_world_size(group)
        nodes = torch.arange(2) + 2 * self.rank
        self.edges = torch.stack([(nodes + 1) % self.count, nodes])
        self.x, self.weight = nodes[:, None].float().repeat(1, WIDTH), torch.ones(2)
        self.graph = self.shard()
        self.ours = home != "core" and Adapter(home).module

    def shard(self, edges=None, weight=None, size=2):
        edges = self.edges if edges is None else edges
        return shard(edges, weight, num_local_nodes=size, group=self.group)

    def call(self, module, x=None, weight=None, **options):
        x = self.x if x is None else x
        if self.home == "pyg":
            return module(x, self.graph, weight, **options)
        if weight is not None:
            options["eweight" if hasattr(module, "num_layers") else "edge_weight"] = weight
        return module(self.graph, x, **options)

    def gcn(self, **options):
        return Adapter(self.home).gcn(WIDTH, 2, torch.float32, **{"variant": "sym"} | options)

    def cheb(self, K=2, **options):
        return Adapter(self.home).cheb(WIDTH, 2, K, torch.float32, **options)

    def still_works(self):
        """Each node averages itself and the next."""
        close(self.graph.operator() @ self.x, (self.x + (self.x + 1) % self.count) / 2, 1e-6)


def explained(r):
    layer = r.gcn()
    masks = importlib.import_module("torch_geometric.explain.algorithm.utils")
    masks.set_masks(layer, torch.ones(2), r.edges)
    return r.call(layer)


def coarsened(r):
    return r.ours.coarsen(*[r.x, r.graph][:: 1 if r.home == "pyg" else -1])


def temporal(r):
    return r.call(r.ours.TemporalChebConv(WIDTH, 2, 2), torch.ones(1, 2, WIDTH, 1))


# The homes that have it, the call, and words of the message.
REFUSED = {
    "exact": ("core", lambda r: r.graph.scaled_laplacian(lambda_max="exact"), "Pass a number"),
    "dense": ("core", lambda r: r.graph.operator().to_dense(), "Multiply by it"),
    "pickle": ("core", lambda r: pickle.dumps(r.graph), "Store its edges"),
    "exact layer": ("pyg dgl", lambda r: r.call(r.cheb(lambda_max="exact")), "Pass a number"),
    "exact by default": ("pyg dgl", temporal, "Pass a number"),
    "coarsen": ("pyg dgl", coarsened, "whole graph"),
    "classifier": ("pyg dgl", lambda r: r.call(r.ours.GraphClassifier(3, 2, 2, 2)), "whole graph"),
    "degree": ("pyg dgl", lambda r: r.call(r.gcn(), degree=r.weight), "Leave it out"),
    "explainer": ("pyg", explained, "whole graph"),
    "batch": (
        "pyg",
        lambda r: r.call(r.cheb(normalization=None), batch=r.edges[0] * 0 + 1),
        "whole",
    ),
    "flow": ("pyg", lambda r: r.call(r.gcn(flow="target_to_source")), "flip"),
}


def refused(group, home, name):
    error = outcome(REFUSED[name][1], ring := Ring(group, home))
    ring.still_works()
    return error


def rows(table):
    return marked((home, name) for name, row in table.items() for home in row[0].split())


@pytest.mark.parametrize(("home", "name"), rows(REFUSED))
def test_what_needs_the_whole_graph_says_what_to_do(ranks, home, name):
    for error in ranks.run(2, refused, home, name):
        assert isinstance(error, ValueError)
        assert REFUSED[name][2] in str(error)


def learned_weights_go_bad(r, bad):
    graph = r.shard(weight=(weight := torch.ones(2, requires_grad=True)))
    weight.data[0] = torch.nan if bad else 1
    return graph.operator() @ r.x


def unreached(r, bad):
    r.graph = r.shard(r.edges[:, bad:])
    return r.call(r.gcn(variant=None))


def per_feature(r, bad):
    return r.call(r.gcn(variant=None), None, torch.ones(2, 2) / (1 - bad))


def underflow(r, bad):
    return r.call(r.cheb(), lambda_max=1e-50 if bad else 3.0)


def beside_on_one(r, bad):
    return r.call(r.gcn(), None, r.weight if bad else None)


def stepped(r, bad):
    M = r.shard(weight=(weight := torch.ones(2, requires_grad=True))).operator()
    out = M @ r.x
    if bad:
        weight.detach().add_(1)
    try:
        out.sum().backward()
    except RuntimeError as error:
        return error


def learned_degrees(r, bad):
    graph = r.shard(weight=(weight := torch.ones(2, requires_grad=True)))
    weight.data[0] = torch.nan if bad else 1
    return gcn_ext.degree(graph)


def stacked(r, bad):
    return r.graph.operator() @ torch.ones(2 + bad, 2, 3 - bad)


def model(name, **options):
    """Calls a model, with features that are too narrow."""
    return lambda r, bad: r.call(getattr(r.ours, name)(WIDTH, 2, 2, **options), r.x[:, bad:])


def dropping(r, bad):
    return r.call(r.ours.GCN(WIDTH, 2, 2, input_dropout=0.5), r.x.numpy() if bad else r.x)


def offset(src, dst):
    return lambda r, bad: r.shard(r.edges + bad * torch.tensor([[src], [dst]]))


# The same, for a call that is bad where its second argument is 1 and not 0.
BAD = {
    "foreign edge": ("core", offset(0, -1), "destination's rank"),
    "large id": ("core", offset(6, 0), "edge_index"),
    "negative id": ("core", offset(-6, 0), "edge_index"),
    "float ids": ("core", lambda r, bad: r.shard(r.edges / 1 if bad else None), "edge_index"),
    "size": ("core", lambda r, bad: r.shard(size=2 - 3 * bad), "num_local_nodes"),
    "few weights": ("core", lambda r, bad: r.shard(weight=r.weight[bad:]), "edge_weight"),
    "infinity": ("core", lambda r, bad: r.shard(weight=r.weight / (1 - bad)), "edge_weight"),
    "no weights": ("core", lambda r, bad: r.shard(weight=None if bad else r.weight), "all ranks"),
    "learned NaN": ("core", learned_weights_go_bad, "edge_weight"),
    "degree": ("core", lambda r, bad: r.shard(weight=r.weight - 5 * bad).operator(), "negative"),
    "variant": ("core", lambda r, bad: r.graph.operator("rw" + "?" * bad), "variant"),
    "rows": ("core", lambda r, bad: r.graph.operator() @ r.x[bad:], "has 1 nodes"),
    "width": ("core", lambda r, bad: r.graph.operator().T @ r.x[:, bad:], "disagree"),
    "batch for width": ("core", stacked, "disagree"),
    "dtype": ("core", lambda r, bad: r.graph.operator() @ [r.x, r.x.double()][bad], "disagree"),
    "coefficients": (
        "core",
        lambda r, bad: gcn_ext.polynomial(r.graph.operator(), r.x, [[1, 2], "no"][bad]),
        "coefficients",
    ),
    "layer's rows": ("pyg dgl", lambda r, bad: r.call(r.gcn(), r.x[bad:]), "has 1 nodes"),
    "layer's width": ("pyg dgl", lambda r, bad: r.call(r.cheb(), r.x[:, bad:]), "features"),
    "no exchange": ("pyg dgl", lambda r, bad: r.call(r.cheb(K=1), r.x[:, bad:]), "features"),
    "beside": ("pyg dgl", lambda r, bad: r.call(r.gcn(), None, r.weight / (1 - bad)), "weight"),
    "lambda": ("pyg dgl", lambda r, bad: r.call(r.cheb(), lambda_max=2 - 3 * bad), "lambda_max"),
    "GCN": ("pyg dgl", model("GCN"), "features"),
    "ChebNetII": ("pyg dgl", model("ChebNetII"), "features"),
    "input dropout": ("pyg dgl", dropping, "ndarray"),
    "46 per feature": ("dgl", per_feature, "edge_weight"),
    "46 underflow": ("pyg dgl", underflow, "lambda_max"),
    "46 weights on one rank": ("pyg dgl", beside_on_one, "edge_weight"),
    "46 another λ": ("pyg dgl", lambda r, bad: r.call(r.cheb(), lambda_max=2 + bad), "lambda_max"),
    "46 another variant": ("core", lambda r, bad: r.graph.operator(["rw", "sum"][bad]), "variant"),
    "46 a gradient on one rank": (
        "core",
        lambda r, bad: r.graph.operator() @ r.x.clone().requires_grad_(bool(bad)),
        "gradient",
    ),
    "46 a step on one rank": ("core", stepped, "each step"),
    "46 degrees": ("core", learned_degrees, "edge_weight"),
    "unreached node": ("dgl", unreached, "without in-edges"),
}


def bad_on_one_rank(group, home, name):
    ring, call = Ring(group, home), BAD[name][1]
    error = outcome(call, ring, int(ring.rank == 1))
    call(ring, 0)
    ring.still_works()
    return error if isinstance(error, Exception) else None


@pytest.mark.parametrize(("home", "name"), rows(BAD))
def test_bad_input_on_one_rank_raises_on_all_and_the_next_call_works(ranks, home, name):
    if "a step" in name and private.saved_tensor_hooks(False) is not None:
        pytest.skip("this torch does not tell of its hooks, so only a second backward pass raises")
    errors = ranks.run(3, bad_on_one_rank, home, name)
    assert all(BAD[name][2] in str(error) for error in errors), errors
    assert all(isinstance(errors[1], type(error)) for error in errors)


def written_before_backward(group, home, name):
    ring, found = Ring(group, home), []
    torch.manual_seed(0)
    _, call = build(home, name, "sum")
    for factor in 1, 5:
        x, weight = ring.x.double().requires_grad_(), ring.weight.double()
        out = call(x, ring.graph, weight)
        weight.mul_(factor)
        found.append(torch.autograd.grad(out.sum(), x)[0])
    return found


@pytest.mark.parametrize(
    ("home", "name"), marked([("pyg", "GCNConv"), ("pyg", "APPNP"), ("dgl", "APPNPConv")])
)
def test_43_weights_beside_a_shard_may_be_written_before_the_backward_pass(ranks, home, name):
    for pair in ranks.run(2, written_before_backward, home, name):
        close(*pair)


def test_shard_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        shard(torch.tensor([[0], [0]]), num_local_nodes=1)


def past_32_bits(group):
    """Only edges are held, so a rank may own far more nodes than it has memory for."""
    size, rank = 2**30, dist.get_rank(group)
    edges = torch.tensor([[(rank + 1) % 4 * size + 5], [rank * size]])
    graph = shard(edges, num_local_nodes=size, group=group)
    return graph.num_nodes, graph.num_edges


def test_ids_may_pass_32_bits(ranks):
    assert ranks.run(4, past_32_bits) == ((2**30, 1),) * 4


def killed_in_backward(group):
    ring = Ring(group, "core")
    M = ring.graph.operator()
    hidden = M @ ring.x.requires_grad_()
    if ring.rank == 2:
        hidden.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    (M @ hidden).sum().backward()


def test_a_killed_rank_fails_the_others_before_any_timeout(ranks):
    errors = [error for _, error in ranks.attempt(4, killed_in_backward)]
    assert errors.pop(2) == "died"
    assert all("RuntimeError" in str(error) for error in errors), errors
