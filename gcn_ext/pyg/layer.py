"""What the PyG layers share: fused propagation, unless someone has a hand in message passing."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import Linear, MessagePassing, SumAggregation
from torch_geometric.typing import OptTensor
from torch_geometric.utils import spmm

from gcn_ext import checks, modes
from gcn_ext.core.conventions import VARIANTS
from gcn_ext.core.operator import Operator
from gcn_ext.kernels import csr
from gcn_ext.kernels.backend import Backend
from gcn_ext.kernels.snapshot import Snapshot
from gcn_ext.modes import member
from gcn_ext.nn.layer import Activation, Layer, plain_weight
from gcn_ext.pyg.graph import read_graph
from gcn_ext.pyg.messages import Messages

_LINEAR = (Linear, torch.nn.Linear)
_AGGREGATE, _UPDATE = MessagePassing.aggregate, MessagePassing.update
_PROPAGATE = MessagePassing.propagate
_FUSED = ("add", "sum", "mean", "min", "max")


class Passing(Layer, MessagePassing):
    """The part of a layer that deals with `MessagePassing`."""

    _weight_argument: ClassVar[str] = "edge_weight"  # what `message` calls the matrix's entries
    _stock_message: ClassVar[Any]
    normalize, improved = True, False  # for a layer whose built-in lacks the option
    _bypassed: ClassVar[int | None] = None  # from which of its `lins` the built-in skips hooks

    # PyG generates a `propagate` for each class, for TorchScript. A subclass then takes its
    # parent's generated one for the general one, and explainers' masks are silently ignored.
    propagate = _orig_propagate = _jinja_propagate = MessagePassing.propagate

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_replaces" in vars(cls):
            cls._stock_message = cls._replaces.message

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        pass

    def message_and_aggregate(self, adj_t: Tensor, x: Tensor) -> Tensor:
        return spmm(adj_t, x, reduce="sum" if _sums(self) else self.aggr)

    # PyG reads this signature, and PyG 2.6 crashes on both `Any` and `Tensor | None`.
    def explain_message(
        self, inputs: Tensor, dim_size: int, entry_mask: OptTensor = None
    ) -> Tensor:
        if entry_mask is None:  # a subclass's own `forward` has called `propagate`
            return super().explain_message(inputs, dim_size)
        return (inputs.movedim(self.node_dim, -1) * entry_mask).movedim(-1, self.node_dim)

    @classmethod
    def _could_differ(cls, layer: Any) -> str | None:
        skipped = [] if cls._bypassed is None else layer.lins[cls._bypassed :]
        if any(modes.hooked(lin, globally=False) and not _is_lazy(lin) for lin in skipped):
            return "hooks on its later `lins`, which the built-in skips, could answer differently"
        return None

    @classmethod
    def _cannot_gain(cls, layer: Any) -> str | None:
        if not _sums(layer):
            return f"`aggr={layer.aggr!r}` runs edge by edge, so it has nothing to gain"
        if layer.decomposed_layers > 1:
            return "`decomposed_layers` runs edge by edge, so it has nothing to gain"
        return None

    def _adopt(self) -> None:
        super()._adopt()
        for name in [name for name in vars(self) if name.startswith("_cached_")]:
            setattr(self, name, None)
        _rebind(self)

    def _abandon(self) -> None:
        self.__dict__.pop("_loops_chosen", None)
        if getattr(self, "cached", False):
            self.cached = False
        super()._abandon()
        _inspect(self)

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        rule, found = VARIANTS[variant], dict[str, object]()
        if not _sums(self):
            found["aggr"] = self.aggr
        if not self.normalize and rule.dst_power:
            found["normalize"] = False
        if self._chose_loops() and bool(self.add_self_loops) != bool(rule.fill):
            found["add_self_loops"] = self.add_self_loops
        return found

    def _chose_loops(self) -> bool:
        """Whether the caller set `add_self_loops` to other than its default."""
        return not getattr(self, "add_self_loops", True)

    def _inward(self, x: Any, name: str = "x") -> Tensor:
        checks.features(name, x)
        dim, count = self.node_dim, x.ndim
        if dim == -2:
            return x
        if not -count <= dim < count or dim % count == count - 1:
            raise ValueError(
                f"`node_dim={dim}` must come before the features, but `x` is {checks.describe(x)}."
            )
        return x if count == 2 else x.movedim(dim, -2)

    def _sources(self, x: Any) -> tuple[Tensor, Any]:
        """`_inward` of features or of a pair's sources, and the `pair` that `read_graph` takes."""
        if not isinstance(x, (tuple, list)) or len(x) != 2:
            return self._inward(x), None
        x, x_dst = x if self.flow == "source_to_target" else x[::-1]
        return self._inward(x), (None if x_dst is None else self._inward(x_dst).size(-2),)

    def _outward(self, out: Tensor, x: Tensor, activation: Activation = None) -> Tensor:
        if out.dtype != x.dtype:
            out = out.to(x.dtype)
        if out.ndim > 2:
            out = out.movedim(-2, self.node_dim).contiguous()
        return out if activation is None else activation(out)

    def _weights(self, lins: Sequence[Any], x: Tensor, biased: bool = False) -> list[Any]:
        """The weights of `lins`, or if using those would differ from calling them, functions."""
        weights: list[Any] = []
        for lin in lins:
            weights.append(weight := plain_weight(lin, _LINEAR))
            if weight is None or not (biased or member(lin, "bias") is None):
                break
        else:
            checks.fits("x", x, weights[0], weights[0].shape[1])
            return weights
        if not (lazy := [lin for lin in lins if _is_lazy(lin)]):
            return [self._caller(lin, x) for lin in lins]
        for lin in lazy:
            lin.initialize_parameters(lin, (x,))
        self._initialise(with_bias=False)
        return self._weights(lins, x, biased)

    def _convention(self, graph: Snapshot, origin: str) -> str:
        """The row of the table that PyG's `gcn_norm` amounts to, with this layer's options."""
        if not self.normalize:
            return "unnormalised"
        square = graph.edges.kind == "square"
        if not getattr(self, "add_self_loops", False):
            return "pyg no loops" if square else "in and out degrees"
        if not square:
            raise ValueError(
                "This graph joins two different sets of nodes, so it can have no self-loops. "
                "Construct the layer with `add_self_loops=False`."
            )
        return "pyg " + origin + (" improved" if self.improved else "")

    def _operator(
        self, x: Tensor, graph: Any, weight: Any, degree: Any = None, pair: Any = None
    ) -> Operator:
        """This layer's M, on the caller's graph over `x`."""
        graph, origin = read_graph(graph, weight, x, None, self.flow != "source_to_target", pair)
        if degree is not None:
            degree = checks.vector("degree", degree, x.size(-2), "input node", x.device)
        convention = (
            self._convention(graph, origin) if self.variant is None else self._variant_or("")
        )
        return self._routed(x, graph, origin, convention, degree)

    def _routed(
        self,
        x: Tensor,
        graph: Snapshot,
        origin: str,
        convention: str,
        degree: Any,
        lambda_max: Any = None,
    ) -> Operator:
        if self._walks:
            checks.square("edge_index", graph.edges.kind, "A layer that walks several steps")
        if (watched := self._watched(origin)) is None:
            return Operator(graph, convention, x.dtype, degree, lambda_max, self._backend)
        if watched == "matrix" and not self.fuse:  # it was made as a built-in that had none
            _inspect(self)
        operator = Messages(graph.listed(), convention, x.dtype, degree, lambda_max)
        return operator.through(self, watched == "matrix")

    def _backend(self, x: Tensor) -> Backend:
        return csr.backend(self.message_and_aggregate)

    def _watched(self, origin: str) -> str | None:
        """What someone has to see or change: each edge's "messages", the "matrix", or nothing."""
        cls, own, aggregation = type(self), self.__dict__, member(self, "aggr_module")
        fuses = origin != "edge_index" and self.fuse and not self.explain  # as the built-in would
        try:
            on_matrix = (
                self._message_and_aggregate_forward_pre_hooks
                or self._message_and_aggregate_forward_hooks
                or cls.message_and_aggregate is not Passing.message_and_aggregate
                or (fuses and "message_and_aggregate" in own)
            )
            if not (on_matrix and fuses) and (
                self.explain
                or self.decomposed_layers > 1
                or self._propagate_forward_pre_hooks
                or self._propagate_forward_hooks
                or self._message_forward_pre_hooks
                or self._message_forward_hooks
                or self._aggregate_forward_pre_hooks
                or self._aggregate_forward_hooks
                or cls.message is not cls._stock_message
                or cls.aggregate is not _AGGREGATE
                or cls.update is not _UPDATE
                or cls.propagate is not _PROPAGATE
                or "message" in own
                or "aggregate" in own
                or "update" in own
                or ("propagate" in own and not _is_stock(self.propagate))
                or type(aggregation) is not SumAggregation
                or modes.hooked(aggregation)
                or "reduce" in aggregation.__dict__
            ):
                return "messages"
        except AttributeError:  # this PyG keeps its hooks elsewhere, so there may be some
            return "matrix" if fuses else "messages"
        return "matrix" if on_matrix and self.flow == "source_to_target" else None

    def __repr__(self) -> str:
        return (super().__repr__()[:-1] + self._variant_repr() + ")").replace("(, ", "(")


