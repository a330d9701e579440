"""The keys of model.json, and the type and range of each value."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from steps_py.core.errors import format_suggestion

TrainingCriterion = Literal[
    "cross-entropy",
    "binary-cross-entropy",
    "pretraining",
    "mmi",
    "mpe",
    "smbr",
    "joint-mmi",
    "lf-mmi",
    "unknown",
]
"""The value is "unknown" for a network imported from nnet1, or from format 1 or 2."""


@dataclass(frozen=True)
class Scalar:
    description: str
    is_valid: Callable[[Any], object]


@dataclass(frozen=True)
class OptionalKey:
    schema: Any


@dataclass(frozen=True)
class TaggedUnion:
    """An object whose key `kind` selects the schema of its other keys."""

    variants: dict[str, dict[str, Any]]
    is_open: bool = False
    """Whether any other string is a valid `kind`, with any keys."""


def _make_number(description: str, is_in_range: Callable[[float], bool], *types: type) -> Scalar:
    return Scalar(description, lambda value: type(value) in types and is_in_range(value))


def _make_enum(*values: str | None) -> Scalar:
    return Scalar(f"one of {', '.join(map(repr, values))}", lambda value: value in values)


def allow_null(scalar: Scalar) -> Scalar:
    return Scalar(
        f"{scalar.description} or null", lambda value: value is None or scalar.is_valid(value)
    )


_MAX_INTEGER = 2**24
_OFFSET = _make_number("an integer", lambda value: abs(value) < _MAX_INTEGER, int)
COUNT = _make_number("an integer in [0, 2^24)", lambda value: 0 <= value < _MAX_INTEGER, int)
SIZE = _make_number("an integer in [1, 2^24)", lambda value: 0 < value < _MAX_INTEGER, int)
_FACTOR = _make_number("a number >= 0", lambda value: 0 <= value < math.inf, int, float)
_SCALE = _make_number("a number > 0", lambda value: 0 < value < math.inf, int, float)
BOOLEAN = Scalar("true or false", lambda value: isinstance(value, bool))
_STRING = Scalar("a string", lambda value: isinstance(value, str))
_OBJECT = Scalar("an object", lambda value: isinstance(value, dict))
_DIGEST = Scalar(
    "a SHA-256 digest", lambda value: isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value)
)
_LAYER = {
    "inputs": SIZE,
    "outputs": SIZE,
    "activation": _make_enum("sigmoid", "tanh", "relu", None),
    "weight_rate": _FACTOR,
    "bias_rate": _FACTOR,
}
USER_BACKBONE_KIND = "user"
_BACKBONE = TaggedUnion({USER_BACKBONE_KIND: {"class_name": _STRING}}, is_open=True)
"""The descriptions of built-in backbones are validated by their registry, which imports torch."""


def make_decoding_schema(version: int) -> dict[str, Any]:
    """Return the keys that model.json shares with an export's decoding.json."""
    decoding = {
        "acoustic_scale": _SCALE,
        "prior_scale": _FACTOR,
        "frame_subsampling": SIZE,
        "self_loop_scale": _FACTOR if version >= 2 else OptionalKey(_FACTOR),
        "lattice_scale": _SCALE if version >= 2 else OptionalKey(_SCALE),
    }
    criterion = _make_enum(*get_args(TrainingCriterion))
    return {
        "decoding": decoding,
        "criterion": criterion if version >= 3 else OptionalKey(criterion),
    }


def make_manifest_schema(version: int) -> dict[str, Any]:
    """Return the schema of model.json in format `version`. A key that it lacks is an error."""
    schema = make_decoding_schema(version) | {
        "features": {"cmvn_opts": allow_null(_STRING), "delta_opts": allow_null(_STRING)},
        "network": {
            "feature_dim": SIZE,
            "vector_dim": COUNT if version >= 2 else OptionalKey(COUNT),
            "offsets": [_OFFSET],
            "body": OptionalKey(_BACKBONE),
            "layers": [_LAYER],
        },
        "tree_sha256": allow_null(_DIGEST),
    }
    added_in_format_2 = {"int8": BOOLEAN, "detects": [_STRING]}
    added_in_format_3 = {"network_sha256": _DIGEST, "checksums": {str: _DIGEST}}
    for key, value_schema in (added_in_format_2 | added_in_format_3).items():
        schema[key] = value_schema if version >= 3 else OptionalKey(value_schema)
    return schema


def validate_value(value: Any, schema: Any, key_path: str = "") -> None:
    """Raise ValueError, naming the key, unless `value` matches `schema`.

    A schema is a Scalar, a TaggedUnion, a list of one element schema, a dict from key to
    schema, or `{str: schema}` for an object with arbitrary keys.
    """
    if isinstance(schema, OptionalKey):
        validate_value(value, schema.schema, key_path)
    elif isinstance(schema, Scalar):
        if not schema.is_valid(value):
            raise ValueError(f"{key_path} must be {schema.description}, got {value!r:.80}")
    elif isinstance(schema, list):
        if not isinstance(value, list):
            raise ValueError(f"{key_path} must be a list, got {value!r:.80}")
        for index, element in enumerate(value):
            validate_value(element, schema[0], f"{key_path}[{index}]")
    else:
        validate_value(value, _OBJECT, key_path)
        if isinstance(schema, TaggedUnion):
            kind = value.get("kind")
            if schema.is_open and isinstance(kind, str) and kind not in schema.variants:
                return
            validate_value(kind, _make_enum(*schema.variants), f"{key_path}.kind")
            schema = {"kind": _STRING, **schema.variants[value["kind"]]}
        _validate_object(value, schema, f"{key_path}." if key_path else "")


def _validate_object(value: dict[str, Any], schema: dict[Any, Any], prefix: str) -> None:
    if str in schema:
        schema = dict.fromkeys(value, schema[str])
    if unknown_keys := value.keys() - schema.keys():
        key = min(unknown_keys)
        raise ValueError(f"unknown key {prefix}{key}; {format_suggestion(key, list(schema))}")
    for key, value_schema in schema.items():
        if key in value:
            validate_value(value[key], value_schema, prefix + key)
        elif not isinstance(value_schema, OptionalKey):
            raise ValueError(f"the key {prefix}{key} is missing")
