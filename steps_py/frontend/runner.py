"""Runs a chain on the audio of one speaker, in a temporary directory."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.text import write_table
from steps_py.frontend.stages import (
    AudioFeatures,
    Bottleneck,
    Chain,
    Cmvn,
    Deltas,
    Fmllr,
    Paste,
    Splice,
    Stage,
    Storage,
    Transform,
)
from steps_py.frontend.storage import drop_empty_matrices, make_storage_command
from steps_py.kaldi.archive import make_ark_scp_wspecifier, read_entries
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.execution.process import open_pipeline_output, run_pipelines
from steps_py.kaldi.objects import Floats, read_floats

_SPEAKER = "speaker"
_PLAIN_OPTION = re.compile(r"--[\w-]+(=([\w.+-]*|[\d:]+))?")
"""Excludes specifiers, through which a model's options could make Kaldi run a command."""


@dataclass(frozen=True)
class SpeakerFeatures:
    """The features of one speaker's utterances, computed when `pipeline` runs."""

    pipeline: Pipeline
    directory: Path
    """The data directory of the stored features from which `pipeline` starts."""
    frame_counts: dict[str, int]
    """By utterance id, without the utterances that are shorter than one frame."""

    def iterate_matrices(self) -> Iterator[tuple[str, Floats]]:
        """Yield each utterance id with its features, of shape (frame_count, feature_dim)."""
        if self.frame_counts:
            with open_pipeline_output(self.pipeline) as stream:
                yield from read_entries(stream, "the front end's output", read_floats)


StageRunner = Callable[[SpeakerFeatures, Path], Pipeline]
"""Maps a stage's input and an empty directory to a pipeline that writes the stage's output."""


def run_chain(
    chain: Chain,
    wav_archives: Mapping[AudioFeatures, Path],
    stage_runners: Mapping[Stage, StageRunner],
    directory: Path,
) -> SpeakerFeatures:
    """Return the output of `chain`, with intermediate files in `directory`.

    `chain` must pass `check_runnable`. `wav_archives` has the input of each AudioFeatures stage.
    `stage_runners` has the Fmllr and Bottleneck stages, which need a decoder or a network.
    """
    audio, *stages = chain
    assert isinstance(audio, AudioFeatures)
    features = _store_features(audio.make_command(f"ark:{wav_archives[audio]}"), directory / "0")
    for index, stage in enumerate(stages[1:], 1):
        if not features.frame_counts:
            break
        stage_directory = directory / str(index)
        match stage:
            case Storage():
                features = _store_features(features.pipeline, stage_directory)
                continue
            case Cmvn():
                _write_cmvn_statistics(features.directory)
                pipeline = stage.make_command(features.directory)
            case Splice() | Deltas() | Transform():
                pipeline = features.pipeline | stage.make_command()
            case Paste():
                first = run_chain(stage.first, wav_archives, stage_runners, stage_directory)
                if not first.frame_counts:
                    return first
                second = f"scp:{features.directory / 'feats.scp'}"
                pipeline = first.pipeline | stage.make_command("ark:-", second)
            case Fmllr() | Bottleneck():
                stage_directory.mkdir()
                pipeline = stage_runners[stage](features, stage_directory)
            case _:
                raise SenoneError(f"{stage} can only be the first stage of a front end")
        features = replace(features, pipeline=pipeline)
    return features


def check_runnable(chain: Chain) -> None:
    """Raise SenoneError unless `run_chain` can run the stages of `chain` in their order."""
    if not isinstance(chain[0], AudioFeatures) or chain[1:2] != (Storage(),):
        raise SenoneError("a front end must start with the stages audio and storage")
    for stage in chain:
        for option in getattr(stage, "options", None) or ():
            if not _PLAIN_OPTION.fullmatch(option):
                raise SenoneError(
                    f"the {stage} stage has the option {option!r}, which is not supported: "
                    "values must be numbers or words, not files or commands"
                )
    for previous, stage in pairwise(chain):
        if isinstance(stage, Cmvn | Paste) and previous != Storage():
            raise SenoneError(f"the stage {stage} must follow storage, but follows {previous}")
        if isinstance(stage, Paste):
            check_runnable(stage.first)


def _store_features(source: Pipeline, directory: Path) -> SpeakerFeatures:
    directory.mkdir(parents=True)
    index_path = directory / "feats.scp"
    run_pipelines(source | make_storage_command(directory / "feats.ark", index_path))
    frame_counts = drop_empty_matrices(index_path)
    write_table(directory / "utt2spk", dict.fromkeys(frame_counts, _SPEAKER))
    write_table(directory / "spk2utt", {_SPEAKER: " ".join(frame_counts)})
    pipeline = make_command("copy-feats", f"scp:{index_path}", "ark:-")
    return SpeakerFeatures(pipeline, directory, frame_counts)


def _write_cmvn_statistics(directory: Path) -> None:
    wspecifier = make_ark_scp_wspecifier(directory / "cmvn.ark", directory / "cmvn.scp")
    run_pipelines(Cmvn.make_statistics_command(directory, wspecifier))
