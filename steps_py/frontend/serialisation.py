"""A chain as JSON, with its directories relative to the directory that it describes."""

import dataclasses
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from steps_py.core.errors import SenoneError
from steps_py.core.text import write_lines
from steps_py.frontend import stages
from steps_py.frontend.stages import Chain, Stage
from steps_py.records.record import read_versioned_json

FRONT_END_FILE = "conf/front_end.json"
"""In a data directory, what made its features; in a model directory, the features that it takes."""
_FORMAT = 1
_STAGE_TYPES: dict[str, type[Stage]] = {
    "unknown": stages.UnknownFeatures,
    "audio": stages.AudioFeatures,
    "storage": stages.Storage,
    "cmvn": stages.Cmvn,
    "splice": stages.Splice,
    "deltas": stages.Deltas,
    "transform": stages.Transform,
    "fmllr": stages.Fmllr,
    "bottleneck": stages.Bottleneck,
    "paste": stages.Paste,
}
_STAGE_NAMES = {stage_type: name for name, stage_type in _STAGE_TYPES.items()}


def encode_chain(chain: Chain, base_directory: Path) -> list[dict[str, Any]]:
    entries = []
    for stage in chain:
        entry = {field.name: getattr(stage, field.name) for field in dataclasses.fields(stage)}
        if "directory" in entry:
            entry["directory"] = os.path.relpath(
                entry["directory"].resolve(), base_directory.resolve()
            )
        if "first" in entry:
            entry["first"] = encode_chain(entry["first"], base_directory)
        entries.append({"stage": _STAGE_NAMES[type(stage)], **entry})
    return entries


def decode_chain(entries: list[dict[str, Any]], base_directory: Path) -> Chain:
    """Invert encode_chain, or raise KeyError, TypeError or ValueError for invalid `entries`."""
    chain = []
    for entry in map(dict, entries):
        if "directory" in entry:
            entry["directory"] = resolve_relative_path(base_directory, entry["directory"])
        if "first" in entry:
            entry["first"] = decode_chain(entry["first"], base_directory)
        if entry.get("options") is not None:
            entry["options"] = tuple(map(str, entry["options"]))
        chain.append(_STAGE_TYPES[entry.pop("stage")](**entry))
    if not chain or not isinstance(chain[0], stages.AudioFeatures | stages.UnknownFeatures):
        raise ValueError("the first stage must be audio or unknown")
    return tuple(chain)


def resolve_relative_path(base_directory: Path, relative_path: str) -> Path:
    return Path(os.path.normpath(base_directory.resolve() / relative_path))


def write_front_end(
    chain: Chain, archive_names: Collection[str], output_directory: Path, final_directory: Path
) -> None:
    """Write FRONT_END_FILE into `output_directory`, whose files will move to `final_directory`.

    `archive_names` are the base names of the feature archives that `chain` made, if any.
    """
    content = {
        "format": _FORMAT,
        "stages": encode_chain(chain, final_directory),
        "archives": sorted(archive_names),
    }
    write_lines(output_directory / FRONT_END_FILE, [json.dumps(content, indent=1)])


def read_front_end(directory: Path) -> tuple[Chain, set[str]] | None:
    """Return the chain and the archive names that `directory` records, if it has the file."""
    path = directory / FRONT_END_FILE
    if not path.exists():
        return None
    content = read_versioned_json(path, _FORMAT)
    try:
        return decode_chain(content["stages"], directory), set(content["archives"])
    except (KeyError, TypeError, ValueError) as error:
        raise SenoneError(f"{path} is not a valid front-end description: {error!r}") from None


def read_pointer(directory: Path, name: str) -> Path | None:
    """Return the target of conf/gmm_dir or conf/nnet_dir, which 0.4.0 wrote in place of a chain."""
    path = directory / "conf" / name
    if not path.exists():
        return None
    return resolve_relative_path(directory, path.read_text(encoding="utf-8").rstrip("\n"))


def find_bottleneck_network(directory: Path) -> Path | None:
    """Return the directory of the last network in the chain of `directory`, if there is one."""
    if recorded := read_front_end(directory):
        networks = [stage for stage in recorded[0] if isinstance(stage, stages.Bottleneck)]
        return networks[-1].directory if networks else None
    return read_pointer(directory, "nnet_dir")
