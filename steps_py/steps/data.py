"""Steps for data directories."""

import dataclasses
import glob
from pathlib import Path

from steps_py.core.config import describe_config_source, list_config_layers
from steps_py.core.errors import SenoneError
from steps_py.core.text import write_lines
from steps_py.data.config import HoldOutConfig
from steps_py.data.corpora.preparation import make_audio_location
from steps_py.data.datadir import AUDIO_TABLES, DataDir, write_data_dir
from steps_py.data.front_end import inherit_front_end
from steps_py.data.hold_out import choose_validation_utterances
from steps_py.kaldi.execution.jobs import JobConfig, Jobs
from steps_py.records.outputs import IN_PLACE_FEATURES, OUTPUT_SPECS
from steps_py.records.owned_file import has_ownership_record, write_owned_text
from steps_py.records.record import RECORD_DIR
from steps_py.records.step import (
    DRY_RUN,
    Step,
    StepSpec,
    StepStatus,
    check_step,
    combine_statuses,
    run_step,
)
from steps_py.steps.settings import FeatureSettings


def make_features(
    data: Path, new_data: Path, settings: FeatureSettings = FeatureSettings()
) -> StepStatus:
    """Compute MFCCs or filterbanks, and each speaker's CMVN statistics.

    NEW_DATA may be DATA itself.
    """
    source = DataDir(data, "wav.scp")
    in_place = data.resolve() == new_data.resolve()
    tables = AUDIO_TABLES if in_place else (*AUDIO_TABLES, "text")
    inputs = [data / name for name in tables if source.has_file(name)]
    inputs += (
        list_config_layers(settings.config.feature_config) if settings.config.feature_config else []
    )
    configs = dataclasses.replace(settings.config, feature_config=None)
    output_spec = IN_PLACE_FEATURES if in_place else None
    sources = (
        [describe_config_source([settings.config.feature_config])]
        if settings.config.feature_config
        else []
    )

    def write_outputs(step: Step) -> None:
        from steps_py.data import features

        if not in_place:
            source.write_subset(source.utt2spk, step.staging_directory, skip=("utt2num_frames",))
        features.make_features(Jobs(step, settings.jobs), settings.config, source, settings.noise)

    spec = StepSpec("make-feats", new_data, inputs, [configs, settings.noise], output_spec, sources)
    return run_step(spec, write_outputs)


def paste_features(
    data: Path, other_data: Path, new_data: Path, *, jobs: JobConfig = JobConfig()
) -> StepStatus:
    """Concatenate two kinds of features of the same utterances, such as fbank and fMLLR."""

    def write_outputs(step: Step) -> None:
        from steps_py.data import features

        features.paste_features(Jobs(step, jobs), DataDir(data), DataDir(other_data))

    return run_step(StepSpec("paste-feats", new_data, [data, other_data]), write_outputs)


def split_validation_set(
    data: Path, data_train: Path, data_cv: Path, *, config: HoldOutConfig = HoldOutConfig()
) -> StepStatus:
    """Divide a data directory into a training part and a validation part."""
    if data_train.resolve() == data_cv.resolve():
        raise SenoneError(
            "DATA_TRAIN and DATA_CV must be different directories, but both resolve to "
            f"{data_cv.resolve()}"
        )

    def write_outputs(step: Step) -> None:
        source = DataDir(data)
        utterances = choose_validation_utterances(source, config)
        if step.directory == data_train:
            utterances = set(source.utterances_with_features) - utterances
        source.write_subset(utterances, step.staging_directory)
        inherit_front_end(step, data)

    specs = [StepSpec("hold-out", part, [data], [config]) for part in (data_train, data_cv)]
    # A conflict in the second directory is reported before the first is written.
    check_step(specs[1])
    return combine_statuses([run_step(spec, write_outputs) for spec in specs])


def write_transcripts(data: Path, text_file: Path) -> StepStatus:
    """Write a data directory's transcripts without their ids, as a text for train-lm."""
    text = "".join(
        f"{line}\n" for line in DataDir(data, "text").read_table("text").values() if line
    )
    is_current = text_file.is_file() and text_file.read_bytes() == text.encode()
    if is_current and has_ownership_record(text_file):
        return StepStatus.UP_TO_DATE
    if DRY_RUN.get():
        return StepStatus.OUT_OF_DATE
    # Release 0.4.0 kept no record of this file in a recipe's work directory.
    is_from_0_4 = (data.parent / RECORD_DIR).exists() and text_file.name == "transcripts.txt"
    may_back_up = is_from_0_4 and not has_ownership_record(text_file)
    write_owned_text(text_file, text, "write-transcripts", may_back_up)
    return StepStatus.COMPLETED


def import_audio(folder: Path, data: Path) -> StepStatus:
    """Make a data directory of the audio files under FOLDER. Each subdirectory is a speaker."""
    from steps_py.data.audio import list_audio_files

    utterances = list_audio_files(folder)

    def write_outputs(step: Step) -> None:
        write_data_dir(step.staging_directory, utterances)
        (step.staging_directory / "text").unlink()

    spec = StepSpec(
        "import-audio",
        data,
        [utterance.audio for utterance in utterances],
        [make_audio_location(folder)],
    )
    return run_step(spec, write_outputs)


def import_directory(source_dir: Path, new_dir: Path) -> StepStatus:
    """Copy a data, model or alignment directory, making its scp paths absolute."""
    copied = (glob.escape(path.name) for path in source_dir.glob("[!.]*") if path.is_file())
    spec = OUTPUT_SPECS["import-dir"]
    spec = dataclasses.replace(spec, patterns=(*spec.patterns, *copied))

    def write_outputs(step: Step) -> None:
        from steps_py.data import importing
        from steps_py.validate.data_dir import check_data_dir
        from steps_py.validate.findings import Findings

        if (source_dir / "utt2spk").exists():
            # GMM steps and hours of training come before anything else would read all features.
            findings = Findings(source_dir)
            check_data_dir(findings, audio=False)
            if errors := findings.list_messages("error"):
                raise SenoneError("\n".join(errors))
        importing.import_directory(step, source_dir)

    return run_step(StepSpec("import-dir", new_dir, [source_dir], output_spec=spec), write_outputs)


def check_leaks(train_data: Path, held_out_data: list[Path], output_dir: Path) -> StepStatus:
    """Fail if dev or test data has audio that is also in the training data.

    Audio is compared by content, so copies under another name, format or rate and overlapping
    segments are found. Without readable audio, the features are compared.
    """
    directories = [train_data, *held_out_data]
    tables = [path / name for path in directories for name in (*AUDIO_TABLES, "feats.scp")]

    def write_outputs(step: Step) -> None:
        from steps_py.data.corpora import duplicates

        train, *held_out_sets = map(DataDir, directories)
        compared = duplicates.check_leaks(train, held_out_sets)
        write_lines(
            step.staging_directory / "leak_check.txt",
            [f"No leak was found by comparing {compared}."],
        )

    spec = StepSpec("check-leaks", output_dir, [path for path in tables if path.exists()])
    return run_step(spec, write_outputs)
