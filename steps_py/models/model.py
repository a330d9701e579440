"""A model directory: a versioned manifest, weights that load without unpickling, and priors."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.text import write_lines
from steps_py.kaldi.execution.process import run_pipelines
from steps_py.kaldi.nnet1 import Component, read_nnet1, write_nnet1
from steps_py.kaldi.objects import Floats, load_floats, save_text_vector
from steps_py.kaldi.transitions import make_transition_text_command
from steps_py.lang.graph import PHONE_SCORES
from steps_py.models.backbones.base import Backbone, InputLayout
from steps_py.models.backbones.registry import create_backbone, make_backbone_schema
from steps_py.models.backbones.user import UserBackbone
from steps_py.models.checksums import make_mismatch_error, verify_checksums, write_manifest
from steps_py.models.config import BackboneReference, ModelFiles
from steps_py.models.inputs import FeaturePipeline
from steps_py.models.layout import (
    BACKBONE_CODE,
    COUNTS,
    MANIFEST,
    MODEL_FORMAT,
    NNET1_NETWORK,
    NNET1_TRANSFORM,
    PRIOR_COUNTS,
    WEIGHTS,
    DecodingScales,
    check_code_is_trusted,
    read_manifest,
    read_user_class_name,
)
from steps_py.models.manifest_schema import USER_BACKBONE_KIND, TrainingCriterion, validate_value
from steps_py.models.network import Network
from steps_py.models.nnet1 import import_nnet1, make_layer_components, make_transform_components
from steps_py.records.record import CorruptFileError
from steps_py.records.step import Step

NNET1_FILES = (
    *(PRIOR_COUNTS, "cmvn_opts", "delta_opts", "ivector_dim"),
    *(COUNTS, NNET1_NETWORK, NNET1_TRANSFORM),
)
_FIELD_OF_KEY = {"criterion": "criterion", "int8": "int8", "detects": "attribute_names"}
"""The manifest keys that store a field of Model as it is."""
_PRIOR_FLOOR = 1e-10
_DISABLED_LOG_PRIOR = 1e19
"""Excludes a pdf from the search, as in nnet-forward."""


@dataclass
class Model:
    network: Network
    pipeline: FeaturePipeline
    counts: Floats | None = None
    """The occupancy of each pdf. A DBN, which has no output layer, has none."""
    decoding: DecodingScales = dataclasses.field(default_factory=DecodingScales)
    int8: bool = False
    """The layers' weights are stored, and multiplied, in 8 bits."""
    attribute_names: list[str] = dataclasses.field(default_factory=list)
    """For attribute detectors, whose outputs are sigmoids: the name of each output."""
    criterion: TrainingCriterion = "unknown"

    @property
    def is_lf_mmi(self) -> bool:
        return self.criterion == "lf-mmi"

    @property
    def is_detector(self) -> bool:
        return bool(self.attribute_names)

    def compute_log_priors(self) -> torch.Tensor:
        assert self.counts is not None
        priors = torch.from_numpy(self.counts / self.counts.sum(dtype=np.float64)).float()
        return torch.where(priors < _PRIOR_FLOOR, _DISABLED_LOG_PRIOR, priors.log())


