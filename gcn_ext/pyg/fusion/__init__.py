"""Fused messages: any `MessagePassing` layer sums scaled neighbours with one sparse product.

`hooks` hands `propagate` `features`, whose gather gives a `stand_in` for `x_j`. That notes each
factor in a `scaled_gather`, and turns the sum into a product. Any other use makes it a real tensor.
"""

from gcn_ext.pyg.fusion.hooks import after_propagate, before_propagate

__all__ = ["after_propagate", "before_propagate"]

# A model that is saved whole names its hooks by this path, which must stay.
after_propagate.__module__ = before_propagate.__module__ = __name__
