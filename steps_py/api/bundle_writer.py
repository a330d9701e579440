"""Selects the files of a bundle, and writes them with the manifest."""

import dataclasses
import filecmp
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from steps_py.api.bundle import (
    BUNDLE_FORMAT,
    BUNDLE_MANIFEST,
    LANG_DIRECTORY,
    MODEL_DIRECTORY,
    encode_search_spec,
)
from steps_py.api.description import ModelDescription
from steps_py.core.errors import SenoneError, require_files
from steps_py.core.text import write_lines
from steps_py.decode.provenance import has_recorded_file, load_record
from steps_py.frontend.discovery import find_setup_root
from steps_py.frontend.model_stages import read_network_options
from steps_py.frontend.serialisation import write_front_end
from steps_py.frontend.stages import Chain, ModelStage, Paste, Transform, iterate_stages
from steps_py.lang.graph import PHONE_SCORES
from steps_py.models import layout
from steps_py.models.checksums import compute_file_digest, verify_checksums
from steps_py.records.outputs import OUTPUT_SPECS

_COMMON_FILES = (
    *("final.mdl", "tree", "phones.txt", "cmvn_opts", "delta_opts", "frame_subsampling_factor"),
    *(PHONE_SCORES, layout.PRIOR_COUNTS),
)
_GMM_FILES = ("final.alimdl", "final.mat", "splice_opts")
_NETWORK_FILES = (layout.MANIFEST, layout.WEIGHTS, layout.BACKBONE_CODE)
_NNET1_FILES = (
    layout.NNET1_NETWORK,
    layout.NNET1_TRANSFORM,
    layout.COUNTS,
    "norm_vars",
    "delta_order",
)
_GRAPH_SOURCES = ("L_disambig.fst", "G.fst")


class BundleWriter:
    def __init__(self, description: ModelDescription, lang_directory: Path | None) -> None:
        self._description = description
        self._names = {description.model_directory: MODEL_DIRECTORY}
        """Maps the directory of each model or stage to its name in the bundle."""
        self._graph_names = {description.graph_directory.resolve(): "graph"}
        self.source_files: dict[str, Path] = {}
        """Maps the name of each file in the bundle to the file that it is a copy of."""
        self._add_model(description.model_directory)
        for stage in iterate_stages(description.front_end):
            if isinstance(stage, ModelStage):
                name = self._names.setdefault(stage.directory, f"front_end/{len(self._names)}")
                if isinstance(stage, Transform):
                    self._add_files(name, stage.directory, ["final.mat"])
                else:
                    self._add_model(stage.directory)
        for directory, spec in description.searches.items():
            default_name = f"{self._names[directory]}/graph"
            name = self._graph_names.setdefault(spec.graph_directory.resolve(), default_name)
            self._add_files(name, spec.graph_directory, OUTPUT_SPECS["mkgraph"].patterns)
        if lang_directory:
            self._add_files(LANG_DIRECTORY, lang_directory, OUTPUT_SPECS["prepare-lang"].patterns)

    def get_settings(self) -> dict[str, object]:
        """Return the keys of the manifest, other than its format and checksums."""
        searches = {
            self._names[directory]: encode_search_spec(
                spec, self._graph_names[spec.graph_directory.resolve()]
            )
            for directory, spec in self._description.searches.items()
        }
        return {**self._description.weights._asdict(), "searches": searches}

    def relocate_chain(self, chain: Chain, directory: Path) -> Chain:
        """Return `chain` with its stages' directories in the bundle `directory`."""
        stages = list(chain)
        for index, stage in enumerate(chain):
            if isinstance(stage, ModelStage):
                stages[index] = dataclasses.replace(
                    stage, directory=directory / self._names[stage.directory]
                )
            elif isinstance(stage, Paste):
                stages[index] = Paste(self.relocate_chain(stage.first, directory))
        return tuple(stages)

    def write_files(self, directory: Path) -> None:
        """Write the bundle into the empty `directory`."""
        for source_directory in self._names:
            # The checksums of formats 1 and 2 are in the step record, which is not copied.
            if (source_directory / layout.MANIFEST).exists():
                verify_checksums(source_directory)
        for name, source in self.source_files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, directory / name)
        chain = self.relocate_chain(self._description.front_end, directory)
        write_front_end(chain, (), directory / MODEL_DIRECTORY, directory / MODEL_DIRECTORY)
        checksums = {
            path.relative_to(directory).as_posix(): compute_file_digest(path)
            for path in sorted(directory.rglob("*"))
            if path.is_file()
        }
        manifest = {"format": BUNDLE_FORMAT, **self.get_settings(), "checksums": checksums}
        write_lines(directory / BUNDLE_MANIFEST, [json.dumps(manifest, indent=1)])

    def _add_model(self, directory: Path) -> None:
        names: tuple[str, ...]
        if (directory / layout.MANIFEST).exists():
            names = _NETWORK_FILES
        elif layout.is_network_dir(directory):
            read_network_options(directory)  # Refuses options whose files a bundle omits.
            names = _NNET1_FILES
        else:
            names = _GMM_FILES
        self._add_files(self._names[directory], directory, (*_COMMON_FILES, *names))

    def _add_files(self, name: str, directory: Path, patterns: Iterable[str]) -> None:
        for path in sorted(path for pattern in patterns for path in directory.glob(pattern)):
            if path.is_file():
                self.source_files[f"{name}/{path.relative_to(directory)}"] = path


def find_lang_directory(graph_directory: Path, requested_directory: Path | None) -> Path | None:
    """Return the lang directory from which `graph_directory` was built, if it can be identified.

    `requested_directory` is the user's choice, which must have the graph's word list.
    """

    def has_graph_words(directory: Path) -> bool:
        paths = directory / "words.txt", graph_directory / "words.txt"
        return paths[0].is_file() and filecmp.cmp(*paths, shallow=False)

    if requested_directory:
        require_files(requested_directory, "a lang directory for decoding", *_GRAPH_SOURCES)
        if not has_graph_words(requested_directory):
            raise SenoneError(
                f"--lang {requested_directory} and {graph_directory} have different words.txt"
            )
        return requested_directory
    if record := load_record(graph_directory, "mkgraph"):
        directory = record.get_input_paths(graph_directory)[0]
        is_unchanged = all(has_recorded_file(record, directory / name) for name in _GRAPH_SOURCES)
        return directory if is_unchanged else None
    # A graph without a record is in a bundle, or was built by Kaldi from one of data/lang*.
    root = find_setup_root(graph_directory)
    siblings = [graph_directory.parent / LANG_DIRECTORY]
    candidates = {
        tuple(compute_file_digest(directory / name) for name in _GRAPH_SOURCES): directory
        for directory in [*(sorted(root.glob("data*/lang*")) if root else ()), *siblings]
        if all((directory / name).is_file() for name in _GRAPH_SOURCES)
        and has_graph_words(directory)
    }
    return next(iter(candidates.values())) if len(candidates) == 1 else None
