"""The models, less the calling of a framework's layers."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from gcn_ext import checks
from gcn_ext.core.coarsening import POOLS, pool
from gcn_ext.graph.graph import Graph
from gcn_ext.graph.validation import graph_count
from gcn_ext.nn.coarsening import coarsen
from gcn_ext.nn.drop_in import AnyLayer
from gcn_ext.nn.dropout import Dropout
from gcn_ext.nn.layer import Layer
from gcn_ext.nn.modules import plain_linear
from gcn_ext.operator.bound import linear
from gcn_ext.runtime.mode import find_mode, outside_compiler

_PYG_OPTIONS = "act", "act_first", "act_kwargs", "norm", "norm_kwargs", "jk"


class _Model(nn.Module):
    _layer: ClassVar[Callable[..., nn.Module]]
    __prepare_scriptable__: Any = Layer.__prepare_scriptable__

    def reset_parameters(self) -> None:
        """Draw all parameters again."""
        for child in self.children():
            for module in child if isinstance(child, nn.ModuleList) else [child]:
                if callable(reset := getattr(module, "reset_parameters", None)):
                    reset()

    def _new_layer(self, *sizes: int, **options: Any) -> nn.Module:
        try:
            return type(self)._layer(*sizes, **options)
        except TypeError as error:
            # A layer may pass keywords on to its base class, so its signature does not list them.
            unknown = [name for name in options if f"keyword argument {name!r}" in str(error)]
            if not unknown:
                raise
        fix = "Remove it, or correct its spelling."
        if unknown[0] in _PYG_OPTIONS:
            fix = "PyG's own `GCN` does: build that one, and pass it to `gcn_ext.convert`."
        raise TypeError(
            f"Neither `{type(self).__name__}` nor its layers take `{unknown[0]}`. {fix}"
        )


def _widths(sizes: tuple[int, int, int], num_layers: int) -> list[tuple[int, int]]:
    checks.count("hidden_channels", sizes[1])
    widths = [sizes[0], *[sizes[1]] * (checks.count("num_layers", num_layers) - 1), sizes[2]]
    return list(zip(widths, widths[1:]))


class _Stack(_Model):
    """Graph layers with ReLU and dropout between them."""

    def __init__(
        self, sizes: tuple[int, int, int], num_layers: int, dropout: float, options: dict[str, Any]
    ) -> None:
        widths = _widths(sizes, num_layers)
        checks.probability("dropout", dropout)
        super().__init__()
        self.in_channels, self.hidden_channels, self.out_channels = sizes
        self.num_layers, self.dropout = len(widths), Dropout(dropout)
        self.convs = nn.ModuleList(self._new_layer(a, b, **options) for a, b in widths)


class GCNBase(_Stack):
    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        dropout: float = 0.0,
        *,
        input_dropout: float = 0.0,
        variant: str | None = "sym",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            in_channels: Features per input node.
            hidden_channels: Width between layers.
            num_layers: The number of layers.
            out_channels: Width of the logits. `hidden_channels` by default.
            dropout: Dropout after each ReLU.
            input_dropout: Dropout on the input, which may be sparse.
            variant: The layers' variant.
            **kwargs: Passed to each layer.
        """
        checks.probability("input_dropout", input_dropout)
        last = hidden_channels if out_channels is None else out_channels
        sizes = in_channels, hidden_channels, last
        super().__init__(sizes, num_layers, dropout, {"variant": variant, **kwargs})
        self.input_dropout = Dropout(input_dropout)

    def _run(self, x: Tensor, convolve: Callable[[int, nn.Module, Tensor], Tensor]) -> Tensor:
        for i, conv in enumerate(self.convs):
            x = convolve(i, conv, self.dropout(x.relu()) if i else self.input_dropout(x))
        return x


class ChebNetBase(GCNBase):
    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        dropout: float = 0.0,
        *,
        input_dropout: float = 0.0,
        K: int = 3,
        variant: str | None = "laplacian_sym",
        **kwargs: Any,
    ) -> None:
        """Takes the arguments of `GCN`, and `K`, the number of terms in each layer."""
        sizes = in_channels, hidden_channels, num_layers, out_channels
        super().__init__(
            *sizes, dropout, input_dropout=input_dropout, variant=variant, K=K, **kwargs
        )


