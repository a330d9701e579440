"""The files of a network's directory, for code that must not import torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steps_py.core.errors import SenoneError
from steps_py.models.manifest_schema import (
    USER_BACKBONE_KIND,
    TrainingCriterion,
    make_decoding_schema,
    make_manifest_schema,
    validate_value,
)
from steps_py.records.record import CorruptFileError, read_versioned_json

MANIFEST = "model.json"
MODEL_FORMAT = 3
EXPORTED_SCALES = "decoding.json"
"""Replaces the manifest in the export of an LF-MMI model."""
BACKBONE_CODE = "backbone.py"
"""The copy of the file of --backbone FILE.py:CLASS."""
WEIGHTS = "model.safetensors"
COUNTS = "ali_train_pdf.counts"
PRIOR_COUNTS = "prior_counts"
"""Written by nnet1's sequence training. It takes precedence over any other counts."""
NNET1_NETWORK = "final.nnet"
NNET1_TRANSFORM = "final.feature_transform"


@dataclass(frozen=True)
class DecodingScales:
    """The scales and the frame rate at which a model's scores are decoded."""

    acoustic_scale: float = 0.1
    prior_scale: float = 1.0
    frame_subsampling: int = 1
    self_loop_scale: float = 0.1
    lattice_scale: float = 1.0
    """Scales the acoustic costs of decoded lattices to suit the usual LM weights."""


def is_network_dir(directory: Path) -> bool:
    return (directory / MANIFEST).exists() or (directory / NNET1_NETWORK).exists()


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the validated content of model.json, with `criterion` in every format."""
    return _read_validated(directory / MANIFEST, make_manifest_schema)


def read_user_class_name(directory: Path) -> str | None:
    """Return the class of the model's backbone if backbone.py defines it, and else None."""
    if not (directory / MANIFEST).exists():
        return None
    description = read_manifest(directory)["network"].get("body", {})
    return description["class_name"] if description.get("kind") == USER_BACKBONE_KIND else None


def check_code_is_trusted(directory: Path, trust_model_code: bool) -> None:
    """Raise SenoneError if loading `directory` would run its code without `trust_model_code`."""
    if not trust_model_code and read_user_class_name(directory):
        raise SenoneError(
            f"loading this model runs the Python code in {directory / BACKBONE_CODE}; if you trust "
            "it, pass --trust-model-code true (in Python, trust_model_code=True)"
        )


def require_built_in_backbone(directory: Path, operation: str) -> None:
    """Raise SenoneError, which names `operation`, if the model has a user's backbone."""
    if class_name := read_user_class_name(directory):
        raise SenoneError(
            f"{operation} does not support a user's backbone: {directory} has {class_name} "
            f"from {BACKBONE_CODE}"
        )


def read_decoding_scales(directory: Path) -> DecodingScales:
    return DecodingScales(**_read_decoding_keys(directory)["decoding"])


def read_criterion(directory: Path) -> TrainingCriterion:
    """Return the training criterion. It is "unknown" for a GMM's or nnet1's directory."""
    criterion: TrainingCriterion = _read_decoding_keys(directory)["criterion"]
    return criterion


def _read_decoding_keys(directory: Path) -> dict[str, Any]:
    if (directory / MANIFEST).exists():
        return read_manifest(directory)
    if (directory / EXPORTED_SCALES).exists():
        return _read_validated(directory / EXPORTED_SCALES, make_decoding_schema)
    return {"decoding": {}, "criterion": "unknown"}


def _read_validated(path: Path, make_schema: Callable[[int], dict[str, Any]]) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        version = document.get("format") if isinstance(document, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError(f"format must be a positive integer, got {version!r:.80}")
        content = read_versioned_json(path, MODEL_FORMAT)
        validate_value(content, make_schema(version))
    except ValueError as error:
        raise CorruptFileError(path, error) from None
    # Formats 1 and 2 store no criterion. Only LF-MMI training set their lattice scale.
    is_lf_mmi = content["decoding"].get("lattice_scale", 1) != 1
    return {"criterion": "lf-mmi" if is_lf_mmi else "unknown"} | content
