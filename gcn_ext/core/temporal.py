"""The Chebyshev layer for time series, less the reading of a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gcn_ext.core import checks, filters
from gcn_ext.core.options import Activation, Initializer, LayerOptions, finish
from gcn_ext.core.spectrum import LambdaMax, read_lambda
from gcn_ext.core.variants import LAPLACIANS


class TemporalBase(LayerOptions):
    _variants = LAPLACIANS

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int,
        *,
        variant: str = "laplacian_sym",
        lambda_max: LambdaMax = "exact",
        activation: Activation = torch.relu,
        bias: bool = False,
        weight_initializer: Initializer = None,
        bias_initializer: Initializer = None,
    ) -> None:
        """
        Args:
            in_channels: Channels per node and time step.
            out_channels: Channels of the output.
            K: The number of terms, so the filter reaches K - 1 hops.
            variant: One of the three Laplacians.
            lambda_max: `"exact"`, a number, or `None` for the variant's default.
            activation: Applied to the output.
            bias: Whether to add a learnable bias.
            weight_initializer: Fills each W_k in place, seen as [out, in]. Glorot by default.
            bias_initializer: Fills the bias in place. Zeros by default.
        """
        checks.count("in_channels", in_channels)
        checks.count("out_channels", out_channels)
        checks.count("K", K)
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.weight = torch.nn.Parameter(torch.empty(K, in_channels, out_channels))
        self.bias = torch.nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()
        self._set_options(variant, activation, weight_initializer, bias_initializer)
        self.activation, self.lambda_max = activation, read_lambda(lambda_max)

    def reset_parameters(self) -> None:
        """Draw the weights and the bias again."""
        for weight in self.weight.detach():
            torch.nn.init.xavier_uniform_(weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)
        self._initialise()

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        return filters.contiguous_grad(self.weight).mT.unbind(), self.bias

    def _by_node(self, name: str, x: Tensor) -> Tensor:
        """`x` as [nodes, batch, time, in], so that one sparse product covers batch and time."""
        checks.features(name, x)
        if x.dim() != 4:
            raise ValueError(
                f"`{name}` must have shape (batch, nodes, channels, time), but got "
                f"{checks.describe(x)}. Add a missing dimension with `unsqueeze`."
            )
        x = x.permute(1, 0, 3, 2)
        checks.fits(name, x, self.weight, self.in_channels)
        return x.contiguous()

    def _filter(self, propagate: filters.Propagate, linear: filters.Linear, x: Tensor) -> Tensor:
        out = filters.chebyshev(propagate, linear, x, *self._weights_and_bias())
        # The permuted gradient is then copied once, not once per term.
        out = filters.contiguous_grad(out)
        return finish(out.permute(1, 0, 3, 2).contiguous(), x, self.activation)

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, K={len(self.weight)}"
        return f"{type(self).__name__}({sizes}, variant={self.variant!r})"
