"""Builds a lang directory: symbol tables, the lexicon transducer L and the grammar G."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count, product
from pathlib import Path

from steps_py.core.text import write_lines
from steps_py.lang.arpa import compile_grammar
from steps_py.lang.config import LangConfig
from steps_py.lang.langdir import compile_fst
from steps_py.lang.lexicon import (
    Pronunciation,
    SilenceProbabilities,
    read_lexicon,
    read_sentence_silence,
)
from steps_py.lang.phones import SILENCE, SPOKEN_NOISE, PhoneSet, add_position_suffixes
from steps_py.lang.subwords import CONTINUED, PIECES_MODEL
from steps_py.records.step import Step

_START, _BETWEEN_WORDS, _BEFORE_SILENCE, _IN_SILENCE, _AFTER_SILENCE = range(5)


def prepare_lang(step: Step, config: LangConfig, lexicon_path: Path, arpa: Path) -> None:
    is_subword_lexicon = lexicon_path.with_name(PIECES_MODEL).exists()
    lexicon = read_lexicon(lexicon_path, verbatim=is_subword_lexicon)
    if all(entry.word != config.oov for entry in lexicon):
        lexicon = sorted([*lexicon, Pronunciation(config.oov, (SPOKEN_NOISE,))])
    if is_subword_lexicon:
        step.copy_files(lexicon_path.parent, PIECES_MODEL)
        lexicon = [_forbid_word_internal_silence(entry) for entry in lexicon]
    positional_entries = [
        entry._replace(phones=add_position_suffixes(entry.phones)) for entry in lexicon
    ]
    disambiguated_entries, max_index = _disambiguate_homophones(positional_entries)
    # One more symbol disambiguates optional silence from a word whose pronunciation is SIL.
    phones = PhoneSet((phone for entry in lexicon for phone in entry.phones), max_index + 1)
    phones.write_files(step.staging_directory)

    symbols = ["<eps>", *dict.fromkeys(entry.word for entry in lexicon), "#0", "<s>", "</s>"]
    words = {word: word_id for word_id, word in enumerate(symbols)}
    write_lines(
        step.staging_directory / "words.txt",
        (f"{word} {word_id}" for word, word_id in words.items()),
    )
    write_lines(step.staging_directory / "oov.txt", [config.oov])
    write_lines(step.staging_directory / "oov.int", [words[config.oov]])

    silence = SilenceProbabilities(config.sil_prob), read_sentence_silence(lexicon_path)
    for name, entries, has_disambiguation in (
        ("L", positional_entries, False),
        ("L_disambig", disambiguated_entries, True),
    ):
        arcs = _generate_lexicon_arcs(entries, phones, words, *silence, has_disambiguation)
        compile_fst(step, arcs, step.staging_directory / f"{name}.fst", "olabel")
    compile_grammar(step, arpa, words, lexicon_path)


def _forbid_word_internal_silence(piece: Pronunciation) -> Pronunciation:
    if not piece.word.endswith(CONTINUED):
        return piece
    return piece._replace(
        silence=(piece.silence or SilenceProbabilities(0))._replace(silence_after=0)
    )


def _disambiguate_homophones(lexicon: list[Pronunciation]) -> tuple[list[Pronunciation], int]:
    """Append #1, #2 ... to equal pronunciations. Return the entries and the highest index.

    Prefixes need no disambiguation symbol, because word-final phones have a position suffix.
    """
    counts = Counter(entry.phones for entry in lexicon)
    last_index: Counter[tuple[str, ...]] = Counter()
    disambiguated_entries = []
    for entry in lexicon:
        if counts[entry.phones] > 1:
            last_index[entry.phones] += 1
            disambiguated_entries.append(
                entry._replace(phones=(*entry.phones, f"#{last_index[entry.phones]}"))
            )
        else:
            disambiguated_entries.append(entry)
    return disambiguated_entries, max(last_index.values(), default=0)


def _generate_lexicon_arcs(
    lexicon: list[Pronunciation],
    phones: PhoneSet,
    words: Mapping[str, int],
    default_silence: SilenceProbabilities,
    sentence_silence: SilenceProbabilities | None,
    has_disambiguation: bool,
) -> Iterator[str]:
    """Yield L in OpenFst's text format, with optional silence before and after each word."""
    # A separate state after silence is needed only if word probabilities depend on it.
    post_silence_state = _AFTER_SILENCE if sentence_silence else _BETWEEN_WORDS

    def get_entry_factors(silence: SilenceProbabilities) -> dict[int, float]:
        return {
            post_silence_state: silence.factor_after_silence,
            _BETWEEN_WORDS: silence.factor_after_speech,
        }

    def get_exit_probabilities(silence: SilenceProbabilities) -> dict[int, float]:
        silence_exit = {_BEFORE_SILENCE: silence.silence_after} if silence.silence_after else {}
        return {_BETWEEN_WORDS: 1 - silence.silence_after, **silence_exit}

    def format_arc(source: int, target: int, phone: str, word: int, probability: float) -> str:
        return f"{source} {target} {phones.ids[phone]} {word} {0 - math.log(probability)}"

    for target, probability in get_exit_probabilities(sentence_silence or default_silence).items():
        yield format_arc(_START, target, "<eps>", 0, probability)
    if has_disambiguation:
        yield format_arc(_BEFORE_SILENCE, _IN_SILENCE, SILENCE, 0, 1)
        yield format_arc(_IN_SILENCE, post_silence_state, phones.disambiguation_symbols[-1], 0, 1)
        # Self-loops that propagate G's back-off symbol.
        yield from (
            format_arc(state, state, "#0", words["#0"], 1)
            for state in get_entry_factors(default_silence)
        )
    else:
        yield format_arc(_BEFORE_SILENCE, post_silence_state, SILENCE, 0, 1)
    new_states = count(_AFTER_SILENCE + bool(sentence_silence))
    for entry in lexicon:
        silence, word = entry.silence or default_silence, words[entry.word]
        sources = {
            state: factor * entry.probability
            for state, factor in get_entry_factors(silence).items()
        }
        for position, phone in enumerate(entry.phones, 1):
            targets = (
                get_exit_probabilities(silence)
                if position == len(entry.phones)
                else {next(new_states): 1}
            )
            for (source, entry_factor), (target, exit_probability) in product(
                sources.items(), targets.items()
            ):
                yield format_arc(source, target, phone, word, entry_factor * exit_probability)
            sources, word = dict.fromkeys(targets, 1), 0
    for state, factor in get_entry_factors(sentence_silence or default_silence).items():
        yield f"{state} {0 - math.log(factor)}"
