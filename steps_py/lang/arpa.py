"""ARPA language models, as G.fst for decoding and as Kaldi's constant form for rescoring."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.text import read_lines, write_lines
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.execution.process import run_pipelines
from steps_py.lang.langdir import LangDir
from steps_py.lang.lexicon import RESERVED_WORDS
from steps_py.lang.spelling import WordNormaliser, check_letter_case
from steps_py.records.step import Step

CONST_ARPA = "G.carpa"
_LOG_ZERO = -99
"""The log10 probability by which ARPA files mark an impossible word."""


def compile_grammar(step: Step, arpa: Path, words: Mapping[str, int], lexicon: Path) -> None:
    """Write G.fst. The step must already have written words.txt."""
    spelling_map = _match_vocabulary(arpa, words, lexicon)
    normalised_arpa, symbols = (
        step.scratch_directory / "lm.arpa",
        step.staging_directory / "words.txt",
    )
    lines = _read_lines_with_order(arpa)
    if spelling_map:
        write_lines(
            normalised_arpa,
            (
                _rename_ngram_words(*entry, lambda word: spelling_map.get(word, word))
                for entry in lines
            ),
        )
    else:
        write_lines(normalised_arpa, (line for _, line in lines))
    options = {"disambig_symbol": "#0", "read_symbol_table": symbols}
    _run_converter(
        step,
        arpa,
        make_command("arpa2fst", normalised_arpa, step.staging_directory / "G.fst", **options),
    )


def compile_const_arpa(step: Step, arpa: Path, lang: LangDir) -> None:
    """Write G.carpa. Words of `lang` that `arpa` lacks are added as unigrams."""
    spelling_map = _match_vocabulary(arpa, lang.words, lang.path / "words.txt")
    word_ids = {word: str(word_id) for word, word_id in lang.words.items()}
    word_ids |= {lm_word: word_ids[lexicon_word] for lm_word, lexicon_word in spelling_map.items()}
    normalised_arpa = step.scratch_directory / "lm.arpa"
    lines = _add_unigrams(
        _read_lines_with_order(arpa), _make_missing_unigrams(arpa, lang, spelling_map)
    )
    write_lines(
        normalised_arpa, (_rename_ngram_words(order, line, word_ids.get) for order, line in lines)
    )
    symbols = {
        "bos_symbol": word_ids["<s>"],
        "eos_symbol": word_ids["</s>"],
        "unk_symbol": lang.oov,
    }
    _run_converter(
        step,
        arpa,
        make_command(
            "arpa-to-const-arpa", normalised_arpa, step.staging_directory / CONST_ARPA, **symbols
        ),
    )
    step.copy_files(lang.path, "words.txt")


def _make_missing_unigrams(arpa: Path, lang: LangDir, spelling_map: Mapping[str, str]) -> list[str]:
    """Return an ARPA line for each word of `lang` that `arpa` lacks.

    Kaldi would delete every lattice path with such a word or, if `arpa` has the unknown word, give
    each that word's whole probability. Here it is split equally, floored at that of the least
    probable word.
    """
    log_probs = {
        spelling_map.get(word, word): log_prob
        for word, log_prob in _read_unigrams(arpa).items()
        if word not in RESERVED_WORDS
    }
    missing = sorted(lang.words.keys() - log_probs.keys() - {*RESERVED_WORDS})
    oov_word = next(word for word, word_id in lang.words.items() if word_id == lang.oov)
    log_prob = min((value for value in log_probs.values() if value > _LOG_ZERO), default=_LOG_ZERO)
    if missing and oov_word in log_probs:
        log_prob = max(log_prob, log_probs[oov_word] - math.log10(len(missing)))
    if examples := [word for word in missing if word != oov_word]:
        log_message(
            f"{len(examples)} words of {lang.path / 'words.txt'}, such as {examples[0]}, are not "
            f"in {arpa}; each gets the unigram log10 probability {log_prob:.2f}"
        )
    return [f"{log_prob:.6f} {word}" for word in missing]


def _add_unigrams(
    lines: Iterable[tuple[int, str]], unigrams: list[str]
) -> Iterator[tuple[int, str]]:
    """Insert the ARPA lines `unigrams` into `lines`, and raise the count in the header."""
    for order, line in lines:
        if not order and (count := re.fullmatch(r"ngram\s+1\s*=\s*(\d+)", line)):
            line = f"ngram 1={int(count[1]) + len(unigrams)}"
        yield order, line
        if line == "\\1-grams:":
            yield from ((1, unigram) for unigram in unigrams)


def _read_unigrams(arpa: Path) -> dict[str, float]:
    """Return each word's log10 probability."""
    log_probs = {}
    for line_number, (order, line) in enumerate(_read_lines_with_order(arpa), 1):
        if order > 1:
            break
        if order and len(fields := line.split()) > 1:
            try:
                log_probs[fields[1]] = float(fields[0])
            except ValueError:
                raise SenoneError(
                    f"{arpa}, line {line_number}: expected a log probability, got '{fields[0]}'"
                ) from None
    return log_probs


