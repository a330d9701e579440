"""Detects biases of an error rate: tuning on the scored set, and leaks from training data."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from steps_py.core.text import read_table
from steps_py.report.lm_overlap import find_sentences_in_text, normalise_sentence
from steps_py.report.provenance import Provenance
from steps_py.scoring.decode_names import is_dev_set
from steps_py.scoring.decodes import DecodeResult
from steps_py.scoring.weights import Tuning, choose_weights

_MARK_ORDER = "*^!?+=#"
_SPEAKERS_UNKNOWN = "speakers_unknown"
_MANIFEST_SPEAKER_NUMBER = re.compile(r"^\d{6}-(?=\w{1,23}$)")
"""Each manifest numbers its own speakers, so one name can have different prefixes in two sets.

Names are truncated to 24 characters, and at that length only the prefix distinguishes them.
"""
_MIN_LEAKED_SENTENCES = 3
_MIN_LEAKED_WORD_FRACTION = 0.05
"""The fraction of a set's words in sentences that only the LM text, not training, has."""
_MIN_LEAKED_WORD_FRACTION_WITHOUT_TRAINING_TEXT = 0.9

_LmTexts = tuple[tuple[Path, str], ...]
"""The path and the digest of each text from which an LM was estimated."""


class Caveat(NamedTuple):
    """`mark` is appended to the error rate, and `explanation` is its footnote."""

    mark: str
    explanation: str


_TUNED_ON_SAME_SET = Caveat("*", "at the weights that were best on this set itself.")
_PARTIAL = Caveat("!", "undecoded utterances are missing from this figure.")


def format_marks(caveats: Iterable[Caveat]) -> str:
    return "".join(sorted({caveat.mark for caveat in caveats}, key=_MARK_ORDER.index))


def format_footnotes(caveats: Iterable[Caveat]) -> list[str]:
    ordered = sorted(set(caveats), key=lambda caveat: (_MARK_ORDER.index(caveat.mark), caveat))
    return [f"{mark} {explanation}" for mark, explanation in ordered]


