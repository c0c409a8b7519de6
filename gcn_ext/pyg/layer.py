"""What the PyG layers share."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.typing import OptTensor
from torch_geometric.utils import spmm

from gcn_ext import checks
from gcn_ext.core.conventions import VARIANTS
from gcn_ext.core.protocols import Kind, Weight
from gcn_ext.graph.graph import Graph
from gcn_ext.graph.ids import Form
from gcn_ext.kernels.sparse import csr
from gcn_ext.kernels.sparse.backend import Backend
from gcn_ext.nn.drop_in import AnyLayer
from gcn_ext.nn.layer import Activation, Layer, Pair
from gcn_ext.nn.modules import plain_linear
from gcn_ext.operator import small
from gcn_ext.operator.assemble import Recipe
from gcn_ext.operator.bound import BoundOperator, Builtin
from gcn_ext.pyg import hooks
from gcn_ext.pyg.conventions import is_lazy_linear, sums
from gcn_ext.pyg.graph import Adjacency, read_graph
from gcn_ext.pyg.messages import through_propagate
from gcn_ext.runtime.mode import Mode

_LINEAR = (Linear, torch.nn.Linear)
_FUSED = ("add", "sum", "mean", "min", "max")


class PyGLayer(Layer, MessagePassing):
    """The part of a layer that deals with `MessagePassing`."""

    _graph_argument, _one_set_fix = "edge_index", checks.AS_ONE_SET
    _outputs_name, _builtin_saves_x = "out_channels", False
    _weight_argument: ClassVar[str] = "edge_weight"  # what `message` calls the matrix's entries
    _stock_message: ClassVar[object]  # the `message` that a fused product stands for

    # PyG generates a `propagate` for each class, for TorchScript. A subclass then takes its
    # parent's generated one for the general one, and explainers' masks are silently ignored.
    propagate = _orig_propagate = _jinja_propagate = MessagePassing.propagate

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if (record := vars(cls).get("_drop_in")) is not None:
            cls._stock_message = record.builtin.message

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        pass

    def message_and_aggregate(self, adj_t: Tensor, x: Tensor) -> Tensor:
        return spmm(adj_t, x, reduce="sum" if sums(self) else self.aggr)

    _stock_message_and_aggregate = message_and_aggregate

    # PyG reads this signature, and PyG 2.6 crashes on both `Any` and `Tensor | None`.
    def explain_message(
        self, inputs: Tensor, dim_size: int, entry_mask: OptTensor = None
    ) -> Tensor:
        if entry_mask is None:  # a subclass's own `forward` has called `propagate`
            return super().explain_message(inputs, dim_size)
        return (inputs.movedim(self.node_dim, -1) * entry_mask).movedim(-1, self.node_dim)

    def _after_convert(self) -> None:
        for name in [name for name in vars(self) if name.startswith("_cached_")]:
            setattr(self, name, None)
        _rebind(self)

    def _after_revert(self) -> None:
        self.__dict__.pop("_loops_chosen", None)
        if getattr(self, "cached", False):
            self.cached = False
        _inspect(self)

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        rule, found = VARIANTS[variant], dict[str, object]()
        if not sums(self):
            found["aggr"] = self.aggr
        if not getattr(self, "normalize", True) and rule.dst_power:
            found["normalize"] = False
        if self._chose_loops() and bool(self.add_self_loops) != bool(rule.fill):
            found["add_self_loops"] = self.add_self_loops
        return found

    def _chose_loops(self) -> bool:
        """Whether the caller set `add_self_loops` to other than its default."""
        return not getattr(self, "add_self_loops", True)

    def _read_features(self, x: object, name: str = "x") -> Tensor:
        x = checks.features(name, x)
        dim, count = self.node_dim, x.ndim
        if dim == -2:
            return x
        if not -count <= dim < count or dim % count == count - 1:
            raise ValueError(
                f"`node_dim={dim}` must come before the features, but `x` is {checks.describe(x)}."
            )
        return x if count == 2 else x.movedim(dim, -2)

    def _read_sources(self, x: object) -> tuple[Tensor, Pair | None]:
        """The features, or those of a pair's sources, and the `pair` that `read_graph` takes."""
        if not isinstance(x, (tuple, list)) or len(x) != 2:
            return self._read_features(x), None
        x, x_dst = x if self.flow == "source_to_target" else x[::-1]
        x = self._read_features(x)
        return x, Pair(None if x_dst is None else self._read_features(x_dst).size(-2))

    def _result(self, out: Tensor, x: Tensor, activation: Activation = None) -> Tensor:
        if out.dtype != x.dtype:
            out = out.to(x.dtype)
        if out.ndim > 2:
            out = (out if self.node_dim == -2 else out.movedim(-2, self.node_dim)).contiguous()
        return out if activation is None else activation(out)

    def _weights(self, lins: Sequence[AnyLayer], x: Tensor, biased: bool = False) -> list[Weight]:
        """Each one's weight, or if any is hooked, replaced or has a stray bias, their calls."""
        weights: list[Weight] = []
        for lin in lins:
            if (found := plain_linear(lin, _LINEAR)) is None or not (biased or found[1] is None):
                break
            if not weights:
                checks.fits("x", x, found[0], found[0].shape[1])
            weights.append(found[0])
        else:
            return weights
        if not (lazy := [lin for lin in lins if is_lazy_linear(lin)]):
            return [self._as_function(lin, x) for lin in lins]
        for lin in lazy:
            lin.initialize_parameters(lin, (x,))
        self._initialise(with_bias=False)
        return self._weights(lins, x, biased)

    def _read_graph(
        self,
        x: Tensor,
        given: Adjacency,
        weight: Tensor | None,
        mode: Mode,
        pair: Pair | None = None,
    ) -> Graph:
        one_set = type(given) is not Tensor and self._builtin_needs_one_set()
        return read_graph(given, weight, x, mode, self.flow != "source_to_target", pair, one_set)

    def _read_small_graph(
        self, x: Tensor, given: Adjacency, weight: Tensor | None, mode: Mode, pair: Pair | None
    ) -> small.SmallGraph | None:
        if type(given) is not Tensor or given.layout is not torch.strided:
            return None
        if given.ndim != 2 or given.shape[0] != 2 or hooks.observed(self, False):
            return None
        sizes = (n := x.shape[-2]), n if pair is None or pair.num_dst is None else pair.num_dst
        form: Form = "src_dst" if self.flow == "source_to_target" else "dst_src"
        kind: Kind = "bipartite" if pair else "square"
        width = self._width(x, pair) if self._is_lean() else None
        return small.read_graph((given,), form, sizes, kind, weight, x, mode, width)

    # A module is slow to say that it lacks an attribute, so options are looked up in `vars`.

    def _is_lean(self) -> bool:
        """Whether its built-in does little else than pass messages once, and so is hard to beat."""
        return not (
            self._multi_hop or self.variant or self._adds_loops() or vars(self).get("cached")
        )

    def _width(self, x: Tensor, pair: Pair | None) -> int:
        """Its greater width, so that a wide model's narrow last layer shares the others' sort.

        One output is as fast unsorted, except on a pair, which may be propagated before the weight.
        """
        outputs = vars(self).get("out_channels", 0)
        return 1 if outputs == 1 and not pair else max(x.shape[-1], outputs)

    def _adds_loops(self) -> bool:
        return getattr(self, "normalize", True) and getattr(self, "add_self_loops", False)

    def _builtin_needs_one_set(self) -> bool:
        return self.variant is None and bool(self._multi_hop or self._adds_loops())

    def _may_wait(self, weight: Tensor | None) -> bool:
        """PyG itself waits to find self-loops. With `cached`, a wait spares normalising again."""
        keeps_degrees = vars(self).get("cached") and getattr(self, "normalize", True)
        return bool(self._adds_loops() or keeps_degrees)

    def _count_edges(self, given: object) -> float:
        if not isinstance(given, Tensor) or given.layout != torch.strided:
            return math.inf
        return given.numel() // 2

    def _bind(self, graph: Graph, recipe: Recipe, dtype: torch.dtype, mode: Mode) -> BoundOperator:
        if (observed := hooks.observed(self, graph.origin != "edge_index")) is None:
            saves_x = self._builtin_saves_x and self.variant is None
            lean = mode.compiled and self._is_lean()  # no other mode asks
            builtin = Builtin(self._backend, saves_x=saves_x, lean=lean)
            return BoundOperator(graph, recipe, dtype, mode, builtin)
        if observed == "matrix" and not self.fuse:  # its built-in had no `message_and_aggregate`
            _inspect(self)
        M = BoundOperator(graph.listed(mode), recipe, dtype, mode)
        return through_propagate(M, self, observed == "matrix")

    def _backend(self, device: torch.device, mode: Mode) -> Backend:
        """torch's CSR product. PyG's `spmm` ends in it too, but first zero-fills a spare buffer."""
        return csr.backend(self.message_and_aggregate) if mode.forced else csr.BACKEND

    def __repr__(self) -> str:
        return (super().__repr__()[:-1] + self._variant_repr() + ")").replace("(, ", "(")


def _rebind(layer: AnyLayer) -> None:
    """Let PyG redo, for the class that `layer` has now, what its two setters do."""
    own = layer.__dict__.pop("propagate", None)
    explain, parts = layer.explain, layer.decomposed_layers
    layer.explain, layer.decomposed_layers = None, 1
    layer.decomposed_layers, layer.explain = parts, explain
    if not explain and parts == 1:
        layer.__dict__.pop("propagate", None)
    if own is not None and not hooks.is_stock_propagate(own):
        layer.propagate = own


def _inspect(layer: AnyLayer) -> None:
    """Let PyG read the signatures of the class that `layer` has now."""
    blank = object.__new__(type(layer))
    MessagePassing.__init__(blank)
    for name in "inspector", "_user_args", "_fused_user_args":
        setattr(layer, name, getattr(blank, name))
    layer.fuse = blank.fuse and (layer.aggr in _FUSED or isinstance(layer, Layer))
    _rebind(layer)
