"""Models stored whole with 0.1.0 name this module."""

from gcn_ext.nn import FeatureDropout

__all__ = ["FeatureDropout"]
