"""Find out whether someone has a hand in a layer's message passing, which must then really run."""

from typing import Literal

from torch_geometric.nn import MessagePassing, SumAggregation

from gcn_ext.nn.drop_in import AnyLayer
from gcn_ext.nn.modules import is_hooked, member

_AGGREGATE, _UPDATE = MessagePassing.aggregate, MessagePassing.update
_PROPAGATE = MessagePassing.propagate


def observed(layer: AnyLayer, is_matrix: bool) -> Literal["messages", "matrix", None]:
    """What a hook, an explainer or an overriding method has to be shown, if anything.

    On a graph that `is_matrix`, PyG calls `message_and_aggregate` in place of the other methods.
    """
    cls, own = type(layer), layer.__dict__
    fuses = is_matrix and layer.fuse and not layer.explain
    try:
        sees_matrix = (
            layer._message_and_aggregate_forward_pre_hooks
            or layer._message_and_aggregate_forward_hooks
            or cls.message_and_aggregate is not cls._stock_message_and_aggregate
            or (fuses and "message_and_aggregate" in own)
        )
        aggregation = member(layer, "aggr_module")
        if not (sees_matrix and fuses) and (
            watches_messages(layer, aggregation)
            or layer._propagate_forward_pre_hooks
            or layer._propagate_forward_hooks
            or cls.message is not cls._stock_message
            or cls.aggregate is not _AGGREGATE
            or cls.update is not _UPDATE
            or cls.propagate is not _PROPAGATE
            or "message" in own
            or "aggregate" in own
            or "update" in own
            or ("propagate" in own and not is_stock_propagate(own["propagate"]))
            or type(aggregation) is not SumAggregation
            or "reduce" in aggregation.__dict__
        ):
            return "messages"
    except AttributeError:  # this PyG keeps its hooks elsewhere, so there may be some
        return "matrix" if fuses else "messages"
    return "matrix" if sees_matrix and layer.flow == "source_to_target" else None


def watches_messages(layer: AnyLayer, aggregation: AnyLayer) -> bool:
    """Whether an explainer, `decomposed_layers` or a hook inside `propagate` needs the messages."""
    return bool(
        layer.explain
        or layer.decomposed_layers > 1
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or (aggregation is not None and is_hooked(aggregation))
    )


def is_stock_propagate(propagate: object) -> bool:
    """Whether it is PyG's own, which PyG binds to a layer whenever explaining starts or stops."""
    function = getattr(propagate, "__func__", None)
    generated = getattr(function, "__module__", "").endswith("_propagate")
    return function is MessagePassing.propagate or generated
