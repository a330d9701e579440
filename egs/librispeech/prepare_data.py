"""LibriSpeech as Kaldi data directories, with the publisher's lexicon and small trigram."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from steps_py.cli.command import run_script
from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError, format_suggestion
from steps_py.core.text import read_lines, read_table, write_lines
from steps_py.data.corpora.preparation import (
    CorpusConfig,
    download_and_extract,
    download_file,
    make_audio_location,
    write_sets,
)
from steps_py.data.datadir import Utterance
from steps_py.records.step import Step, StepSpec, StepStatus, run_step

OPENSLR = "https://www.openslr.org/resources"
# The resource that holds each subset, and the MD5 that the publisher lists.
SUBSETS = {
    "train-clean-5": (31, "5df7d4e78065366204ca6845bb08f490"),
    "dev-clean-2": (31, "6d7ab67ac6a1d2c993d050e16d61080d"),
    "train-clean-100": (12, "2a93770f6d5c6c964bc36631d331a522"),
    "train-clean-360": (12, "c0e676e450a7ff2f54aeade5171606fa"),
    "train-other-500": (12, "d1a0fd59409feb2c614ce4d30c387708"),
    "dev-clean": (12, "42e2234ba48799c1f50f24a7926300a1"),
    "dev-other": (12, "c8d0bcc9cca99d4f8b62fcc847357931"),
    "test-clean": (12, "32fa31d27d2e1cad72775fee3f4849a9"),
    "test-other": (12, "fb5a50374b501bb3bac4815ee91d3135"),
}


@dataclass(frozen=True)
class LibriSpeechConfig:
    train_sets: tuple[str, ...] = define_option((), "subsets to train on")
    dev_sets: tuple[str, ...] = define_option((), "subsets to tune on")
    test_sets: tuple[str, ...] = define_option((), "subsets to test on")
    fetch_lexicon: bool = define_option(True, "download the publisher's lexicon")
    fetch_lm: bool = define_option(True, "download the publisher's smallest trigram")


def prepare_data(source: CorpusConfig, config: LibriSpeechConfig, data: Path) -> StepStatus:
    """Write DATA/{train,dev,test} and DATA/local."""
    subsets = {"train": config.train_sets, "dev": config.dev_sets, "test": config.test_sets}
    transcripts = {
        name: [
            path
            for subset in subset_names
            for path in _list_transcript_files(source.corpus, subset)
        ]
        for name, subset_names in subsets.items()
    }
    inputs = [path for paths in transcripts.values() for path in paths]

    def write_outputs(step: Step) -> None:
        write_sets(
            step, {name: list(_read_utterances(paths)) for name, paths in transcripts.items()}
        )
        (step.staging_directory / "local").mkdir()
        if config.fetch_lexicon:
            shutil.copyfile(
                _download_lm_resource("librispeech-lexicon.txt", "--lexicon"),
                step.staging_directory / "local/lexicon.txt",
            )
        if config.fetch_lm:
            lines = read_lines(_download_lm_resource("3-gram.pruned.3e-7.arpa.gz", "--lm"))
            write_lines(step.staging_directory / "local/lm.arpa", (line.rstrip() for line in lines))

    return run_step(
        StepSpec("prepare-data", data, inputs, [config, make_audio_location(inputs[0].parents[3])]),
        write_outputs,
    )


def _download_lm_resource(name: str, fallback_option: str) -> Path:
    return download_file(f"{OPENSLR}/11/{name}", name, None, fallback_option)


def _list_transcript_files(corpus: Path | None, subset: str) -> list[Path]:
    if corpus is None:
        if subset not in SUBSETS:
            raise SenoneError(
                f"LibriSpeech has no subset {subset}; {format_suggestion(subset, SUBSETS)}"
            )
        resource, md5 = SUBSETS[subset]
        corpus = download_and_extract(f"{OPENSLR}/{resource}/{subset}.tar.gz", subset, f"md5:{md5}")
    files = sorted((corpus / subset).glob("*/*/[!.]*.trans.txt"))
    if not files:
        raise SenoneError(
            f"{corpus} must be the LibriSpeech directory, but has no subdirectory {subset}"
        )
    return files


def _read_utterances(transcripts: list[Path]) -> Iterator[Utterance]:
    for path in transcripts:
        for name, text in read_table(path).items():
            yield Utterance(name, name.split("-")[0], path.with_name(f"{name}.flac"), text)


if __name__ == "__main__":
    run_script(prepare_data)
