"""What the DGL layers share. `torch.compile` cannot trace a DGL graph, so it runs them eagerly."""

from typing import Any

import dgl
import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.core.operator import Operator
from gcn_ext.dgl import kernel
from gcn_ext.kernels.snapshot import Snapshot
from gcn_ext.nn.layer import Activation, Layer, plain_weight


class ArgumentError(ValueError, dgl.DGLError):
    """Bad input for which the built-in raises `DGLError`, so that either `except` catches it."""


class DGLLayer(Layer):
    _allow_zero_in_degree = True

    def _inward(self, x: Any, name: str = "feat") -> Tensor:
        if isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex()):
            dtypes = (parameter.dtype for parameter in self.parameters())
            x = x.to(next(dtypes, torch.get_default_dtype()))  # such as one-hot codes
        checks.features(name, x)
        return x if x.ndim == 2 else x.movedim(0, -2)

    def _outward(self, out: Tensor, x: Tensor, activation: Activation = None) -> Tensor:
        if out.dtype != x.dtype:
            out = out.to(x.dtype)
        if out.ndim > 2:
            out = out.movedim(-2, 0).contiguous()
        return out if activation is None else activation(out)

    def _linear(self, module: Any, x: Tensor, terms: int = 1) -> tuple[Any, Tensor | None]:
        """The weight and bias of `module`, or a function if it is more than those."""
        if (weight := plain_weight(module, (torch.nn.Linear,))) is None:
            return self._caller(module, x), None
        checks.fits("feat", x, weight, weight.shape[1] // terms)
        return weight, modes.member(module, "bias")

    def _operator(
        self,
        x: Tensor,
        graph: Snapshot,
        convention: str,
        degree: Any = None,
        lambda_max: Any = None,
    ) -> Operator:
        """The matrix of this layer's variant, or without one, of `convention`."""
        if self._walks:
            checks.square("graph", graph.edges.kind, "A layer that walks several steps")
        if (
            not self._allow_zero_in_degree
            and self.variant is None
            and _has_unreached_node(graph, x)
        ):
            raise ArgumentError(
                "`graph` has nodes without in-edges, whose output would be the bias alone. "
                "Construct the layer with `variant='sym'` or `allow_zero_in_degree=True`. For a "
                "DGL graph without weights, you can also pass `dgl.add_self_loop(graph)`."
            )
        convention = self._variant_or(convention)
        return Operator(graph, convention, x.dtype, degree, lambda_max, kernel.backend)


def _has_unreached_node(graph: Snapshot, x: Tensor) -> bool:
    if not graph.checked or not modes.eager():
        return False
    edges = graph.edges
    memo = edges.memo if edges.zeros_count else {} if graph.memo is None else graph.memo
    if "unreached" not in memo:
        if modes.capturing(x):
            return False
        memo["unreached"] = not edges.count("in", graph.weight, torch.float32).all()
    return memo["unreached"]