def _rename_ngram_words(order: int, line: str, rename: Callable[[str], str | None]) -> str:
    """Apply `rename` to the words of an n-gram line. Return an empty line if any maps to None."""
    fields = line.split()
    if not order or len(fields) <= order:
        return line
    names = list(filter(None, map(rename, fields[1 : order + 1])))
    return " ".join([fields[0], *names, *fields[order + 1 :]]) if len(names) == order else ""


def _run_converter(step: Step, arpa: Path, command: Pipeline) -> None:
    try:
        run_pipelines(command, log=step.log_directory / "convert_arpa.log")
    except SenoneError as error:
        raise SenoneError(f"{arpa}: {error}") from None


def _read_lines_with_order(arpa: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its n-gram order, or 0 outside the n-gram sections.

    Text before the data section is blanked, so that Kaldi reports the original line numbers.
    """
    is_in_data, order = False, 0
    for line in map(str.strip, read_lines(arpa)):
        is_in_data = is_in_data or line == "\\data\\"
        if is_in_data and line.startswith("\\"):
            order = order + 1 if line.endswith("-grams:") else 0
            yield 0, line
        else:
            yield order, line if is_in_data else ""


def _match_vocabulary(arpa: Path, words: Mapping[str, int], lexicon: Path) -> dict[str, str]:
    """Map LM words to the words of `words` that differ only in case or Unicode normalisation."""
    vocabulary = _read_unigrams(arpa).keys() - {*RESERVED_WORDS}
    if not vocabulary:
        raise SenoneError(
            f"{arpa} is not an ARPA language model: it has no \\data\\ and \\1-grams:"
        )
    normaliser = WordNormaliser(words)
    spelling_map: dict[str, str] = {}
    lm_word_of: dict[str, str] = {}
    for word in sorted(vocabulary - words.keys()):
        if (lexicon_word := normaliser(word)) in words and lexicon_word not in vocabulary:
            if lm_word_of.setdefault(lexicon_word, word) != word:
                raise SenoneError(
                    f"{arpa} and {lexicon} differ in letter case: {lm_word_of[lexicon_word]} and "
                    f"{word} would both be {lexicon_word}. "
                    "Estimate the language model from text in one case"
                )
            spelling_map[word] = lexicon_word
    check_letter_case({spelling_map.get(word, word) for word in vocabulary}, words, arpa, lexicon)
    if unknown := sorted(vocabulary - words.keys() - spelling_map.keys()):
        summary = (
            f"{len(unknown)} of the {len(vocabulary)} words of {arpa}, such as {unknown[0]}, "
            f"are not in {lexicon}"
        )
        if len(unknown) == len(vocabulary):
            raise SenoneError(summary)
        log_message(f"{summary}, and cannot be recognised")
    return spelling_map
