"""Converts between a Network and nnet1's components."""

from pathlib import Path

import numpy as np
import torch

from steps_py.core.errors import SenoneError
from steps_py.kaldi.nnet1 import PARALLEL, Component, read_nnet1
from steps_py.models.network import Layer, Network

_TAGS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "ParametricRelu"}


def import_nnet1(transform: Path, layers: Path | None) -> Network:
    """Return the network of the nnet1 feature `transform` and the network file `layers`."""
    network = _import_transform(transform)
    if layers is not None:
        append_nnet1_layers(network, layers)
    return network


def _import_transform(path: Path) -> Network:
    components = read_nnet1(path)
    ivector_dim = 0
    if [(component.kind, len(component.branches)) for component in components] == [(PARALLEL, 2)]:
        components, ivector_branch = components[0].branches
        ivector_dim = ivector_branch[0].inputs if ivector_branch else 0
        expected = [("Copy", list(range(1, ivector_dim + 1)))]
        actual = [(part.kind, part.arrays and part.arrays[0].tolist()) for part in ivector_branch]
        if actual != expected:
            raise SenoneError(f"{path}: senone supports only a plain <Copy> of the i-vector")
    if not components:
        raise SenoneError(f"{path} has no components")
    offsets = components[0].arrays[0].tolist() if components[0].kind == "Splice" else [0]
    network = Network(components[0].inputs, offsets, ivector_dim=ivector_dim)
    shift, scale = network.shift.view(-1).numpy(), network.scale.view(-1).numpy()
    for index, component in enumerate(components):
        if component.outputs != len(shift):
            raise SenoneError(
                f"{path}: senone supports one <Splice>, then <AddShift> and <Rescale>"
            )
        if component.kind == "AddShift":
            shift += component.arrays[0] / scale
        elif component.kind == "Rescale":
            scale *= component.arrays[0]
        elif index or component.kind != "Splice":
            raise SenoneError(
                f"{path}: senone does not support a <{component.kind}> at index {index}"
            )
    return network


@torch.no_grad()
def append_nnet1_layers(network: Network, path: Path) -> None:
    activations = {tag: name for name, tag in _TAGS.items()}
    components = [component for component in read_nnet1(path) if component.kind != "Dropout"]
    for component in components:
        kind, arrays, settings = component.kind, component.arrays, component.settings
        if component.inputs != network.out_features:
            raise SenoneError(
                f"{path}: a <{kind}> has input dimension {component.inputs}, but the previous "
                f"component has output dimension {network.out_features}"
            )
        if kind in ("AffineTransform", "LinearTransform"):
            bias_coefficient = settings.get("BiasLearnRateCoef", 1) if len(arrays) > 1 else 0
            layer = Layer(
                component.inputs,
                component.outputs,
                None,
                settings.get("LearnRateCoef", 1),
                bias_coefficient,
            )
            for parameter, array in zip((layer.weight, layer.bias), arrays, strict=False):
                parameter.copy_(torch.from_numpy(array))
            network.stack.append(layer)
        elif kind in activations and network.layers and not network.layers[-1].activation:
            if arrays and not ((arrays[0] == 1).all() and (arrays[1] == 0).all()):
                raise SenoneError(f"{path}: senone supports <{kind}> only with slopes 1 and 0")
            network.layers[-1].activation = activations[kind]
        elif kind != "Softmax" or component is not components[-1]:
            raise SenoneError(f"{path}: senone does not support a <{kind}> at this position")


def make_transform_components(network: Network) -> list[Component]:
    width = network.shift.numel()
    shift, scale = (tensor.cpu().numpy().ravel() for tensor in (network.shift, network.scale))
    components = [
        Component("Splice", width, network.feature_dim, [network.offsets.cpu().numpy()]),
        Component("AddShift", width, width, [shift], {"LearnRateCoef": 0}),
        Component("Rescale", width, width, [scale], {"LearnRateCoef": 0}),
    ]
    if not (ivector_dim := network.ivector_dim):
        return components
    branches = [
        components,
        [Component("Copy", ivector_dim, ivector_dim, [np.arange(1, ivector_dim + 1)])],
    ]
    return [
        Component(
            PARALLEL, width + ivector_dim, network.feature_dim + ivector_dim, branches=branches
        )
    ]


def make_layer_components(layers: list[Layer]) -> list[Component]:
    """Return the components of `layers`, with a softmax if the last has no activation."""
    components = []
    for layer in layers:
        arrays = [parameter.detach().cpu().numpy() for parameter in (layer.weight, layer.bias)]
        coefficients = {
            "LearnRateCoef": layer.learn_rate_coef,
            "BiasLearnRateCoef": layer.bias_learn_rate_coef,
        }
        size = layer.out_features
        components.append(
            Component("AffineTransform", size, layer.in_features, arrays, coefficients)
        )
        if layer.activation:
            slopes = [np.ones(size), np.zeros(size)] if layer.activation == "relu" else []
            components.append(Component(_TAGS[layer.activation], size, size, slopes))
        elif layer is layers[-1]:
            components.append(Component("Softmax", size, size))
    return components