def _sums(layer: Any) -> bool:
    return type(layer.aggr_module) is SumAggregation


def _is_lazy(lin: Any) -> bool:
    return type(lin) is Linear and lin.in_channels <= 0 and is_lazy(lin.weight)


def _is_stock(propagate: Any) -> bool:
    """Whether it is PyG's own, which PyG binds to a layer whenever explaining starts or stops."""
    function = getattr(propagate, "__func__", None)
    generated = getattr(function, "__module__", "").endswith("_propagate")
    return function is MessagePassing.propagate or generated


def _rebind(layer: Any) -> None:
    """Let PyG redo, for the class that `layer` has now, what its two setters do."""
    own = layer.__dict__.pop("propagate", None)
    explain, parts = layer.explain, layer.decomposed_layers
    layer.explain, layer.decomposed_layers = None, 1
    layer.decomposed_layers, layer.explain = parts, explain
    if not explain and parts == 1:
        layer.__dict__.pop("propagate", None)
    if own is not None and not _is_stock(own):
        layer.propagate = own


def _inspect(layer: Any) -> None:
    """Let PyG read the signatures of the class that `layer` has now."""
    blank = object.__new__(type(layer))
    MessagePassing.__init__(blank)
    for name in "inspector", "_user_args", "_fused_user_args":
        setattr(layer, name, getattr(blank, name))
    layer.fuse = blank.fuse and (layer.aggr in _FUSED or isinstance(layer, Layer))
    _rebind(layer)
