"""The models, less the calling of a framework's layers."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcn_ext.core import checks
from gcn_ext.core.coarsening import POOLS, Coarse, coarsen, pool
from gcn_ext.core.graph import GraphInput


class FeatureDropout(nn.Dropout):
    """Dropout that also takes sparse features, and keeps their indices for the cache to find."""

    def forward(self, input: Tensor) -> Tensor:
        x = input
        if not self.training or not self.p:
            return x
        checks.features("x", x)
        if x.layout == torch.strided:
            return F.dropout(x, self.p)
        if x.layout == torch.sparse_coo:
            x = x.coalesce()
            values = F.dropout(x.values(), self.p)
            return torch.sparse_coo_tensor(
                x.indices(), values, x.shape, check_invariants=False, is_coalesced=True
            )
        x = x.to_sparse_csr()
        parts = x.crow_indices(), x.col_indices(), F.dropout(x.values(), self.p)
        return torch.sparse_csr_tensor(*parts, x.shape, check_invariants=False)


class _Stack(nn.Module):
    """Graph layers with ReLU and dropout between them."""

    _layer: ClassVar[Callable[..., nn.Module]]

    def __init__(
        self, sizes: tuple[int, int, int], num_layers: int, dropout: float, options: dict[str, Any]
    ) -> None:
        num_layers = checks.count("num_layers", num_layers)
        checks.count("hidden_channels", sizes[1])
        checks.probability("dropout", dropout)
        super().__init__()
        self.in_channels, self.hidden_channels, self.out_channels = sizes
        self.num_layers, self.dropout = num_layers, nn.Dropout(dropout)
        widths = [sizes[0], *[sizes[1]] * (num_layers - 1), sizes[2]]
        layers = [type(self)._layer(a, b, **options) for a, b in zip(widths, widths[1:])]
        self.convs = nn.ModuleList(layers)

    def reset_parameters(self) -> None:
        """Draw all parameters again."""
        for module in [*self.convs, *self.children()]:
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()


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
        self.input_dropout = FeatureDropout(input_dropout)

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

    def _convolve(self, conv: nn.Module, x: Tensor, graph: Any, weight: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _sees_coarse_graph(self, conv: Any) -> None:
        """Called once for each layer that comes after a coarsening."""

    def _graph_of(self, coarse: Coarse) -> Any:
        """The coarse graph in the framework's form."""
        raise NotImplementedError

    def _run(
        self, x: Tensor, graph: Any, weight: Tensor | None, given: GraphInput, size: int
    ) -> Tensor:
        """The logits of `size` graphs. `given` is the reading of `graph` and `weight`."""
        for i, conv in enumerate(self.convs):
            for _ in range(self._coarsen_before.count(i)):
                coarse = coarsen(given, x, "max")
                x, graph, weight, n = (
                    coarse.x,
                    self._graph_of(coarse),
                    coarse.edge_weight,
                    len(coarse.x),
                )
                given = GraphInput(
                    "src_dst", (coarse.edge_index,), n, n, "square", weight, coarse.batch
                )
            x = self.dropout(self._convolve(conv, x, graph, weight).relu())
        batch = (
            x.new_zeros(x.size(0), dtype=torch.long) if given.batch is None else given.batch.long()
        )
        return self.lin(pool(x, batch, size, self.readout))