def save_model(step: Step, model: Model, hmm_dir: Path | None = None) -> None:
    """Write `model` as the outputs of `step`, with the tree and transition model of `hmm_dir`."""
    # safetensors rejects tensors that share memory, such as tied weights.
    tensors = {
        name: tensor.to("cpu", copy=True).contiguous()
        for name, tensor in model.network.state_dict().items()
    }
    if (backbone := model.network.backbone) and backbone.source_code is not None:
        (step.staging_directory / BACKBONE_CODE).write_bytes(backbone.source_code)
    if hmm_dir is not None:
        run_pipelines(
            make_transition_text_command(hmm_dir / "final.mdl").redirect_to(
                step.staging_directory / "final.mdl"
            )
        )
        step.copy_files(hmm_dir, "tree", "phones.txt", PHONE_SCORES)
    if model.int8:
        from steps_py.kernels.int8 import quantise_rows

        for index, layer in enumerate(model.network.layers):
            integers, row_scales = quantise_rows(layer.weight.cpu())
            scales = torch.from_numpy(row_scales[:, None])
            tensors |= {f"stack.{index}.weight": integers, f"stack.{index}.scales": scales}
            layer.weight.data = integers * scales
    if model.counts is not None:
        tensors["counts"] = torch.from_numpy(model.counts)
    step.obsolete_patterns = (*NNET1_FILES, PHONE_SCORES)
    model.pipeline.write_files(step.staging_directory)
    if is_nnet1_compatible(model):
        write_nnet1_model(step, model)
    (step.staging_directory / WEIGHTS).write_bytes(safetensors.torch.save(tensors))
    manifest = {
        "format": MODEL_FORMAT,
        "features": model.pipeline.to_description(),
        "network": model.network.to_description(),
        "decoding": dataclasses.asdict(model.decoding),
        **{key: getattr(model, name) for key, name in _FIELD_OF_KEY.items()},
    }
    write_manifest(step.staging_directory, manifest)
    step.metadata["parameters"] = model.network.parameter_count


def is_nnet1_compatible(model: Model) -> bool:
    return model.network.backbone is None and not model.is_lf_mmi


def write_nnet1_model(step: Step, model: Model) -> None:
    """Write the files from which nnet1's scripts load `model`."""
    write_nnet1(step.staging_directory / NNET1_TRANSFORM, make_transform_components(model.network))
    if model.network.ivector_dim:
        write_lines(step.staging_directory / "ivector_dim", [model.network.ivector_dim])
    if model.counts is not None:
        write_nnet1(
            step.staging_directory / NNET1_NETWORK, make_layer_components(model.network.layers)
        )
        save_text_vector(step.staging_directory / COUNTS, model.counts)


