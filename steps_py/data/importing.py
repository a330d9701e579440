"""Copies a user's Kaldi directories, so that a recipe never modifies the originals."""

import os
import shlex
from pathlib import Path

from steps_py.core.scp_paths import decode_scp_path, encode_scp_path
from steps_py.core.text import read_table, write_table
from steps_py.data.front_end import inherit_front_end
from steps_py.records.step import Step


def import_directory(step: Step, source: Path) -> None:
    for path in source.iterdir():
        if path.suffix == ".scp":
            write_table(
                step.staging_directory / path.name,
                make_entries_absolute(read_table(path), path.name),
            )
        elif not path.name.startswith("."):
            step.copy_files(source, path.name)
    inherit_front_end(step, source)


def make_entries_absolute(index: dict[str, str], file_name: str) -> dict[str, str]:
    """Return the entries of the scp `file_name`, made independent of the working directory."""
    working_directory = os.getcwd()

    def make_entry_absolute(target: str) -> str:
        if target.endswith("|"):
            return f"cd {shlex.quote(working_directory)} && {target}"
        if file_name == "wav.scp" and not os.path.isabs(decode_scp_path(target)):
            return encode_scp_path(Path(target))
        is_uri = decode_scp_path(target) != target
        return target if is_uri else os.path.join(working_directory, target)

    return {key: make_entry_absolute(target) for key, target in index.items()}
