"""Reads a lang directory that senone or Kaldi wrote."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.progress import log_message
from steps_py.core.skipped_utterances import check_skipped_utterances
from steps_py.core.text import (
    read_number,
    read_numbered_lines,
    read_table,
    read_text,
    write_lines,
    write_table,
)
from steps_py.data.datadir import DataDir, strip_sentence_markers
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.execution.process import run_pipelines
from steps_py.lang.lexicon import RESERVED_WORDS
from steps_py.lang.spelling import WordNormaliser
from steps_py.lang.subwords import PIECES_MODEL, SubwordTokeniser
from steps_py.records.step import Step

_MAX_OOV_FRACTION = 0.5


class LangDir:
    def __init__(self, path: Path) -> None:
        require_files(path, "a lang directory", "words.txt", "phones.txt", "L.fst", "oov.int")
        self.path = path

    @cached_property
    def words(self) -> dict[str, int]:
        return read_symbols(self.path / "words.txt")

    @cached_property
    def vocabulary(self) -> list[int]:
        return sorted(number for word, number in self.words.items() if word not in RESERVED_WORDS)

    @property
    def oov(self) -> int:
        return read_number(self.path / "oov.int")

    @property
    def silence(self) -> str:
        return read_phone_list(self.path, "silence")

    @property
    def optional_silence(self) -> int:
        return read_number(self.path / "phones/optional_silence.csl")

    def read_phone_sets(self) -> list[list[int]]:
        """Return the rows of phones/sets.int, each the ids of one phone's variants."""
        require_files(self.path, "a lang directory", "phones/sets.int")
        path = self.path / "phones" / "sets.int"
        if not "".join(read_text(path).split()).isdecimal():
            raise SenoneError(f"{path} must contain lines of integer phone ids")
        return [list(map(int, line.split())) for _, line in read_numbered_lines(path)]

    def read_word_ids(self, data: DataDir) -> dict[str, list[int]]:
        if missing := [name for name in data.utt2spk if name not in data.read_table("text")]:
            skip_reasons = dict.fromkeys(missing, "has no transcript")
            check_skipped_utterances(skip_reasons, len(data.utt2spk), str(data.path / "text"))
        return self.convert_to_word_ids(data.read_table("text"), data.path / "text")

    def convert_to_word_ids(
        self, transcripts: Mapping[str, str], origin: Path
    ) -> dict[str, list[int]]:
        """Return the word ids of each transcript. Words outside the lexicon get the OOV id."""
        pieces = self.path / PIECES_MODEL
        split = SubwordTokeniser(pieces) if pieces.exists() else str.split
        normaliser = WordNormaliser(self.words)
        texts = {
            name: split(normaliser.normalise_text(strip_sentence_markers(text)))
            for name, text in transcripts.items()
        }
        unknown = [word for text in texts.values() for word in text if word not in self.words]
        if unknown:
            total = sum(map(len, texts.values()))
            summary = (
                f"{origin}: {len(unknown)} of {total} words, such as {unknown[0]}, "
                f"are not in {self.path / 'words.txt'}"
            )
            if len(unknown) > _MAX_OOV_FRACTION * total:
                raise SenoneError(f"{summary}; do the two differ in punctuation or letter case?")
            log_message(summary)
        oov = self.oov
        return {name: [self.words.get(word, oov) for word in text] for name, text in texts.items()}

    def write_word_ids(self, data: DataDir, job_dirs: Iterable[Path]) -> None:
        """Write text.int, the input of `make_training_graph_command`, in each of `job_dirs`."""
        ids = self.read_word_ids(data)
        for job_dir in job_dirs:
            names = (name for name in read_table(job_dir / "utt2spk") if name in ids)
            write_table(
                job_dir / "text.int", {name: " ".join(map(str, ids[name])) for name in names}
            )

    def make_training_graph_command(self, tree: Path, model: Path, job_dir: Path) -> Pipeline:
        return make_command(
            "compile-train-graphs",
            *(tree, model, self.path / "L.fst", f"ark:{job_dir / 'text.int'}", "ark:-"),
            read_disambig_syms=self.path / "phones" / "disambig.int",
        )


def read_symbols(path: Path) -> dict[str, int]:
    try:
        return {symbol: int(number) for symbol, number in read_table(path).items()}
    except ValueError as error:
        raise SenoneError(f"{path} must contain `symbol id` lines: {error}") from None


def read_phone_list(directory: Path, name: str) -> str:
    """Return the colon-separated ids in phones/`name`.csl of a lang or graph `directory`."""
    path = directory / "phones" / f"{name}.csl"
    if not re.fullmatch(r"\d+(:\d+)*", text := read_text(path)):
        raise SenoneError(f"{path} must contain colon-separated phone ids, such as 1:2:3")
    return text


def compile_fst(step: Step, lines: Iterable[str], output_path: Path, sort_by: str) -> None:
    text = step.scratch_directory / f"{output_path.name}.txt"
    write_lines(text, lines)
    compiled = make_command("fstcompile", text) | make_command(
        "fstarcsort", f"--sort_type={sort_by}"
    )
    run_pipelines(
        compiled.redirect_to(output_path),
        log=step.log_directory / f"compile_{output_path.stem}.log",
    )
