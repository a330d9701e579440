"""Finds the chain of a data or model directory, without writing to it.

Directories without FRONT_END_FILE are migrated in memory: those of senone 0.4.0 and earlier from
their conf/ pointers and step records, and Kaldi's from the other directories of their setup.
"""

import filecmp
import gzip
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from steps_py.core.config import read_config
from steps_py.core.errors import SenoneError
from steps_py.core.text import read_number, read_table
from steps_py.frontend.model_stages import (
    compute_gmm_input_dimension,
    is_speaker_adapted,
    make_fmllr_stage,
    read_bottleneck_stages,
    read_gmm_stages,
    read_network_stages,
)
from steps_py.frontend.moments import read_gmm_moments, read_network_moments
from steps_py.frontend.serialisation import read_front_end, read_pointer
from steps_py.frontend.stages import UNKNOWN, AudioFeatures, Chain, Fmllr, Paste, Storage
from steps_py.kaldi.archive import is_archive_offset, read_matrix_at_offset
from steps_py.kaldi.objects import load_floats
from steps_py.records.record import Record

_AUDIO_ARCHIVE = re.compile(r"(?:raw_)?(mfcc|fbank)[._](?!pitch)")
_SOURCE_INPUT_INDEX = {"align": 2, "export-nnet1": 0, "import-dir": 0}
"""For steps that copy a model: which of their inputs is that model's directory."""
_MAX_MOMENT_DISTANCE = 0.02
"""On AN4 a network's normalisation is 0.006 from its SAT GMM, and 0.04 from final.alimdl."""


def read_audio_stage(kind: str, config_path: Path | None) -> AudioFeatures:
    settings = read_config(config_path) if config_path else {}
    options = (f"--{name.replace('_', '-')}={text}" for name, (text, _) in settings.items())
    return AudioFeatures(kind, tuple(options))


def read_feature_config(directory: Path, kinds: tuple[str, ...] = ("mfcc", "fbank")) -> Chain:
    """Return the chain of the first conf/KIND.conf that `directory` has, or UNKNOWN."""
    for kind in kinds:
        if (config_path := directory / "conf" / f"{kind}.conf").exists():
            return read_audio_stage(kind, config_path), Storage()
    return UNKNOWN


def list_archives(data_directory: Path) -> set[Path]:
    """Return the archives of feats.scp, or none if it has commands or ranges or is absent."""
    index_path = data_directory / "feats.scp"
    targets = list(read_table(index_path).values()) if index_path.exists() else []
    if not all(map(is_archive_offset, targets)):
        return set()
    return set(map(Path, {target.rpartition(":")[0] for target in targets}))


def describe_features(data_directory: Path) -> Chain:
    """Return the chain that made the features of `data_directory`, or UNKNOWN."""
    archives = list_archives(data_directory)
    if (chain := _describe_archives(data_directory, archives)) != UNKNOWN:
        return chain
    # A subset or a split has no conf/, but the directory that holds its archives may have.
    chains = set()
    for archive_directory in {archive.parent for archive in archives}:
        members = {archive for archive in archives if archive.parent == archive_directory}
        chain = UNKNOWN
        for owner in (archive_directory, archive_directory.parent):
            if _get_names(members) <= _get_names(list_archives(owner)):
                chain = _describe_archives(owner, members)
        if chain == UNKNOWN and (kind := _get_audio_kind(members)):
            chain = AudioFeatures(kind, None), Storage()
        chains.add(chain)
    return chains.pop() if len(chains) == 1 else UNKNOWN


def _get_names(archives: set[Path]) -> set[str]:
    return {archive.name for archive in archives}


def _get_audio_kind(archives: set[Path]) -> str | None:
    kinds = {match and match[1] for match in map(_AUDIO_ARCHIVE.match, _get_names(archives))}
    return kinds.pop() if len(kinds) == 1 else None


def _describe_archives(data_directory: Path, archives: set[Path]) -> Chain:
    """Return the chain in conf/ if it matches `archives`. Kaldi may have replaced feats.scp."""
    if not archives:
        return UNKNOWN
    names, recorded = _get_names(archives), read_front_end(data_directory)
    if recorded and names <= recorded[1]:
        return recorded[0]
    if kind := _get_audio_kind(archives):
        return read_feature_config(data_directory, (kind,))
    pointers = {"feats_fmllr_": "gmm_dir", "bnfea_": "nnet_dir", "pasted_": "prepended"}
    for prefix, pointer in pointers.items():
        has_pointer = (data_directory / "conf" / pointer).exists()
        if has_pointer and all(name.startswith(prefix) for name in names):
            return _migrate_pointers(data_directory)
    return UNKNOWN


def _migrate_pointers(directory: Path, gmm_directory: Path | None = None) -> Chain:
    gmm_directory = gmm_directory or read_pointer(directory, "gmm_dir")
    network_directory = read_pointer(directory, "nnet_dir")
    if any(target and not target.is_dir() for target in (gmm_directory, network_directory)):
        return UNKNOWN
    if network_directory:
        removed_components = read_number(directory / "conf/remove_last_components")
        bottleneck = read_bottleneck_stages(network_directory, removed_components)
        chain = (*describe_model_input(network_directory), *bottleneck, Storage())
    else:
        chain = read_feature_config(directory)
    if gmm_directory:
        chain += (*read_all_gmm_stages(gmm_directory), Storage())
    if (first := read_feature_config(directory / "conf/prepended")) != UNKNOWN:
        chain += (Paste(first), Storage())
    return chain


