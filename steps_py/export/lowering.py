"""Converts a network to the elementary operations that the nnet3 and ONNX writers support."""

from steps_py.models.backbones.operations import Operation, OperationGraph
from steps_py.models.network import Network


def lower_network(network: Network, stride: int) -> list[Operation]:
    """Return the operations of `network`, the last of which computes the logits.

    `stride` is the number of feature frames per output frame.
    """
    graph = OperationGraph(network.offsets, network.shift, network.scale, network.ivector_dim > 0)
    taps = graph.feature_taps + graph.ivector_taps
    if network.backbone:
        taps = network.backbone.add_operations(graph, stride)
    for layer in network.layers:
        taps = [graph.add_affine(taps, layer.weight, layer.bias, layer.activation)]
    return graph.operations
