"""The models and coarsening, with PyG's calling convention."""

from torch import Tensor, nn

from gcn_ext import checks
from gcn_ext.core.coarsening import Coarse
from gcn_ext.graph import validation
from gcn_ext.graph.graph import Graph
from gcn_ext.nn import coarsening
from gcn_ext.nn.drop_in import AnyLayer
from gcn_ext.nn.models import ChebNetBase, ChebNetIIBase, ClassifierBase, GCNBase
from gcn_ext.pyg.graph import Adjacency, read_graph
from gcn_ext.pyg.layers.chebyshev import ChebConv, ChebIIConv
from gcn_ext.pyg.layers.gcn import GCNConv
from gcn_ext.runtime.entry import entry
from gcn_ext.runtime.mode import find_mode


class GCN(GCNBase):
    """`GCNConv` layers with ReLU and dropout between them. It loads a checkpoint of PyG's `GCN`."""

    _layer = GCNConv

    @entry
    def forward(
        self,
        x: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        degree: Tensor | None = None,
    ) -> Tensor:
        """Logits per node. See `GCNConv.forward`; `batch` changes nothing."""
        return self._run(x, lambda _, conv, h: conv(h, edge_index, edge_weight, degree=degree))


class ChebNet(ChebNetBase):
    """`ChebConv` layers with ReLU and dropout between them."""

    _layer = ChebConv

    @entry
    def forward(
        self,
        x: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """Logits per node. See `ChebConv.forward`."""
        return self._run(x, lambda _, conv, h: conv(h, edge_index, edge_weight, batch))


class ChebNetII(ChebNetIIBase):
    """Linear layers, then one learned `ChebIIConv`, named `filter` (He, Wei and Wen 2022)."""

    _layer = ChebIIConv

    @entry
    def forward(
        self,
        x: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """Logits per node. See `ChebConv.forward`."""
        return self.filter(self._transform("x", x), edge_index, edge_weight, batch)


class GraphClassifier(ClassifierBase):
    """`GCNConv` layers with coarsenings between them, a readout and a linear layer."""

    _layer = GCNConv

    def forward(
        self,
        x: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """Logits of shape [graphs, out]. Without `batch`, the input is one graph.

        For `x` of [B, N, in] they are [B, out], or with `batch`, [B, graphs, out].
        """
        checks.features("x", x, dim=3 if getattr(x, "ndim", 0) == 3 else 2)
        graph = _read_batch(edge_index, edge_weight, x, batch)
        size = edge_index.batch_size if isinstance(edge_index, Graph) and batch is None else None
        return self._run(x, edge_index, edge_weight, graph, size)

    def _convolve(self, conv: nn.Module, x: Tensor, graph: object, weight: Tensor | None) -> Tensor:
        return conv(x, graph, weight)

    def _sees_coarse_graph(self, conv: AnyLayer) -> None:
        conv.explain = False  # an explainer's mask is over the caller's edges


def coarsen(
    x: Tensor,
    edge_index: Adjacency,
    edge_weight: Tensor | None = None,
    batch: Tensor | None = None,
    *,
    pool: str = "max",
) -> Coarse:
    """Roughly halve a graph, by merging the ends of the edges of a heavy-edge matching.

    Args:
        x: Features, [N, F].
        edge_index: [2, E] ids, a sparse matrix read as [dst, src], or a `Graph`.
        edge_weight: [E] weights.
        batch: The graph of each node. A graph is coarsened alike in any batch.
        pool: `"max"`, `"mean"` or `"sum"` of the merged nodes' features.

    Returns:
        The named tuple `(x, edge_index, edge_weight, batch, cluster)`. `cluster[i]` is the node
            that node i became.
    """
    checks.features("x", x, dim=2)
    return coarsening.coarsen(_read_batch(edge_index, edge_weight, x, batch), x, pool)


@entry
def _read_batch(given: Adjacency, weight: Tensor | None, x: Tensor, batch: Tensor | None) -> Graph:
    mode, batch = find_mode(x.device), validation.batch(batch, x.shape[-2], x.device)
    return read_graph(given, weight, x, mode).with_batch(batch, mode)