def load_model(
    directory: Path, *, trust_model_code: bool = False, backbone: BackboneReference | None = None
) -> Model:
    """Load a model directory of senone or of nnet1, with the network in evaluation mode.

    A user's backbone runs the directory's backbone.py, and so requires `trust_model_code`, unless
    `backbone` names the file and class to use instead.
    """
    if backbone is None:
        check_code_is_trusted(directory, trust_model_code)
    elif not (backbone.path and read_user_class_name(directory)):
        raise SenoneError(
            f"--backbone {backbone} cannot be used with {directory}: it must be FILE.py:CLASS, "
            "and the model must have been trained with such a backbone"
        )
    if not (directory / MANIFEST).exists() and (directory / NNET1_NETWORK).exists():
        return _load_nnet1(directory, ModelFiles())
    require_files(directory, "a network's directory", MANIFEST, WEIGHTS)
    manifest, has_checksums = read_manifest(directory), verify_checksums(directory)
    try:
        tensors = safetensors.torch.load_file(directory / WEIGHTS)
    except SafetensorError as error:
        raise SenoneError(f"{directory / WEIGHTS} is corrupt: {error}") from None
    try:
        counts = tensors.pop("counts").numpy() if "counts" in tensors else None
        network = Network.from_description(manifest["network"])
        if (description := manifest["network"].get("body")) is not None:
            layout = network.input_layout
            network.set_backbone(_load_backbone(directory, layout, description, backbone))
        scale_names = [name for name in tensors if re.fullmatch(r"stack\.\d+\.scales", name)]
        if bool(scale_names) != manifest.get("int8", False):
            raise ValueError(f"the key int8 must be {str(bool(scale_names)).lower()}")
        for name in scale_names:
            weight = name.removesuffix("scales") + "weight"
            tensors[weight] = tensors[weight] * tensors.pop(name)
        network.load_state_dict(tensors)
    except (RuntimeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        if backbone:
            raise SenoneError(
                f"--backbone {backbone} does not match {directory / WEIGHTS}: {error}"
            ) from None
        raise SenoneError(
            f"the model in {directory} is corrupt: {MANIFEST} does not describe {WEIGHTS}: {error}"
        ) from None
    if not has_checksums:
        _compare_with_nnet1_copy(directory, network)
    if counts is not None and (directory / PRIOR_COUNTS).exists():
        counts = _load_counts(directory / PRIOR_COUNTS, network)
    pipeline = FeaturePipeline(**manifest["features"], model_directory=directory)
    decoding = DecodingScales(**manifest["decoding"])
    attributes = {name: manifest[key] for key, name in _FIELD_OF_KEY.items() if key in manifest}
    return Model(network.eval(), pipeline, counts, decoding, **attributes)


def _load_backbone(
    directory: Path,
    layout: InputLayout,
    description: dict[str, Any],
    reference: BackboneReference | None,
) -> Backbone:
    if reference and reference.path:
        return UserBackbone(layout, reference.path, reference.name)
    if description["kind"] == USER_BACKBONE_KIND:
        return UserBackbone(layout, directory / BACKBONE_CODE, description["class_name"])
    try:
        validate_value(description, make_backbone_schema(), "network.body")
    except ValueError as error:
        raise CorruptFileError(directory / MANIFEST, error) from None
    return create_backbone(layout, **description)


def _compare_with_nnet1_copy(directory: Path, network: Network) -> None:
    """Raise SenoneError if the weights differ from those in the directory's nnet1 files."""
    layers = make_layer_components(network.layers)
    copies = {NNET1_NETWORK: layers, f"{len(network.layers)}.dbn": layers}
    for name, expected in (copies | {NNET1_TRANSFORM: make_transform_components(network)}).items():
        path = directory / name
        if path.exists() and not _have_equal_arrays(read_nnet1(path), expected):
            raise make_mismatch_error(path, f"{WEIGHTS} (either file may be the corrupt one)")


def _have_equal_arrays(first: list[Component], second: list[Component]) -> bool:
    return len(first) == len(second) and all(
        (left.kind, len(left.branches)) == (right.kind, len(right.branches))
        and all(map(np.array_equal, left.arrays, right.arrays))
        and all(map(_have_equal_arrays, left.branches, right.branches))
        for left, right in zip(first, second, strict=True)
    )


def load_acoustic_model(
    directory: Path,
    files: ModelFiles | None = None,
    detector: bool = False,
    *,
    trust_model_code: bool = False,
    backbone: BackboneReference | None = None,
) -> Model:
    """Load a model that has priors or, if `detector` is true, a model of attribute detectors.

    `files` override the directory's files. For the other parameters, see `load_model`.
    """
    files = files or ModelFiles()
    if files.nnet or files.feature_transform:
        model = _load_nnet1(directory, files)
    else:
        model = load_model(directory, trust_model_code=trust_model_code, backbone=backbone)
    if files.class_frame_counts:
        model.counts = _load_counts(files.class_frame_counts, model.network)
    if model.counts is None and not (detector and model.is_detector):
        raise SenoneError(
            f"{directory} has no priors ({COUNTS}), so it is not a trained acoustic model"
        )
    return model


def _load_nnet1(directory: Path, files: ModelFiles) -> Model:
    transform = files.feature_transform or directory / NNET1_TRANSFORM
    network = import_nnet1(transform, files.nnet or directory / NNET1_NETWORK)
    # nnet1's sequence training writes PRIOR_COUNTS, which takes precedence.
    count_paths = [
        directory / name for name in (PRIOR_COUNTS, COUNTS) if (directory / name).exists()
    ]
    counts = _load_counts(count_paths[0], network) if count_paths else None
    return Model(network.eval(), FeaturePipeline.from_files(transform.parent), counts)


def _load_counts(path: Path, network: Network) -> Floats:
    counts = load_floats(path)
    if counts.shape != (network.out_features,):
        raise SenoneError(f"{path} has {counts.size} counts for {network.out_features} outputs")
    if not (np.isfinite(counts).all() and counts.min() >= 0 and counts.any()):
        raise SenoneError(f"{path}: counts must be finite and non-negative, and not all zero")
    return counts