def read_all_gmm_stages(gmm_directory: Path) -> Chain:
    """Return a GMM's stages, with fMLLR if it is a SAT model."""
    fmllr = (make_fmllr_stage(gmm_directory),) if is_speaker_adapted(gmm_directory) else ()
    return *read_gmm_stages(gmm_directory), *fmllr


def is_network_directory(directory: Path) -> bool:
    names = ("model.json", "final.nnet", "final.feature_transform")
    return any((directory / name).exists() for name in names)


def describe_model_input(model_directory: Path, gmm_directory: Path | None = None) -> Chain:
    """Return the chain of the stored features that a model takes, or UNKNOWN.

    `gmm_directory` replaces the GMM that a directory without a recorded chain points to.
    """
    if recorded := read_front_end(model_directory):
        chain = recorded[0]
    else:
        chain = _migrate_pointers(model_directory, gmm_directory)
        if chain == UNKNOWN:
            chain = _describe_from_records(model_directory)
    if chain != UNKNOWN:
        return chain
    if gmm_directory:
        return *describe_model_input(gmm_directory), *read_all_gmm_stages(gmm_directory), Storage()
    # An unreadable sibling directory is not an error of this model.
    with suppress(SenoneError, OSError, EOFError):
        if is_network_directory(model_directory):
            return _infer_network_input(model_directory)
        return _infer_gmm_input(model_directory)
    return UNKNOWN


def _describe_from_records(model_directory: Path) -> Chain:
    for record in Record.load_all(model_directory):
        input_paths = record.get_input_paths(model_directory)
        if record.step == "pretrain-dbn":
            return describe_features(input_paths[0])
        if record.step in _SOURCE_INPUT_INDEX:
            source = input_paths[_SOURCE_INPUT_INDEX[record.step]]
            if _have_same_file(source, model_directory, "final.mdl"):
                return describe_model_input(source)
    return UNKNOWN


def _have_same_file(first: Path, second: Path, name: str) -> bool:
    paths = first / name, second / name
    return all(map(Path.is_file, paths)) and filecmp.cmp(*paths, shallow=False)


def find_setup_root(model_directory: Path) -> Path | None:
    """Return the parent of the exp/ directory that contains `model_directory`."""
    ancestors = model_directory.resolve().parents
    return next((path.parent for path in ancestors if path.name.startswith("exp")), None)


def _infer_network_input(directory: Path) -> Chain:
    """Return the chain of the sibling GMM whose tree and moments match those of `directory`."""
    moments = read_network_moments(directory)
    if moments is None or read_network_stages(directory):
        return UNKNOWN
    candidates = [
        path.parent
        for path in sorted(directory.resolve().parent.glob("*/final.occs"))
        if _have_same_file(path.parent, directory, "tree")
    ]
    if not candidates:
        return UNKNOWN
    gmm_directory = max(candidates, key=lambda candidate: (candidate / "graph").is_dir())
    occupancies = load_floats(gmm_directory / "final.occs").astype(np.float64)
    is_adapted = is_speaker_adapted(gmm_directory)
    distances = []
    for name in ("final.mdl", "final.alimdl") if is_adapted else ("final.mdl",):
        gmm_moments = read_gmm_moments(gmm_directory / name, occupancies)
        if gmm_moments.mean.shape != moments.mean.shape:
            return UNKNOWN
        distances.append(moments.compute_distance(gmm_moments))
    is_ambiguous = is_adapted and max(distances) < 2 * min(distances)
    if not min(distances) < _MAX_MOMENT_DISTANCE or is_ambiguous:
        return UNKNOWN
    chain = (*describe_model_input(gmm_directory), *read_gmm_stages(gmm_directory))
    if is_adapted and distances[0] < distances[1]:
        # No digest: moments do not distinguish two SAT models on the same LDA+MLLT features.
        chain += (Fmllr(gmm_directory),)
    return *chain, Storage()


def _infer_gmm_input(directory: Path) -> Chain:
    """Return the chain on which the setup's copies of the GMM's training set agree, if they do."""
    root, key = find_setup_root(directory), _read_training_key(directory)
    if root is None or key is None:
        return UNKNOWN
    dimension = compute_gmm_input_dimension(directory)
    archives_by_chain: dict[Chain, set[Path]] = {}
    for index_path in root.glob("data*/*/feats.scp"):
        speakers = read_table(index_path.with_name("utt2spk"))
        if key in speakers or key in speakers.values():
            target = next(iter(read_table(index_path).values()), "")
            if (
                is_archive_offset(target)
                and read_matrix_at_offset(str(root / target)).shape[1] != dimension
            ):
                continue
            archives = archives_by_chain.setdefault(describe_features(index_path.parent), set())
            archives |= list_archives(index_path.parent)
    complete = [chain for chain in archives_by_chain if getattr(chain[0], "options", None)]
    if len(complete) != 1:
        return UNKNOWN
    # Subsets lack conf/, but share the archives of the complete set.
    described = archives_by_chain[complete[0]]
    are_all_described = all(
        archives and archives <= described for archives in archives_by_chain.values()
    )
    return complete[0] if are_all_described else UNKNOWN


def _read_training_key(gmm_directory: Path) -> str | None:
    """Return the id of an utterance or a speaker that the GMM aligned."""
    for name, open_file in (("ali.1.gz", gzip.open), ("trans.1", open)):
        if (gmm_directory / name).exists():
            with open_file(gmm_directory / name, "rb") as stream:
                return str(stream.read(1024).partition(b" ")[0].decode(errors="replace"))
    return None