class CaveatFinder:
    """Caches the inputs common to a table's rows: step records, data tables and LM searches."""

    def __init__(self) -> None:
        self._provenance = Provenance()
        self._read_table = cache(_read_optional_table)
        self._read_sentences = cache(self._read_sentences_uncached)
        self._find_in_text = cache(find_sentences_in_text)
        self._find_leaks = cache(self._find_leaks_uncached)

    def find_caveats(self, set_name: str, result: DecodeResult) -> list[Caveat]:
        caveats = [_PARTIAL] if result.is_partial else []
        directory, (tuning, source_dir, _) = result.directory.resolve(), result.choice
        if tuning is Tuning.SAME_SET:
            caveats.append(_TUNED_ON_SAME_SET)
        elif tuning is Tuning.OTHER_DECODE and source_dir:
            source_name = Path(*source_dir.parts[-2:])
            caveats.append(Caveat("^", f"at the weights of {source_name}, by --weights-from."))
        for record, input_paths in self._provenance.read_steps(directory):
            if record.step != "score":
                continue
            if not is_dev_set(set_name) and self._is_model_tuned_on(directory, record.inputs[0][1]):
                caveats.append(_TUNED_ON_SAME_SET)
            training_dirs = self._provenance.find_training_directories(directory)
            lm_texts = tuple(self._provenance.find_lm_texts(directory).items())
            caveats += self._find_leaks(set_name, input_paths[0].parent, training_dirs, lm_texts)
        return caveats

    def _is_model_tuned_on(self, decode_dir: Path, text_digest: str) -> bool:
        """Return whether a prior scale or a combination was tuned on the text of `text_digest`."""
        for record, input_paths in self._provenance.find_upstream_steps(decode_dir):
            if record.step in ("tune-priors", "combine") and record.inputs[0][1] == text_digest:
                if not record.settings.get("shares_from"):
                    return True
                members = [path for path in input_paths[2:] if (path / "lat.1.gz").exists()]
                if any(choose_weights(path).tuning is Tuning.SAME_SET for path in members):
                    return True
        return False

    def _find_leaks_uncached(
        self, set_name: str, data_dir: Path, training_dirs: tuple[Path, ...], lm_texts: _LmTexts
    ) -> list[Caveat]:
        return [
            *self._iterate_speaker_leaks(set_name, data_dir, training_dirs),
            *self._iterate_lm_leaks(set_name, data_dir, training_dirs, lm_texts),
        ]

    def _iterate_speaker_leaks(
        self, set_name: str, data_dir: Path, training_dirs: tuple[Path, ...]
    ) -> Iterator[Caveat]:
        speakers = self._read_speakers(data_dir)
        training_speakers = set[str]().union(*map(self._read_speakers, training_dirs))
        if any(map(self._has_unknown_speakers, (data_dir, *training_dirs))):
            yield Caveat("?", f"{set_name}: speakers are unknown, and may also be in training.")
        elif shared_speakers := speakers & training_speakers:
            count = f"{len(shared_speakers)} of {len(speakers)}"
            yield Caveat("+", f"{set_name}: {count} speakers are also in the training data.")
        # Sets that are numbered separately share ids, so the transcript must match too.
        sentences = self._read_sentences(data_dir)
        training_utterances = {
            utterance
            for directory in training_dirs
            for utterance, _ in sentences.items() & self._read_sentences(directory).items()
        }
        if training_utterances:
            count = f"{len(training_utterances)} of {len(sentences)}"
            yield Caveat("=", f"{set_name}: {count} utterances are training utterances.")

    def _has_unknown_speakers(self, data_dir: Path) -> bool:
        sources = self._provenance.find_source_directories(data_dir)
        speaker_of = self._read_table(data_dir / "utt2spk")
        speakers = set(speaker_of.values())
        has_one_utterance_each = len(speakers) == len(speaker_of) > 1
        return (
            has_one_utterance_each
            or bool(speakers and speakers == speaker_of.keys())
            or any((source / _SPEAKERS_UNKNOWN).exists() for source in sources)
        )

    def _read_speakers(self, data_dir: Path) -> set[str]:
        speakers = set(self._read_table(data_dir / "utt2spk").values())
        return {_MANIFEST_SPEAKER_NUMBER.sub("", speaker) for speaker in speakers}

    def _iterate_lm_leaks(
        self, set_name: str, data_dir: Path, training_dirs: tuple[Path, ...], lm_texts: _LmTexts
    ) -> Iterator[Caveat]:
        sentences = list(filter(None, self._read_sentences(data_dir).values()))
        if not (sentences and lm_texts):
            return
        in_lm = set[str]().union(
            *(self._find_in_text(frozenset(sentences), *lm_text) for lm_text in lm_texts)
        )
        in_training = set[str]().union(
            *(self._read_sentences(directory).values() for directory in training_dirs)
        )
        leaked = [text for text in sentences if text in in_lm and text not in in_training]
        min_fraction = (
            _MIN_LEAKED_WORD_FRACTION
            if in_training
            else _MIN_LEAKED_WORD_FRACTION_WITHOUT_TRAINING_TEXT
        )
        if len(leaked) >= min(_MIN_LEAKED_SENTENCES, len(sentences)) and (
            _count_words(leaked) >= min_fraction * _count_words(sentences)
        ):
            lm_count, training_count = (
                sum(text in known for text in sentences) for known in (in_lm, in_training)
            )
            count = f"{lm_count} of {len(sentences)}"
            baseline = f", and {training_count} in the training transcripts" if in_training else ""
            yield Caveat("#", f"{set_name}: {count} sentences are in the LM text{baseline}.")

    def _read_sentences_uncached(self, data_dir: Path) -> dict[str, str]:
        transcripts = self._read_table(data_dir / "text")
        return {utterance: normalise_sentence(text) for utterance, text in transcripts.items()}


def _read_optional_table(path: Path) -> dict[str, str]:
    return read_table(path) if path.exists() else {}


def _count_words(sentences: Iterable[str]) -> int:
    return sum(sentence.count(" ") + 1 for sentence in sentences)
