"""Loads or constructs the initial network of a training run."""

import filecmp
from pathlib import Path

import numpy as np
import torch

from steps_py.core.errors import SenoneError
from steps_py.models.backbones.registry import create_backbone
from steps_py.models.backbones.user import UserBackbone
from steps_py.models.config import BackboneReference, InputConfig, LayersConfig
from steps_py.models.inputs import FeaturePipeline
from steps_py.models.layout import NNET1_TRANSFORM, is_network_dir, read_user_class_name
from steps_py.models.model import load_model
from steps_py.models.network import Layer, Network
from steps_py.models.nnet1 import import_nnet1
from steps_py.train.dataset import Dataset

_MIN_RELATIVE_DEVIATION = 1e-5
_OUTPUT_BIAS_LEARN_RATE_COEF = _BOTTLENECK_LEARN_RATE_COEF = 0.1


def load_initial_network(
    config: InputConfig,
    source: Path | None,
    stride: int = 1,
    *,
    backbone: BackboneReference | None = None,
    trust_model_code: bool = False,
) -> tuple[FeaturePipeline, Network | None]:
    """Return the feature pipeline, and the network of `source` and `config.feature_transform`.

    `source` is --dbn or --nnet-init, and `stride` the frame subsampling of the new run. For
    `backbone` and `trust_model_code`, see `load_model`.
    """
    requested_pipeline = FeaturePipeline(config.cmvn_opts, config.delta_opts)
    if source is None and config.feature_transform is None:
        return requested_pipeline, None
    if source and backbone and not read_user_class_name(source):
        raise SenoneError(f"--backbone {backbone} and {source} both define the initial network")
    if source is not None and is_network_dir(source):
        stored_transform = source / NNET1_TRANSFORM
        if config.feature_transform and not filecmp.cmp(
            config.feature_transform, stored_transform, shallow=False
        ):
            raise SenoneError(f"--feature-transform differs from {stored_transform}; omit it")
        model = load_model(source, backbone=backbone, trust_model_code=trust_model_code)
        if not model.network.is_framewise and model.decoding.frame_subsampling != stride:
            raise SenoneError(
                f"the backbone of {source} was trained at another frame rate: its frame "
                f"subsampling is {model.decoding.frame_subsampling}, not {stride}"
            )
        pipeline, network = model.pipeline, model.network
    else:
        if source is not None and source.is_dir():
            source = _find_deepest_dbn(source)
        transform = config.feature_transform or (source or Path()).with_name(NNET1_TRANSFORM)
        if not transform.exists():
            raise SenoneError(f"{source} needs its --feature-transform: {transform} does not exist")
        pipeline = FeaturePipeline.from_files(transform.parent)
        network = import_nnet1(transform, source)
    allowed_offsets = _get_splice_offsets(InputConfig()), network.offsets.tolist()
    has_other_offsets = _get_splice_offsets(config) not in allowed_offsets
    if has_other_offsets or requested_pipeline not in (FeaturePipeline(), pipeline):
        raise SenoneError(
            f"{source or config.feature_transform} already fixes --splice, --cmvn-opts and "
            "--delta-opts, to other values; omit these options"
        )
    return pipeline, network


def _get_splice_offsets(config: InputConfig) -> list[int]:
    return [config.splice_step * index for index in range(-config.splice, config.splice + 1)]


def _find_deepest_dbn(directory: Path) -> Path:
    dbn_paths = [path for path in directory.glob("*.dbn") if path.stem.isdigit()]
    if not dbn_paths:
        raise SenoneError(f"{directory} contains no network and no N.dbn file")
    return max(dbn_paths, key=lambda path: int(path.stem))


def make_input_network(config: InputConfig, data: Dataset) -> Network:
    """Return a network without layers, which splices `data` and normalises mean and variance."""
    feature_dim, ivector_dim = data.input_dims
    network = Network(feature_dim, _get_splice_offsets(config), ivector_dim=ivector_dim)
    mean, deviation = (moment[:feature_dim] for moment in data.compute_moments())
    network.shift[:] = torch.from_numpy(-mean)
    # Scaling a constant dimension to unit variance would amplify its rounding errors.
    is_constant = deviation < _MIN_RELATIVE_DEVIATION * np.maximum(np.abs(mean), 1)
    network.scale[:] = torch.from_numpy(1 / np.where(is_constant, 1, deviation))
    return network


def add_layers(
    network: Network, config: LayersConfig, pdf_count: int, bn_dim: int | None = None
) -> None:
    """Add the hidden layers of `config`, a bottleneck of `bn_dim` units, and the output layer."""
    add_hidden_layers(network, config)
    if bn_dim:
        for size, activation in ((bn_dim, None), (config.hid_dim, config.activation)):
            coefficients = _BOTTLENECK_LEARN_RATE_COEF, 1 if activation else 0
            layer = Layer(network.out_features, size, activation, *coefficients)
            network.stack.append(layer.initialise_weights(first=False))
            layer.weight.data *= 0.75
    output_layer = Layer(
        network.out_features, pdf_count, None, bias_learn_rate_coef=_OUTPUT_BIAS_LEARN_RATE_COEF
    )
    # Zero output weights suit pre-trained layers, but would give random layers no first gradient.
    if config.hid_layers or bn_dim:
        output_layer.initialise_weights(first=False)
    network.stack.append(output_layer)


def add_hidden_layers(network: Network, config: LayersConfig) -> None:
    """Remove any output layer of `network`, and add the backbone and hidden layers of `config`."""
    if network.layers and not network.layers[-1].activation:
        del network.stack[-1]
    if config.rectify_dbn:
        convert_sigmoids_to_relu(network)
    _add_backbone(network, config)
    for _ in range(config.hid_layers):
        layer = Layer(network.out_features, config.hid_dim, config.activation)
        network.stack.append(layer.initialise_weights(first=not network.layers))


def _add_backbone(network: Network, config: LayersConfig) -> None:
    # If the initial network has a user's backbone, load_model has already applied --backbone.
    reference = None if network.has_user_code else config.backbone
    descriptions = config.get_backbone_descriptions()
    if len(descriptions) + bool(reference) + bool(network.layers or network.backbone) > 1:
        raise SenoneError("only one of a TDNN, a CNN, --backbone and --dbn can read the features")
    if descriptions:
        network.set_backbone(create_backbone(network.input_layout, **descriptions[0]))
    elif reference and reference.path:
        backbone = UserBackbone(network.input_layout, reference.path, reference.name)
        backbone.validate_module()
        network.set_backbone(backbone)
    elif reference:
        network.set_backbone(create_backbone(network.input_layout, reference.name))


@torch.no_grad()
def convert_sigmoids_to_relu(network: Network) -> None:
    """Replace each sigmoid by its rectified tangent at 0: max(z / 4 + 1 / 2, 0)."""
    for layer in network.layers:
        if layer.activation == "sigmoid":
            layer.activation = "relu"
            layer.weight.div_(4)
            layer.bias.div_(4).add_(0.5)
