"""`convert` and `revert`, on either framework's built-in layers, and what a pickle names."""

import copy
import io
import pickle
import re
import warnings

import pytest
import torch
from adapters import Net, close, expected
from strategies import random_graph
from test_drop_in import LAYERS, Case, agree, param

import gcn_ext


def test_converting_halfway_through_training_changes_nothing(adapter, inputs):
    results = []
    for converting in False, True:
        torch.manual_seed(1)
        model, calls = Net(adapter), []
        optimiser, layer = torch.optim.Adam(model.parameters(), 0.01), model.gcn
        layer.register_forward_hook(
            lambda module, *_, calls=calls: calls.append(type(module).__module__)
        )
        for step in range(6):
            if converting and step == 3:
                assert gcn_ext.convert(model) is model
            optimiser.zero_grad()
            model(*inputs).square().sum().backward()
            optimiser.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)
    assert model.gcn is model.again is layer
    assert [name.startswith("gcn_ext") for name in calls] == [False] * 6 + [True] * 6
    assert not layer.bias.any()


def test_options_reach_their_layers_and_can_be_changed_later(adapter):
    model, graph = gcn_ext.convert(Net(adapter), variant="rw", lambda_max="exact"), random_graph()
    assert (model.gcn.variant, model.cheb.variant, model.cheb.lambda_max) == ("rw", None, "exact")
    gcn_ext.convert(model, variant="laplacian")
    model, x = copy.deepcopy(model), graph.features(3)
    close(adapter(model.gcn, x, *graph[1:]), expected(model.gcn, x, *graph[1:]))
    assert "variant='laplacian'" in repr(model)
    model.cheb.reset_parameters()


@pytest.mark.parametrize(
    ("layer", "option", "value"), [("gcn", "lambda_max", "exact"), ("cheb", "variant", "rw")]
)
def test_an_option_that_reaches_no_layer_is_named_in_the_one_warning(adapter, layer, option, value):
    alone, left = getattr(Net(adapter), layer), Net(adapter)
    other = left.cheb if layer == "gcn" else left.gcn
    other.forward = other.forward
    for model in alone, alone, left, torch.nn.Linear(2, 2):  # `alone` is ours the second time
        with pytest.warns(UserWarning, match=f"gave `{option}` to no layer") as caught:
            gcn_ext.convert(model, **{option: value})
        assert [warning.filename for warning in caught] == [__file__]
        assert ("left these" in str(caught[0].message)) == (model is left)
    quietly(Net(adapter), **{option: value})


def test_options_reach_our_layers_that_have_no_builtin_and_subclasses_of_ours(adapter):
    ours, mine = adapter.module, adapter.gcn(2, 2)
    mine.__class__ = cls = type("Mine", (type(mine),), {})
    model = torch.nn.ModuleList([ours.ChebIIConv(3), ours.TemporalChebConv(2, 2, 2), mine])
    quietly(model, variant="rw", lambda_max=1.5)
    assert (model[0].lambda_max, model[1].lambda_max) == (1.5, 1.5)
    assert (type(mine), mine.variant) == (cls, "rw")


def test_a_contradicted_variant_converts_nothing(adapter):
    model = torch.nn.ModuleList([Net(adapter), Net(adapter)])
    setattr(model[1].gcn, *{"pyg": ("normalize", False), "dgl": ("_norm", "left")}[adapter.name])
    with pytest.raises(ValueError, match=r"Cannot convert 1\.gcn.*contradicts"):
        gcn_ext.convert(model, variant="sym")
    assert not any(type(m).__module__.startswith("gcn_ext") for m in model.modules())


def cases(framework=""):
    return [param(case) for case in LAYERS if case.name.startswith(framework)]


def rows(*table):
    """Rows that start with a layer's name and options."""
    return [
        pytest.param(Case(name), *rest, marks=getattr(pytest.mark, name[:3]), id=name)
        for name, *rest in table
    ]