class ChebNetIIBase(_Model):
    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        dropout: float = 0.0,
        *,
        input_dropout: float = 0.0,
        filter_dropout: float = 0.0,
        K: int = 11,
        **kwargs: Any,
    ) -> None:
        """Takes the arguments of `GCN`, with `num_layers` counting the linear layers.

        Args:
            filter_dropout: Dropout before the filter.
            K: The filter's number of values.
            **kwargs: Passed to the filter, a `ChebIIConv`.
        """
        last = hidden_channels if out_channels is None else out_channels
        sizes = checks.count("in_channels", in_channels), hidden_channels, last
        widths = _widths(sizes, num_layers)
        checks.count("out_channels", last)
        checks.probability("dropout", dropout)
        checks.probability("input_dropout", input_dropout)
        checks.probability("filter_dropout", filter_dropout)
        super().__init__()
        self.in_channels, self.hidden_channels, self.out_channels = sizes
        self.num_layers, self.lins = len(widths), nn.ModuleList(nn.Linear(*w) for w in widths)
        self.input_dropout, self.dropout = Dropout(input_dropout), Dropout(dropout)
        self.filter_dropout = Dropout(filter_dropout)
        self.filter = self._new_layer(K, **kwargs)

    def _transform(self, name: str, x: Tensor) -> Tensor:
        """All that comes before the filter."""
        checks.features(name, x)
        mode = find_mode(x.device)
        for i, lin in enumerate(self.lins):
            x = self.dropout(x.relu()) if i else self.input_dropout(x)
            if (found := plain_linear(lin, (nn.Linear,))) is None:
                x = lin(x)
            else:
                checks.fits(name, x, found[0], found[0].size(1))
                x = linear(x, *found, mode).to(x.dtype)
        return self.filter_dropout(x)


class ClassifierBase(_Stack):
    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        dropout: float = 0.0,
        *,
        pool_levels: int = 1,
        readout: str = "mean",
        variant: str | None = "sym",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            in_channels: Features per input node.
            hidden_channels: Width of the GCN layers.
            num_layers: The number of GCN layers.
            out_channels: The number of classes.
            dropout: Dropout after each ReLU.
            pool_levels: The number of coarsenings, spread evenly between the layers.
            readout: `"mean"`, `"max"` or `"sum"` over each graph's nodes.
            variant: The layers' variant.
            **kwargs: Passed to each layer.
        """
        checks.count("out_channels", out_channels)
        pool_levels = checks.count("pool_levels", pool_levels, least=0)
        checks.choice("readout", readout, POOLS)
        sizes = in_channels, hidden_channels, hidden_channels
        super().__init__(sizes, num_layers, dropout, {"variant": variant, **kwargs})
        if pool_levels and num_layers == 1:
            raise ValueError(
                f"`pool_levels={pool_levels}` goes between layers, but `num_layers` is 1. Add a "
                "layer, or pass `pool_levels=0`."
            )
        self.out_channels, self.pool_levels, self.readout = out_channels, pool_levels, readout
        self.lin = nn.Linear(hidden_channels, out_channels)
        # The layer that each coarsening comes before.
        spacing = (num_layers - 1) / (pool_levels + 1)
        self._coarsen_before = [1 + int(spacing * (level + 1)) for level in range(pool_levels)]
        for conv in self.convs[min(self._coarsen_before, default=num_layers) :]:
            self._sees_coarse_graph(conv)

    def predict_proba(self, *args: Any, **kwargs: Any) -> Tensor:
        """Class probabilities, from the arguments of `forward`."""
        return self(*args, **kwargs).softmax(-1)

    def _convolve(self, conv: nn.Module, x: Tensor, graph: object, weight: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _sees_coarse_graph(self, conv: AnyLayer) -> None:
        """Called once for each layer that comes after a coarsening."""

    def _run(
        self, x: Tensor, given: object, weight: Tensor | None, graph: Graph, size: int | None
    ) -> Tensor:
        """The logits of `size` graphs. `graph` was read from the caller's `given` and `weight`."""
        graph.edges.require_whole("`GraphClassifier`")
        size = outside_compiler(_count_graphs)(graph) if size is None else size
        samples, is_batch = x.shape[:-2], graph.batch is not None
        for i, conv in enumerate(self.convs):
            for _ in range(self._coarsen_before.count(i)):
                coarse = coarsen(graph, x, "max", size)
                size, x, weight = size * x.shape[:-2].numel(), coarse.x, None
                given, graph = outside_compiler(_coarse_graph)(*coarse[1:4])
            x = self.dropout(self._convolve(conv, x, given, weight).relu())
        out = self.lin(pool(x, graph.graph_ids(), size, self.readout))
        return out.reshape(*samples, *[-1] * is_batch, out.size(-1)) if samples else out


def _count_graphs(graph: Graph) -> int:
    return 1 if graph.batch is None else graph_count(graph.batch, find_mode(graph.edges.device))


def _coarse_graph(edge_index: Tensor, weight: Tensor, batch: Tensor) -> tuple[Graph, Graph]:
    """A graph for the layers, and the same with its weights read for the next coarsening."""
    graph = Graph(edge_index, weight, batch=batch)
    return graph, graph.current(find_mode(batch.device))
