"""What every layer has: its options, its place beside a built-in, and its way to an operator."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gcn_ext import checks
from gcn_ext.core.conventions import VARIANTS, Convention
from gcn_ext.graph.graph import Graph
from gcn_ext.nn import twins
from gcn_ext.nn.drop_in import DropIn
from gcn_ext.operator.assemble import Recipe
from gcn_ext.operator.bound import BoundOperator
from gcn_ext.operator.variants import variant_rule
from gcn_ext.runtime.mode import USUAL, Mode, find_mode

Activation = Callable[[Tensor], Tensor] | None
Initializer = Callable[[Tensor], object] | None


class Pair(NamedTuple):
    """What a layer knows of a second set of nodes, when it is given a pair of features."""

    num_dst: int | None = None  # if the destinations' features tell it


class Layer(torch.nn.Module):
    """Mixed into each layer of both adapters."""

    # Class defaults, since a built-in's constructor resets parameters before these can be set.
    variant: str | None = None
    weight_initializer: Initializer = None
    bias_initializer: Initializer = None

    _drop_in: ClassVar[DropIn | None] = None  # a layer that has no built-in has none
    _variants: Collection[str] = VARIANTS
    _takes_lambda: ClassVar[bool] = False
    _multi_hop: ClassVar[bool] = False  # it propagates several times, so its graph must be square
    _builtin_fuses: ClassVar[bool] = False  # on a list of edges, it makes no messages
    _stored_as: ClassVar[str | None] = None  # its adapter and layout, if it has a twin
    _graph_argument: ClassVar[str]  # what `forward` calls the graph
    _outputs_name: ClassVar[str]  # the attribute that holds its number of outputs, if it has one
    _one_set_fix: ClassVar[str] = ""  # advice for a graph that was read as two sets of nodes

    if TYPE_CHECKING:  # the built-ins that this is mixed with carry no types

        def __getattr__(self, name: str) -> Any: ...

    def _after_convert(self) -> None:
        """Finish the work of `convert`, which has given a built-in layer this class."""

    def _after_revert(self) -> None:
        """Finish the work of `revert`, which has given this layer its built-in's class."""

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        """The built-in options of this layer that contradict `variant`."""
        return {}

    def _check_variant(self, variant: str | None) -> None:
        checks.choice(
            "variant", variant, [None, *self._variants] if self._drop_in else self._variants
        )

    def _set_variant(self, variant: str | None) -> None:
        self._check_variant(variant)
        if variant is not None and (found := self._contradictions(variant)):
            listed = " and ".join(f"`{name}={value!r}`" for name, value in found.items())
            raise ValueError(
                f"{listed} contradicts `variant={variant!r}`. Remove it, or pass `variant=None`."
            )
        self.variant = variant

    def _rule(self, graph: Graph, degree: Tensor | None = None) -> Convention:
        """How this layer normalises `graph`: by its variant, or else as its built-in does."""
        if self._multi_hop:
            what = "A layer that walks several steps"
            checks.square(self._graph_argument, graph.edges.kind, what, self._one_set_fix)
        cls = type(self)  # torch 2.7 cannot export a layer that reads these through `self`
        if (variant := self.variant) is None and cls._drop_in is not None:
            if degree is not None:
                raise ValueError(
                    "`degree` needs a `variant`. Construct the layer with `variant='sym'`."
                )
            return cls._drop_in.convention(self, graph)
        if not (isinstance(variant, str) and variant in cls._variants):  # it was assigned later
            self._check_variant(variant)
        return variant_rule(str(variant), graph, degree)

    def _operator(
        self,
        x: Tensor,
        given: object,
        weight: Tensor | None,
        degree: Tensor | None = None,
        pair: Pair | None = None,
    ) -> BoundOperator:
        """This layer's M for one call, on the graph that the caller has `given` over `x`.

        If the layer `_takes_shortcut`, it may be a `SmallOperator`, which has only some methods.
        """
        mode, may_be_usual = self._find_mode(x, given, weight)
        if may_be_usual and self._takes_shortcut() and degree is None:
            if small := self._read_small_graph(x, given, weight, mode, pair):
                return small.operator(self._rule(small))
        graph = self._read_graph(x, given, weight, mode, pair)
        if degree is not None:
            degree = checks.vector("degree", degree, x.size(-2), "input node", x.device)
        return self._bind(graph, Recipe(self._rule(graph, degree), degree), x.dtype, mode)

    def _takes_shortcut(self) -> bool:
        """False if its filter drops edges or keeps features, which a `SmallOperator` cannot."""
        return True

    def _find_mode(self, x: Tensor, given: object, weight: Tensor | None) -> tuple[Mode, bool]:
        """The mode of this call, and whether it is one in which to ask for the shortcut."""
        mode = find_mode(x.device)
        if not (mode.gpu and mode.caches):
            return mode, mode is USUAL
        # A filter propagates on the narrower side of its weight, unless a hook or autocast objects.
        *samples, _, inputs = x.shape
        narrow, wide = sorted((inputs, vars(self).get(self._outputs_name) or inputs))
        edges, fuses = self._count_edges(given) * math.prod(samples), self._builtin_fuses
        if not mode.is_small_for_gpu(edges * narrow, fuses):
            return mode, False
        if self.variant is None and not self._may_wait(weight):
            mode = mode.unchecked()  # a wait that the built-in lacks costs more than caching saves
        is_tiny = mode.is_tiny_for_gpu(edges * narrow)
        return mode, is_tiny and mode.is_small_for_gpu(edges * wide, fuses)

    # Each adapter supplies the methods from here to `_bind`.

    def _read_features(self, x: object, name: str = "x") -> Tensor:
        """The caller's features, checked, as [..., N, F]."""
        raise NotImplementedError

    def _result(self, out: Tensor, x: Tensor, activation: Activation = None) -> Tensor:
        """A filter's result in the caller's order of dimensions and the dtype of `x`, activated."""
        raise NotImplementedError

    def _read_graph(
        self, x: Tensor, given: Any, weight: Tensor | None, mode: Mode, pair: Pair | None = None
    ) -> Graph:
        raise NotImplementedError

    def _read_small_graph(
        self, x: Tensor, given: Any, weight: Tensor | None, mode: Mode, pair: Pair | None
    ) -> Any:
        """A `SmallGraph`, which conventions take for a `Graph`, or None for the general way."""
        raise NotImplementedError

    def _may_wait(self, weight: Tensor | None) -> bool:
        """Whether our checks may wait for a GPU, which is mostly where the built-in waits too."""
        raise NotImplementedError

    def _count_edges(self, given: object) -> float:
        """The edges of `given` if it is the framework's own list of them, or else infinity."""
        raise NotImplementedError

    def _bind(self, graph: Graph, recipe: Recipe, dtype: torch.dtype, mode: Mode) -> BoundOperator:
        """The operator, with the framework's kernels and as the layer's hooks need it."""
        raise NotImplementedError

    def _variant_repr(self) -> str:
        return "" if self.variant is None else f", variant={self.variant!r}"

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        """A view of each W_k as [out, in], and the bias."""
        raise NotImplementedError

    def _set_options(
        self, variant: str | None, activation: Activation, weights: Initializer, bias: Initializer
    ) -> None:
        self._set_variant(variant)
        checks.function("activation", activation, "`torch.relu` or `torch.nn.ReLU()`")
        checks.function("weight_initializer", weights, "`torch.nn.init.orthogonal_`")
        checks.function("bias_initializer", bias, "`torch.nn.init.zeros_`")
        self.weight_initializer, self.bias_initializer = weights, bias
        self._initialise()

    @torch.no_grad()
    def _initialise(self, with_bias: bool = True) -> None:
        """Apply the initialisers. Each sees [out, in], so that fan-in means what torch expects."""
        if self.weight_initializer is None and self.bias_initializer is None:
            return
        weights, bias = self._weights_and_bias()
        for weight in weights:
            if self.weight_initializer is not None and not is_lazy(weight):
                self.weight_initializer(
                    filled := weight.clone(memory_format=torch.contiguous_format)
                )
                weight.copy_(filled)
        if self.bias_initializer is not None and bias is not None and with_bias:
            self.bias_initializer(bias)

    def _as_function(
        self, module: Callable[[Tensor], Tensor], x: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """`module`, as a function of features that are [..., N, F]."""
        return lambda h: self._read_features(module(self._result(h, x)))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._stored_as is not None:
            getattr(destination, "_metadata", {}).get(prefix[:-1], {}).update(twins.record(self))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        if self._stored_as is not None:
            twins.accept(self, state_dict, prefix, local_metadata)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def __prepare_scriptable__(self) -> Any:
        raise TypeError(
            f"torch.jit.script cannot compile gcn_ext's {type(self).__name__}. Call "
            "`gcn_ext.revert(model)` first, or use `torch.export.export` in its place."
        )
