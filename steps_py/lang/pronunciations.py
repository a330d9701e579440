"""Estimates pronunciation and silence probabilities from alignments (Chen et al., 2015)."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.text import write_lines
from steps_py.data.datadir import DataDir
from steps_py.kaldi.alignments import check_same_phones
from steps_py.kaldi.archive import read_archive
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.kaldi.execution.pipeline import make_cat_command, make_command
from steps_py.kaldi.objects import read_ints
from steps_py.lang.langdir import LangDir, read_symbols
from steps_py.lang.lexicon import SILENCE_LEXICON, SILENCE_TABLE, read_lexicon
from steps_py.records.step import Step

WordPronunciation = tuple[str, tuple[str, ...]]
"""A word and its phones."""

_BEGIN, _END = ("<s>", ()), ("</s>", ())
_SMOOTHING = 2


def estimate_probabilities(
    step: Step, lexicon_path: Path, data: DataDir, lang: LangDir, ali_dir: Path
) -> None:
    check_same_phones(lang.path, ali_dir)
    boundary_counts = Counter(_iterate_word_boundaries(data, lang, ali_dir))
    occurrence_counts: Counter[WordPronunciation] = Counter()
    silence_after_counts: Counter[WordPronunciation] = Counter()
    for (left, has_silence, _), count in boundary_counts.items():
        occurrence_counts[left] += count
        silence_after_counts[left] += count * has_silence
    overall_probability = (silence_after_counts.total() + 1) / (occurrence_counts.total() + 2)

    def estimate_silence_after(pronunciation: WordPronunciation) -> float:
        return (silence_after_counts[pronunciation] + _SMOOTHING * overall_probability) / (
            occurrence_counts[pronunciation] + _SMOOTHING
        )

    # Counts of silence and non-silence before each word: observed, and expected from the left word.
    observed: dict[tuple[WordPronunciation, bool], float] = defaultdict(lambda: _SMOOTHING)
    expected: dict[tuple[WordPronunciation, bool], float] = defaultdict(lambda: _SMOOTHING)
    for (left, has_silence, right), count in boundary_counts.items():
        observed[right, has_silence] += count
        expected[right, True] += count * estimate_silence_after(left)
        expected[right, False] += count * (1 - estimate_silence_after(left))

    def compute_correction_factors(pronunciation: WordPronunciation) -> list[float]:
        return [
            observed[pronunciation, has_silence] / expected[pronunciation, has_silence]
            for has_silence in (True, False)
        ]

    entries = [(entry.word, entry.phones) for entry in read_lexicon(lexicon_path)]
    max_count_by_word: Counter[str] = Counter()
    for pronunciation in entries:
        max_count_by_word[pronunciation[0]] = max(
            max_count_by_word[pronunciation[0]], occurrence_counts[pronunciation]
        )

    def format_entry(pronunciation: WordPronunciation) -> str:
        word, phones = pronunciation
        probability = (occurrence_counts[pronunciation] + 1) / (max_count_by_word[word] + 1)
        numbers = [
            probability,
            estimate_silence_after(pronunciation),
            *compute_correction_factors(pronunciation),
        ]
        return " ".join([word, *(f"{number:.6f}" for number in numbers), *phones])

    write_lines(step.staging_directory / SILENCE_LEXICON, map(format_entry, entries))
    names = ("<s>", "</s>_s", "</s>_n", "overall")
    values = (
        estimate_silence_after(_BEGIN),
        *compute_correction_factors(_END),
        overall_probability,
    )
    write_lines(step.staging_directory / SILENCE_TABLE, map("{} {:.6f}".format, names, values))


def _iterate_word_boundaries(
    data: DataDir, lang: LangDir, ali_dir: Path
) -> Iterator[tuple[WordPronunciation, bool, WordPronunciation]]:
    """Yield (left word, whether silence separates them, right word) for each word boundary."""
    names = {number: name for name, number in read_symbols(lang.path / "phones.txt").items()}
    word_by_id = {number: word for word, number in lang.words.items()}
    transcripts = lang.read_word_ids(data)
    to_phones = make_command("ali-to-phones", ali_dir / "final.mdl", "ark:-", "ark:-")
    source = make_cat_command(*list_job_files(ali_dir, "ali.{}.gz")) | to_phones
    for utterance, ids in read_archive(source, ali_dir, read_ints):
        if utterance not in transcripts:
            continue
        pronunciations, silence_flags = _split_words([names[number] for number in ids])
        if len(pronunciations) != len(transcripts[utterance]):
            raise SenoneError(
                f"{ali_dir}: {utterance} has {len(pronunciations)} aligned words but "
                f"{len(transcripts[utterance])} in its transcript; "
                "the phones must be position-dependent"
            )
        words = zip(
            map(word_by_id.__getitem__, transcripts[utterance]), pronunciations, strict=True
        )
        for (left, right), has_silence in zip(
            pairwise([_BEGIN, *words, _END]), silence_flags, strict=True
        ):
            yield left, has_silence, right


def _split_words(phones: list[str]) -> tuple[list[tuple[str, ...]], list[bool]]:
    """Return each word's phones and, for each word boundary, whether it has silence."""
    words: list[tuple[str, ...]] = []
    silence_flags = [False]
    for phone in phones:
        if phone.endswith(("_B", "_S")):
            words.append((phone[:-2],))
            silence_flags.append(False)
        elif phone.endswith(("_I", "_E")):
            words[-1] += (phone[:-2],)
        else:
            silence_flags[-1] = True
    return words, silence_flags
