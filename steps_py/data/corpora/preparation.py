"""Options, downloads and output layout shared by the recipes' data preparation."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError
from steps_py.core.machine import get_cache_directory
from steps_py.core.progress import log_message
from steps_py.data.datadir import Utterance, write_data_dir
from steps_py.records.step import Step


@dataclass(frozen=True)
class CorpusConfig:
    corpus: Path | None = define_option(None, "the path of an existing copy of the corpus")


@dataclass(frozen=True)
class AudioLocation:
    """A setting of data preparation, because wav.scp must follow audio that was moved."""

    audio_root: str


def make_audio_location(directory: Path) -> AudioLocation:
    return AudioLocation(str(directory.absolute()))


def write_sets(step: Step, sets: Mapping[str, Collection[Utterance]]) -> None:
    for name, utterances in sets.items():
        if not utterances:
            raise SenoneError(f"the corpus has no utterances for the {name} set")
        for utterance in utterances:
            if not utterance.audio.exists() and not utterance.audio.is_relative_to(step.directory):
                raise SenoneError(f"{utterance.audio}, the audio of {utterance.name}, is missing")
        write_data_dir(step.staging_directory / name, utterances)
        speaker_count = len({utterance.speaker for utterance in utterances})
        log_message(
            f"{step.directory / name}: {len(utterances)} utterances of {speaker_count} speakers"
        )


def download_file(url: str, name: str, checksum: str | None, fallback_option: str) -> Path:
    """Download `url` to `name` in the cache unless it is there, and return its path.

    On failure, the error message suggests `fallback_option`.
    """
    path = get_cache_directory() / "downloads" / name
    if not path.exists():
        import pooch

        try:
            pooch.retrieve(url, checksum, name, path.parent, progressbar=True)
        except (OSError, ValueError) as error:
            raise SenoneError(
                f"could not download {url}: {error}\n"
                f"Download it manually, and pass {fallback_option}"
            ) from None
    return path


def download_and_extract(url: str, name: str, checksum: str | None) -> Path:
    """Download and extract the .tar.gz at `url` once. Return its single top-level directory."""
    directory = get_cache_directory() / "corpora" / name
    if not directory.exists():
        archive = download_file(url, f"{name}.tar.gz", checksum, "--corpus")
        partial_directory = directory.with_name(f".{name}.partial")
        shutil.rmtree(partial_directory, ignore_errors=True)
        shutil.unpack_archive(archive, partial_directory, filter="data")
        next(partial_directory.iterdir()).rename(directory)
        partial_directory.rmdir()
        archive.unlink()
    return directory
