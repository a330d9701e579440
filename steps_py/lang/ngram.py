"""Estimates an n-gram language model by interpolated Kneser-Ney smoothing."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from steps_py.core.text import read_numbered_lines

Ngram = tuple[str, ...]

_BEGIN, _END = "<s>", "</s>"
_LOG_ZERO = -99


def estimate_arpa(sentences: Iterable[Sequence[str]], order: int) -> Iterator[str]:
    """Yield the lines of an ARPA file. `sentences` must not be empty."""
    counts_by_order = _compute_adjusted_counts(sentences, order)
    probabilities: dict[Ngram, float] = {(): 1 / len(counts_by_order[0])}
    backoffs: dict[Ngram, float] = {}
    for counts in counts_by_order:
        discount = _estimate_discount(counts)
        totals: Counter[Ngram] = Counter()
        for ngram, count in counts.items():
            totals[ngram[:-1]] += count
        for history, successor_count in Counter(ngram[:-1] for ngram in counts).items():
            backoffs[history] = discount * successor_count / totals[history]
        for ngram, count in counts.items():
            backoff_probability = backoffs[ngram[:-1]] * probabilities[ngram[1:]]
            probabilities[ngram] = (count - discount) / totals[ngram[:-1]] + backoff_probability

    sections = [sorted(counts) for counts in counts_by_order if counts]
    sections[0].insert(0, (_BEGIN,))
    yield "\\data\\"
    yield from (f"ngram {n}={len(ngrams)}" for n, ngrams in enumerate(sections, 1))
    for n, ngrams in enumerate(sections, 1):
        yield from ("", f"\\{n}-grams:")
        for ngram in ngrams:
            log_prob = math.log10(probabilities[ngram]) if ngram in probabilities else _LOG_ZERO
            backoff = f"\t{math.log10(backoffs[ngram]):.6f}" if ngram in backoffs else ""
            yield f"{log_prob:.6f}\t{' '.join(ngram)}{backoff}"
    yield from ("", "\\end\\")


def _compute_adjusted_counts(
    sentences: Iterable[Sequence[str]], order: int
) -> list[Counter[Ngram]]:
    """Return n-gram counts by order. Below `order`, they are Kneser-Ney continuation counts."""
    counts_by_order: list[Counter[Ngram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        words = (_BEGIN, *sentence, _END)
        for end in range(2, len(words) + 1):
            ngram = words[max(end - order, 0) : end]
            counts_by_order[len(ngram) - 1][ngram] += 1
    for n in range(order - 1, 0, -1):
        counts_by_order[n - 1].update(ngram[1:] for ngram in counts_by_order[n])
    return counts_by_order


def _estimate_discount(counts: Counter[Ngram]) -> float:
    frequencies = Counter(counts.values())
    singleton_count, doubleton_count = frequencies[1], frequencies[2]
    return (
        singleton_count / (singleton_count + 2 * doubleton_count)
        if singleton_count and doubleton_count
        else 0.5
    )


def read_sentences(path: Path) -> Iterator[list[str]]:
    """Yield the words of each non-empty line, without the symbols <s> and </s>."""
    for _, line in read_numbered_lines(path):
        if words := [word for word in line.split() if word.lower() not in (_BEGIN, _END)]:
            yield words