def quietly(model, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gcn_ext")
        return gcn_ext.convert(model, **options)


def names_in_pickle(value):
    """The names of ours that opening a pickle of `value` looks up."""
    found = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recording(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in found if "gcn_ext" in name}


def reopened(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("case", cases())
def test_there_and_back_with_the_same_numbers(case):
    builtin, layer, inputs = case.layer(ours=False), case.layer(ours=False), case.inputs()
    wanted = case.step(builtin, *inputs)
    assert type(quietly(quietly(layer))) is type(case.layer())
    for ours in reopened(layer), layer, case.layer():
        assert names_in_pickle(ours) == {f"gcn_ext.{case.name}"}
        agree(case.step(ours, *inputs), wanted)
        assert gcn_ext.revert(ours) is ours
        assert type(ours) is type(builtin)
        assert vars(ours).keys() == vars(builtin).keys()
        assert not names_in_pickle(ours)
        agree(case.step(reopened(ours), *inputs), wanted)
        agree(case.step(quietly(ours), *inputs), wanted)


@pytest.mark.parametrize("case", cases("pyg"))
def test_scripting_points_to_revert_and_works_after_it(case):
    model, inputs = torch.nn.ModuleList([case.layer()]), case.inputs()
    wanted = case.call(model[0], *inputs)
    with pytest.raises(TypeError, match=r"gcn_ext\.revert.*export"):
        torch.jit.script(model)
    agree([case.call(torch.jit.script(gcn_ext.revert(model)[0]), *inputs)], [wanted])


def test_scripting_a_model_of_ours_points_to_revert(adapter):
    for model in adapter.module.GCN(3, 3, 2), adapter.module.ChebIIConv(3), adapter.gcn(3, 3):
        with pytest.raises(TypeError, match=r"gcn_ext\.revert.*export"):
            torch.jit.script(model)


@pytest.mark.parametrize("case", cases("pyg"))
@pytest.mark.parametrize("masks_first", [False, True])
def test_a_reverted_layer_explains_and_keeps_its_hooks(case, masks_first):
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    inputs, results = case.inputs(), []
    mask = torch.rand(inputs[1].size(1))
    for layer in case.layer(), case.layer(ours=False):
        layer.register_message_forward_hook(lambda _, __, out: 2 * out)
        if masks_first:
            set_masks(layer, mask, inputs[1])
        set_masks(gcn_ext.revert(layer), mask, inputs[1])
        results.append(case.step(layer, *inputs))
        clear_masks(layer)
        results[-1] += case.step(layer, *inputs)
    agree(*results)


@pytest.mark.parametrize("case", cases("pyg"))
def test_a_reverted_layer_takes_a_sparse_matrix_as_the_builtin_does(case):
    (x, edges, weight), results = case.inputs(), []
    matrix = torch.sparse_coo_tensor(edges.flip(0), weight, (12, 12)).coalesce()
    for layer in gcn_ext.revert(case.layer()), case.layer(ours=False):
        calls = []
        layer.register_message_and_aggregate_forward_hook(lambda *_, c=calls: c.append(0))
        graph = edges if re.search("Cheb|ARMA", case.name) else matrix.to_sparse_csr()
        results.append([case.call(layer, x, graph), calls, layer.fuse])
    agree(*results)


DIFFERING = [
    ("pyg.GCNConv", {"improved": True}, "improved"),
    ("pyg.ChebConv", {"normalization": "rw"}, "normalization='rw'"),
    ("pyg.ChebConv", {"normalization": None}, "normalization=None"),
]
GAINLESS = [
    ("pyg.GCNConv", {"aggr": "max"}, "aggr='max'"),
    ("pyg.APPNP", {"aggr": "mean"}, "aggr='mean'"),
    ("pyg.GCNConv", {"decomposed_layers": 2}, "decomposed_layers"),
    ("pyg.SGConv", {"cached": True}, "cached"),
    ("pyg.SSGConv", {"cached": True}, "cached"),
    ("dgl.SGConv", {"cached": True}, "cached"),
]


@pytest.mark.parametrize(("case", "options", "reason"), rows(*DIFFERING, *GAINLESS))
def test_what_could_differ_or_cannot_gain_is_left_unless_forced(case, options, reason):
    left, plain = case.layer(False, **options), case.layer(False)
    model, builtin = torch.nn.ModuleDict({"left": left, "plain": plain}), type(left)
    with pytest.warns(UserWarning, match=f"left .*{reason}.*force=True") as caught:
        gcn_ext.convert(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert (type(left), type(plain)) == (builtin, type(case.layer()))
    assert type(quietly(model, force=True).left) is type(plain)


@pytest.mark.parametrize(("case", "options", "reason"), rows(*GAINLESS))
def test_what_cannot_gain_goes_there_and_back_all_the_same(case, options, reason):
    layer = case.layer(False, **options)
    case.call(layer, *case.inputs())  # what a `cached` layer keeps of this must not come back
    for change in lambda m: quietly(m, force=True), gcn_ext.revert, lambda m: m:
        inputs = case.inputs()
        agree(case.step(change(layer), *inputs), case.step(case.layer(False, **options), *inputs))


@pytest.mark.parametrize("case", [p for p in cases("pyg") if re.search("Cheb|TAG|Mix", p.id)])
def test_hooks_that_only_ours_would_run_keep_a_layer_as_it_is(case):
    builtin, ours = case.layer(ours=False), case.layer()
    for layer in builtin, ours:
        layer.lins[2].register_forward_hook(lambda _, __, out: 2 * out)
    with pytest.warns(UserWarning, match="hooks"):
        assert type(gcn_ext.convert(builtin)) is not type(ours)
    with pytest.raises(ValueError, match="hooks"):
        gcn_ext.revert(ours)


@pytest.mark.parametrize("case", cases())
def test_a_subclass_or_a_replaced_forward_is_never_touched(case):
    model = torch.nn.ModuleList(case.layer(ours) for ours in (False, False, True, True))
    for subclassed, wrapped in model[:2], model[2:]:
        subclassed.__class__ = type("Mine", (type(subclassed),), {})
        wrapped.forward = wrapped.forward
    before = list(map(type, model))
    with pytest.warns(UserWarning, match=r"0 \(Mine\).*subclass.*\n.*1 .*`forward`"):
        gcn_ext.convert(model, force=True)
    with pytest.raises(ValueError, match=r"2 \(Mine\).*subclass.*\n.*3 .*`forward`"):
        gcn_ext.revert(model)
    assert list(map(type, model)) == before


def test_a_model_with_nothing_to_convert_gets_a_warning():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="nothing to convert in Sequential") as caught:
        assert gcn_ext.convert(model) is model
    assert len(caught) == 1
    assert gcn_ext.revert(model) is model
    for tool in gcn_ext.convert, gcn_ext.revert:
        with pytest.raises(TypeError, match="`model`"):
            tool(model.state_dict())


CHANGES = ", so the answers would change"


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    rows(
        *DIFFERING,
        *((case.name, {"variant": "laplacian"}, f"`variant`{CHANGES}") for case in LAYERS),
        ("pyg.GCNConv", {"activation": torch.relu}, f"`activation`{CHANGES}"),
        ("pyg.ChebConv", {"lambda_max": "exact"}, f"`lambda_max`{CHANGES}"),
        ("dgl.ChebConv", {"lambda_max": 3.0}, f"`lambda_max`{CHANGES}"),
        (
            "dgl.GraphConv",
            {"bias_initializer": torch.nn.init.ones_},
            "`bias_initializer`.*no answer",
        ),
    ),
)
def test_a_refused_revert_changes_nothing(case, options, reason):
    model = torch.nn.ModuleList([case.layer(), case.layer(**options), case.layer()])
    before = [(type(layer), dict(vars(layer))) for layer in model]
    with pytest.raises(ValueError, match=f"unchanged:\\n  1 .*{reason}"):
        gcn_ext.revert(model)
    assert [(type(layer), vars(layer)) for layer in model] == before


@pytest.mark.parametrize("case", cases())
@pytest.mark.parametrize("variant", ["sum", "laplacian_sym"])
def test_taking_a_variant_off_again_gives_the_builtin_back(case, variant):
    variant = None if "Cheb" in case.name else variant  # `convert` gives those no variant
    layer, inputs = quietly(case.layer(ours=False), variant=variant), case.inputs()
    layer.variant = None
    agree(case.step(gcn_ext.revert(layer), *inputs), case.step(case.layer(ours=False), *inputs))


@pytest.mark.pyg
def test_add_self_loops_follows_a_variant_that_is_assigned():
    layer = gcn_ext.pyg.GCNConv(2, 2)
    for variant, loops in ("mean", False), ("sym", True), ("sum", False), (None, True):
        layer.variant = variant
        assert layer.add_self_loops is loops
    layer.add_self_loops = False
    layer.variant = "sym"
    layer.variant = None
    assert layer.add_self_loops is False


@pytest.mark.parametrize("variant", ["bogus", 0, ["sym"]], ids=str)
def test_a_bad_variant_that_is_assigned_is_named_at_the_call(adapter, variant):
    layer = adapter.gcn(2, 2)
    layer.variant = variant
    with pytest.raises(ValueError, match="`variant` must be one of"):
        adapter(layer, torch.ones(2, 2).double(), torch.tensor([[0, 1], [1, 0]]))


def test_what_has_no_builtin_is_not_reverted_and_pickles_by_its_public_name(adapter):
    ours, (x, edges, _) = adapter.module, Case("").inputs()
    for model in (
        *(
            cls(4, 4, 2, 2)
            for cls in (ours.GCN, ours.ChebNet, ours.ChebNetII, ours.GraphClassifier)
        ),
        ours.ChebIIConv(3),
        ours.TemporalChebConv(4, 4, 2),
    ):
        with pytest.raises(ValueError, match="no built-in"):
            gcn_ext.revert(model)
        model.graph = gcn_ext.Graph(edges)
        model.operator = model.graph.operator()
        model.operator @ x
        public = {f"gcn_ext.{name}" for name in gcn_ext.__all__}
        public |= {f"gcn_ext.{adapter.name}.{name}" for name in ours.__all__}
        assert f"gcn_ext.{adapter.name}.{type(model).__name__}" in names_in_pickle(model)
        assert names_in_pickle(model) <= public


def test_every_public_class_has_its_public_path():
    classes = [getattr(gcn_ext, name) for name in gcn_ext.__all__]
    assert {cls.__module__ for cls in classes if isinstance(cls, type)} == {"gcn_ext"}
