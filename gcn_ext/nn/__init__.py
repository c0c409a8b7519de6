"""What the modules of both adapters share."""

from gcn_ext._frameworks import publish
from gcn_ext.nn.dropout import FeatureDropout

__all__ = ["FeatureDropout"]
publish(globals())
