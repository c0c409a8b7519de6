"""The Chebyshev layers, less the reading of a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core import filters, interpolation
from gcn_ext.core.conventions import CHEBYSHEV, LAPLACIANS
from gcn_ext.core.scatter import sum_dtype
from gcn_ext.core.weights import contiguous_grad
from gcn_ext.graph.graph import Graph
from gcn_ext.kernels.dense.strides import in_memory_order
from gcn_ext.nn.layer import Activation, Initializer, Layer
from gcn_ext.operator.assemble import Recipe
from gcn_ext.operator.bound import BoundOperator
from gcn_ext.operator.lambda_max import Lambda, LambdaMax, is_default, read_lambda, resolve_default
from gcn_ext.runtime.mode import Mode


class Chebyshev(Layer):
    """A layer whose filter is a Chebyshev series in the scaled Laplacian."""

    _variants = LAPLACIANS
    _takes_lambda = _multi_hop = True

    def response(self, frequencies: Tensor | Sequence[float]) -> Tensor:
        """The filter's gain at eigenvalues of L, given as fractions of λ from 0 to 1.

        It is [n] for `ChebIIConv`, and [n, in, out] for a layer with weights. The bias and the
        activation are no part of it.
        """
        coefficients = self._coefficients().detach()
        points = torch.as_tensor(frequencies, dtype=torch.float64, device="cpu").detach()
        checks.finite("frequencies", points)
        values = interpolation.chebyshev_values(2 * points - 1, len(coefficients))
        gains = torch.tensordot(values, coefficients.cpu().double(), 1)
        return gains.to(sum_dtype(coefficients.dtype)).to(coefficients.device)

    def _coefficients(self) -> Tensor:
        return torch.stack(list(self._weights_and_bias()[0])).mT

    def _is_normalised(self) -> bool:
        """If its Laplacian is not, the default λ depends on the graph."""
        return self.variant != "laplacian"

    def _may_wait(self, weight: Tensor | None) -> bool:
        return True

    def _read_lambda(self, given: LambdaMax) -> Lambda:
        """The call's λ, or else the layer's. Only a float is the same for all graphs of a batch."""
        value = read_lambda(self.lambda_max if given is None else given, samples=True)
        return "default" if value is None else value

    def _laplacian(
        self,
        x: Tensor,
        given: object,
        weight: Tensor | None,
        lambda_max: Lambda,
        batch: Tensor | None = None,
    ) -> BoundOperator:
        """This layer's L̃ for one call, on the graph that the caller has `given` over `x`."""
        mode, may_be_usual = self._find_mode(x, given, weight)
        is_number = isinstance(lambda_max, float)
        if may_be_usual and (is_number or (is_default(lambda_max) and self._is_normalised())):
            if small := self._read_small_graph(x, given, weight, mode, None):
                rule = self._rule(small)
                if isinstance(value := resolve_default(lambda_max, rule, small.signed), float):
                    return small.operator(rule, value)
        graph = self._read_graph(x, given, weight, mode)
        rule = self._rule(graph)
        if not isinstance(value := resolve_default(lambda_max, rule, graph.signed), float):
            graph = self._with_batch(graph, given, batch, mode)
        return self._bind(graph, Recipe(rule, None, value), x.dtype, mode)

    def _with_batch(self, graph: Graph, given: object, batch: Tensor | None, mode: Mode) -> Graph:
        """`graph`, which was read from `given`, with the graph id of each node."""
        return graph.with_batch(batch, mode)


class ChebIIBase(Chebyshev):
    def __init__(
        self, K: int, *, variant: str = "laplacian_sym", lambda_max: LambdaMax = None
    ) -> None:
        """
        Args:
            K: The number of values, so the filter reaches K - 1 hops.
            variant: One of the three Laplacians.
            lambda_max: λ: a number, one per graph, `"exact"`, or `None` for the variant's default.
        """
        K = interpolation.read_count(K)
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(K))
        self._set_variant(variant)
        self.lambda_max = read_lambda(lambda_max)

    def reset_parameters(self) -> None:
        """Pass every frequency unchanged again."""
        torch.nn.init.ones_(self.weight)

    def _coefficients(self) -> Tensor:
        return interpolation.interpolate(self.weight.relu().to(sum_dtype(self.weight.dtype)))

    def _filter(self, L: BoundOperator, x: Tensor) -> Tensor:
        checks.device("x", x.device, self.weight.device)
        coefficients = self._coefficients().to(sum_dtype(x.dtype))
        return self._result(filters.polynomial(L, x, coefficients, CHEBYSHEV), x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(K={len(self.weight)}{self._variant_repr()})"


class TemporalBase(Chebyshev):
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
        return list(contiguous_grad(self.weight).mT), self.bias

    def _by_step(self, name: str, x: Tensor) -> Tensor:
        """`x` as [time, batch, nodes, in], laid out so that one product covers batch and time."""
        checks.features(name, x)
        if x.dim() != 4:
            fix = "Add a missing dimension with `unsqueeze`."
            if x.layout != torch.strided:
                fix = f"If it is the graph, check the order of the arguments: {checks.ORDER}"
            raise ValueError(
                f"`{name}` must have shape (batch, nodes, channels, time), but got "
                f"{checks.describe(x)}. {fix}"
            )
        x = x.permute(1, 0, 3, 2)
        checks.fits(name, x, self.weight, self.in_channels)
        return x.contiguous().transpose(0, 2)

    def _filter(self, L: BoundOperator, x: Tensor) -> Tensor:
        weights, bias = self._weights_and_bias()
        out = filters.series(L, x, list(weights), len(weights), bias, CHEBYSHEV)
        activation = self.activation
        if activation is torch.relu:  # it saves its result, so the caller must get the copy below
            out, activation = out.relu(), None
        if L.mode.eager:  # the permuted gradient is then copied once, not once per term
            out = in_memory_order(out, [], contiguous_grad)
        out = out.permute(1, 2, 3, 0).to(x.dtype, copy=True, memory_format=torch.contiguous_format)
        return out if activation is None else activation(out)

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, K={len(self.weight)}"
        return f"{type(self).__name__}({sizes}, variant={self.variant!r})"
