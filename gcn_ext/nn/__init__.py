"""What the modules of both adapters share."""

from gcn_ext.nn.dropout import Dropout as FeatureDropout  # as models stored with 0.2.0 name it

__all__ = ["FeatureDropout"]
