"""What GCN's relatives share in both adapters."""

import inspect
import math
from numbers import Real
from typing import Any, ClassVar

from torch import Tensor

from gcn_ext import checks
from gcn_ext.core.protocols import Scalar
from gcn_ext.core.scatter import as_dense
from gcn_ext.nn.drop_in import DropIn
from gcn_ext.nn.layer import Layer
from gcn_ext.operator.bound import BoundOperator

_LEAST = {"K": 0, "k": 0, "num_stacks": 1, "num_layers": 1}


def number(value: Scalar) -> Scalar:
    """An option such as `alpha` as a float, unless it has been made a tensor."""
    return value if isinstance(value, Tensor) else float(value)


class Relative(Layer):
    """A drop-in whose constructor is its built-in's, with the keyword `variant`."""

    _drop_in: ClassVar[DropIn]

    def __init__(self, *args: Any, variant: str | None = None, **kwargs: Any) -> None:
        given = inspect.signature(self._drop_in.builtin.__init__).bind(self, *args, **kwargs)
        given.apply_defaults()
        _check(given.arguments)
        super().__init__(*args, **kwargs)
        self._set_variant(variant)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_drop_in" not in vars(cls) or "__init__" in vars(cls):
            return

        def __init__(self: Any, *args: object, **kwargs: object) -> None:
            super(cls, self).__init__(*args, **kwargs)

        # Tools such as PyG's resolvers read the names of a constructor's arguments.
        theirs = list(inspect.signature(cls._drop_in.builtin.__init__).parameters.values())
        ours = inspect.signature(Relative.__init__).parameters["variant"]
        ordered = sorted([*theirs, ours], key=lambda parameter: parameter.kind)
        __init__.__signature__ = inspect.Signature(ordered)  # type: ignore[attr-defined]
        cls.__init__ = __init__  # type: ignore[method-assign]

    def _initial(self, name: str, x_0: Tensor, M: BoundOperator, weight: Tensor) -> Tensor:
        """GCNII's initial features, for the nodes that `M` gives rows for."""
        x_0, rows = as_dense(self._read_features(x_0, name)), M.edges.num_dst
        checks.fits(name, x_0, weight, len(weight))
        if x_0.size(-2) > rows:
            return x_0.narrow(-2, 0, rows)
        if x_0.size(-2) != 1:
            checks.rows(name, x_0, rows)
        return x_0


def _check(options: dict[str, Any]) -> None:
    """Name the bad options on which a built-in would assert, divide by zero or give NaN."""
    for name in _LEAST.keys() & options.keys():
        checks.count(name, options[name], _LEAST[name])
    if (powers := options.get("powers")) is not None:
        for power in powers or [powers]:
            checks.count("powers", power, least=0)
    alpha, layer = options.get("alpha", 0), options.get("layer")
    if not isinstance(alpha, Tensor) and not (isinstance(alpha, Real) and math.isfinite(alpha)):
        raise ValueError(f"`alpha` must be a finite number, but got {checks.describe(alpha)}.")
    if layer is not None and not layer > 0:
        raise ValueError(f"`layer` counts from 1, but got {layer!r}.")
    if "theta" in options and (options["theta"] is None) != (layer is None):
        raise ValueError("`theta` and `layer` go together. Pass both, or neither.")
