"""AN4 as Kaldi data directories, with its own lexicon and language model."""

import re
import shutil
from pathlib import Path

from steps_py.cli.command import run_script
from steps_py.core.errors import SenoneError, require_files
from steps_py.core.text import read_numbered_lines
from steps_py.data.corpora.preparation import (
    CorpusConfig,
    download_and_extract,
    make_audio_location,
    write_sets,
)
from steps_py.data.datadir import Utterance
from steps_py.records.step import Step, StepSpec, StepStatus, run_step

# GitHub builds this archive on request, so it has no stable checksum.
URL = "https://github.com/cmusphinx/an4/archive/refs/heads/master.tar.gz"
LIST_FILES = [
    f"an4_{set_name}.{kind}"
    for set_name in ("train", "test")
    for kind in ("fileids", "transcription")
]


def prepare_data(source: CorpusConfig, data: Path) -> StepStatus:
    """Write DATA/{train,dev,test} and DATA/local."""
    corpus = source.corpus or download_and_extract(URL, "an4", None)
    files = [f"etc/{name}" for name in [*LIST_FILES, "an4.dic", "an4.lm"]]
    require_files(corpus, "the AN4 root directory", *files)

    def write_outputs(step: Step) -> None:
        training = _read_utterances(corpus, "train")
        # AN4 has no dev set of its own.
        dev_speakers = sorted({utterance.speaker for utterance in training})[3::7]
        sets = {
            "train": [utterance for utterance in training if utterance.speaker not in dev_speakers],
            "dev": [utterance for utterance in training if utterance.speaker in dev_speakers],
            "test": _read_utterances(corpus, "test"),
        }
        write_sets(step, sets)
        (step.staging_directory / "local").mkdir()
        shutil.copyfile(corpus / "etc/an4.dic", step.staging_directory / "local/lexicon.txt")
        shutil.copyfile(corpus / "etc/an4.lm", step.staging_directory / "local/lm.arpa")

    return run_step(
        StepSpec(
            "prepare-data", data, [corpus / name for name in files], [make_audio_location(corpus)]
        ),
        write_outputs,
    )


def _read_utterances(corpus: Path, set_name: str) -> list[Utterance]:
    audio = {
        Path(line).name: corpus / "wav" / f"{line}.wav"
        for _, line in read_numbered_lines(corpus / f"etc/an4_{set_name}.fileids")
    }
    path, utterances = corpus / f"etc/an4_{set_name}.transcription", []
    for line_number, line in read_numbered_lines(path):
        match = re.fullmatch(r"(.*)\((\S+)\)", line)
        if not match or match[2] not in audio:
            raise SenoneError(
                f"{path}, line {line_number}: no (utterance id) of the fileids list at the end"
            )
        speaker = audio[match[2]].parent.name
        text = " ".join(word for word in match[1].split() if word not in ("<s>", "</s>"))
        utterances.append(Utterance(f"{speaker}-{match[2]}", speaker, audio[match[2]], text))
    return utterances


if __name__ == "__main__":
    run_script(prepare_data)
