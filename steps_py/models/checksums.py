"""Checksums in model.json of the other files of a network's directory. Imports no torch."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from steps_py.core.errors import SenoneError
from steps_py.lang.graph import PHONE_SCORES
from steps_py.models.layout import (
    BACKBONE_CODE,
    COUNTS,
    MANIFEST,
    NNET1_NETWORK,
    NNET1_TRANSFORM,
    WEIGHTS,
    read_manifest,
)
from steps_py.records.record import CorruptFileError, Record

_REQUIRED_FILES = (WEIGHTS, PHONE_SCORES, BACKBONE_CODE)
_CHECKSUMMED_FILES = (
    *_REQUIRED_FILES,
    *("final.mdl", "phones.txt", "cmvn_opts", "delta_opts"),
    *(NNET1_NETWORK, NNET1_TRANSFORM, COUNTS),
)


def compute_file_digest(path: Path) -> str | None:
    """Return the SHA-256 digest of `path`, or None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_manifest(directory: Path, manifest: dict[str, Any]) -> None:
    """Write `manifest` as model.json, with the checksums of the files now in `directory`."""
    digests = {name: compute_file_digest(directory / name) for name in _CHECKSUMMED_FILES}
    manifest = manifest | {
        "network_sha256": _compute_network_digest(manifest),
        "tree_sha256": compute_file_digest(directory / "tree"),
        "checksums": {name: digest for name, digest in digests.items() if digest},
    }
    (directory / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def update_checksums(directory: Path) -> None:
    """Recompute the checksums in `directory` after a file such as final.mdl was rewritten."""
    write_manifest(directory, json.loads((directory / MANIFEST).read_bytes()))


def verify_checksums(directory: Path) -> bool:
    """Raise SenoneError if a file of the model in `directory` differs from its checksum.

    Formats 1 and 2 have their checksums in the step record. Return False if none are found.
    """
    manifest = read_manifest(directory)
    if compute_file_digest(directory / "tree") not in (None, manifest["tree_sha256"]):
        raise SenoneError(
            f"{directory / 'tree'} is not the tree that this network was trained with"
        )
    if "checksums" in manifest:
        checksums, source = manifest["checksums"], MANIFEST
        if WEIGHTS not in checksums:
            raise CorruptFileError(directory / MANIFEST, f"the key checksums.{WEIGHTS} is missing")
        if unknown_names := checksums.keys() - {*_CHECKSUMMED_FILES}:
            raise CorruptFileError(
                directory / MANIFEST, f"unknown key checksums.{min(unknown_names)}"
            )
        if manifest.get("network_sha256") != _compute_network_digest(manifest):
            raise CorruptFileError(
                directory / MANIFEST, "network and features do not match network_sha256"
            )
    else:
        checksums, source = _read_recorded_checksums(directory), "the step record"
    for name in filter(checksums.__contains__, _CHECKSUMMED_FILES):
        digest = compute_file_digest(directory / name)
        if digest is None and name in _REQUIRED_FILES:
            raise SenoneError(f"{directory / name} is missing, but {source} lists it")
        if digest not in (None, checksums[name]):
            raise make_mismatch_error(directory / name, f"its checksum in {source}")
    return WEIGHTS in checksums


def make_mismatch_error(path: Path, reference: str) -> SenoneError:
    """Return the error for a file of a model that does not match `reference`."""
    recovery_hint = "restore it, or rerun the step that wrote the model"
    if path.name in (NNET1_NETWORK, NNET1_TRANSFORM, COUNTS):
        recovery_hint += f". To use the directory's nnet1 files instead, remove {MANIFEST}"
    return SenoneError(
        f"{path} is corrupt or was replaced: it does not match {reference}; {recovery_hint}"
    )


def _read_recorded_checksums(directory: Path) -> dict[str, str]:
    with suppress(CorruptFileError):
        for record in Record.load_all(directory):
            if WEIGHTS in record.outputs:
                return record.outputs
    return {}


def _compute_network_digest(manifest: dict[str, Any]) -> str:
    description = json.dumps([manifest["features"], manifest["network"]], sort_keys=True)
    return hashlib.sha256(description.encode()).hexdigest()
