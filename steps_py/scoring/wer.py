"""Word error rates, counted as Kaldi's compute-wer counts them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import kaldialign


class ErrorCounts(NamedTuple):
    word_count: int
    insertions: int
    deletions: int
    substitutions: int

    @classmethod
    def count_edits(cls, reference: Sequence[str], hypothesis: Sequence[str]) -> Self:
        if not reference:
            return cls(0, len(hypothesis), 0, 0)
        edits = kaldialign.edit_distance(reference, hypothesis)
        return cls(len(reference), edits["ins"], edits["del"], edits["sub"])

    @classmethod
    def sum_counts(cls, error_counts: Iterable[ErrorCounts]) -> Self:
        return cls(*map(sum, zip(*error_counts, strict=True)))

    @property
    def total(self) -> int:
        return self.insertions + self.deletions + self.substitutions

    @property
    def percent(self) -> float:
        return 100 * self.total / self.word_count

    def __str__(self) -> str:
        return self.format_wer_line()

    def format_wer_line(self, marks: str = "") -> str:
        """Return compute-wer's first line, with `marks` appended to the rate.

        >>> print(ErrorCounts(830, 21, 1, 41))
        %WER 7.59 [ 63 / 830, 21 ins, 1 del, 41 sub ]
        """
        return (
            f"%WER {self.percent:.2f}{marks} [ {self.total} / {self.word_count}, "
            f"{self.insertions} ins, {self.deletions} del, {self.substitutions} sub ]"
        )
