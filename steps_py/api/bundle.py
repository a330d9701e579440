"""Reads a bundle: a directory with a model and everything that recognition needs."""

import dataclasses
from pathlib import Path, PurePosixPath
from typing import Any

from steps_py.api.config import ModelSourceConfig
from steps_py.api.description import (
    ModelDescription,
    SearchSpec,
    check_search_spec,
    describe_model_directory,
    resolve_audio_stages,
)
from steps_py.core.config import Setting, build_config, format_value
from steps_py.core.errors import SenoneError
from steps_py.data.config import FeatureConfig
from steps_py.decode.config import FirstPassConfig, SearchConfig
from steps_py.frontend.serialisation import FRONT_END_FILE, read_front_end
from steps_py.frontend.stages import Fmllr, ModelStage, iterate_stages
from steps_py.models.checksums import compute_file_digest
from steps_py.records.record import CorruptFileError, read_versioned_json
from steps_py.scoring.layout import ScoringWeights

BUNDLE_MANIFEST = "bundle.json"
BUNDLE_FORMAT = 1
MODEL_DIRECTORY = "model"
LANG_DIRECTORY = "lang"


def describe_model(
    directory: Path, source: ModelSourceConfig, features: FeatureConfig
) -> ModelDescription:
    """Return the description of a bundle or a model directory, with absolute paths."""
    directory = directory.absolute()
    source = ModelSourceConfig(*(path and path.absolute() for path in (source.graph, source.gmm)))
    if not (directory / BUNDLE_MANIFEST).exists():
        return describe_model_directory(directory, source, features)
    description = read_bundle(directory)
    model_directory, searches = description.model_directory, dict(description.searches)
    if source.graph:
        spec = dataclasses.replace(searches[model_directory], graph_directory=source.graph)
        check_search_spec(model_directory, spec)
        searches[model_directory] = spec
    front_end = resolve_audio_stages(description.front_end, features, model_directory)
    return dataclasses.replace(description, front_end=front_end, searches=searches)


def read_bundle(directory: Path) -> ModelDescription:
    """Verify the checksums of the bundle in `directory`, and return its description."""
    directory = directory.resolve()
    manifest_path, model_directory = directory / BUNDLE_MANIFEST, directory / MODEL_DIRECTORY
    manifest = read_versioned_json(manifest_path, BUNDLE_FORMAT)
    try:
        _verify_checksums(directory, manifest["checksums"])
        searches = {
            _resolve_member(directory, name): _decode_search_spec(directory, entry)
            for name, entry in manifest["searches"].items()
        }
        weights = ScoringWeights(int(manifest["lm_weight"]), float(manifest["insertion_penalty"]))
        if weights.lm_weight < 1:
            raise ValueError(f"lm_weight must be at least 1, got {weights.lm_weight}")
        if not (recorded := read_front_end(model_directory)):
            raise SenoneError(f"{model_directory / FRONT_END_FILE} is missing")
        stages = [stage for stage in iterate_stages(recorded[0]) if isinstance(stage, ModelStage)]
        if outside := [stage for stage in stages if not stage.directory.is_relative_to(directory)]:
            raise SenoneError(f"the {outside[0]} is outside the bundle {directory}")
        first_passes = [stage.directory for stage in stages if isinstance(stage, Fmllr)]
        if missing := {model_directory, *first_passes} - searches.keys():
            raise KeyError(f"searches.{min(missing).relative_to(directory)}")
    except KeyError as error:
        raise CorruptFileError(manifest_path, f"the key {error.args[0]} is missing") from None
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise CorruptFileError(manifest_path, error) from None
    return ModelDescription(model_directory, recorded[0], searches, weights)


def encode_search_spec(spec: SearchSpec, graph_name: str) -> dict[str, Any]:
    """Return the entry of `searches` for `spec`, whose graph is `graph_name` in the bundle."""
    return {"graph": graph_name, **vars(spec.search), **vars(spec.first_pass)}


def _decode_search_spec(directory: Path, entry: dict[str, Any]) -> SearchSpec:
    settings = {
        name: Setting(format_value(entry[name]), f"{directory / BUNDLE_MANIFEST}: {name}")
        for name in (*vars(SearchConfig()), *vars(FirstPassConfig()))
    }
    return SearchSpec(
        _resolve_member(directory, entry["graph"]),
        build_config(SearchConfig, settings),
        build_config(FirstPassConfig, settings),
    )


def _resolve_member(directory: Path, name: str) -> Path:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ValueError(f"the path {name} is outside the bundle")
    return directory / name


def _verify_checksums(directory: Path, checksums: dict[str, str]) -> None:
    for name, expected_digest in checksums.items():
        path = _resolve_member(directory, name)
        digest = compute_file_digest(path)
        # Recognition does not read the lang directory, which may be deleted to save space.
        if digest is None and not name.startswith(f"{LANG_DIRECTORY}/"):
            raise SenoneError(f"{path} is missing, but {BUNDLE_MANIFEST} lists it")
        if digest not in (None, expected_digest):
            raise SenoneError(
                f"{path} is corrupt or was replaced: it does not match its checksum in "
                f"{BUNDLE_MANIFEST}; copy or export the bundle again"
            )
