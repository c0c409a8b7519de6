"""The share of a step that a model's graph layers take, forward and backward."""

import statistics
import time

import torch
from torch_geometric.nn import MessagePassing


def graph_layers(model):
    return [
        module
        for module in model.modules()
        if isinstance(module, MessagePassing) or "dgl.nn.pytorch.conv" in type(module).__module__
    ]


def _nodes(output, inputs):
    """The autograd nodes that lie between a call's inputs and its output."""
    outside = {None, *[getattr(value, "grad_fn", None) for value in inputs]}
    found, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in outside and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    # A leaf's node may outlive the step, and would gather a hook at every call.
    return [node for node in found if not hasattr(node, "variable")]


def of_step(model, once, device, repeats=5):
    """`once` takes a step of `model` and returns its seconds."""
    inside = hooking = 0.0

    def now():
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()
        return time.perf_counter()

    def enter(*_):
        nonlocal inside
        inside -= now()

    def leave(*_):
        nonlocal inside
        inside += now()

    def follow(_, inputs, output):
        nonlocal hooking
        leave()
        start = now()
        for node in _nodes(output, inputs):
            node.register_prehook(enter)
            node.register_hook(leave)
        hooking += now() - start

    hooks = [layer.register_forward_pre_hook(enter) for layer in graph_layers(model)]
    hooks += [layer.register_forward_hook(follow) for layer in graph_layers(model)]
    shares = []
    for _ in range(repeats):
        inside = hooking = 0.0
        seconds = once()
        shares.append(inside / (seconds - hooking))
    for hook in hooks:
        hook.remove()
    return statistics.median(shares)
