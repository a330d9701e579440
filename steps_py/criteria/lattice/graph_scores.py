"""Learned offsets to a graph's transition and LM scores, initialised to zero."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from steps_py.criteria.lattice.reference import split_by_history
from steps_py.kaldi.lattice import Lattice
from steps_py.kaldi.objects import Doubles, Ints
from steps_py.kaldi.transitions import TransitionModel

_LOG_ZERO = -1e4


class TransitionScores(nn.Module):
    """A softmax over each transition-state's arcs. States of one pdf have tied offsets."""

    def __init__(self, model: TransitionModel, self_loop_scale: float) -> None:
        super().__init__()
        self._self_loop_scale = self_loop_scale
        rows = torch.from_numpy(model.states[1:]).long()
        columns = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
        self._table_indices = rows, columns
        self._is_loop = torch.from_numpy(model.steps[1:] == 0)
        change_groups = np.unique(
            np.stack([model.pdfs, model.steps])[:, 1:], axis=1, return_inverse=True
        )
        self._change_indices = torch.from_numpy(change_groups[1])
        self._initial_log_probs = torch.from_numpy(model.log_probs[1:])
        self.changes = nn.Parameter(torch.zeros(change_groups[0].shape[1], dtype=torch.float64))
        self._initial_scores = self._compute_graph_scores(self._initial_log_probs)

    def _compute_state_logsumexp(self, values: Tensor) -> Tensor:
        """Return for each transition the logsumexp of `values` over its state's transitions."""
        rows, columns = self._table_indices
        table = values.new_full((int(rows[-1]) + 1, int(columns.max()) + 1), _LOG_ZERO)
        return table.index_put(self._table_indices, values).logsumexp(1)[rows]

    def _compute_graph_scores(self, log_probs: Tensor) -> Tensor:
        """Scale `log_probs` as Kaldi's graphs do: loop against exit, but not among the exits."""
        exit_log_probs = self._compute_state_logsumexp(
            log_probs.masked_fill(self._is_loop, _LOG_ZERO)
        )
        forward_scores = self._self_loop_scale * exit_log_probs + log_probs - exit_log_probs
        return torch.where(self._is_loop, self._self_loop_scale * log_probs, forward_scores)

    def get_initial_costs(self) -> Doubles:
        """Return each transition-id's cost in the graph before training."""
        return np.append(0, -self._initial_scores.numpy())

    def compute_log_probs(self) -> Tensor:
        """Return the log-probabilities of the transition-ids from 1 on."""
        logits = self._initial_log_probs + self.changes[self._change_indices]
        return logits - self._compute_state_logsumexp(logits)

    def forward(self) -> Tensor:
        """Return the offset to each transition-id's score in the graph."""
        return nn.functional.pad(
            self._compute_graph_scores(self.compute_log_probs()) - self._initial_scores, (1, 0)
        )


class LmScores(nn.Module):
    """An offset for each frequent word and, in a small vocabulary, for each pair of words.

    Arcs name their score by a feature: 0 for none, and else 1 + its index in `pairs`, whose
    row is the word before, if that counts, and whose row and column 0 are the sentence's edges.
    """

    def __init__(self, words: Sequence[int], with_history: bool) -> None:
        super().__init__()
        self.words, self.with_history = list(words), with_history
        self._column_of_word = {word: column for column, word in enumerate(words, 1)}
        size = len(words) + 1
        self.offsets = nn.Parameter(torch.zeros(size, dtype=torch.float64))
        self.pairs = nn.Parameter(torch.zeros(size * with_history, size, dtype=torch.float64))

    @classmethod
    def from_transcripts(
        cls,
        vocabulary: Sequence[int],
        texts: Iterable[Sequence[int]],
        max_bigram_words: int,
        min_count: int,
    ) -> "LmScores":
        if len(vocabulary) <= max_bigram_words:
            return cls(vocabulary, with_history=True)
        counts = Counter(word for text in texts for word in text)
        return cls(sorted(word for word, count in counts.items() if count >= min_count), False)

    def label_arcs(self, lattice: Lattice) -> tuple[Lattice, Ints]:
        """Return a lattice with the same paths as `lattice`, and the feature of each arc."""
        histories = np.zeros_like(lattice.words)
        if self.with_history:
            lattice, histories = split_by_history(lattice, self._get_word_columns(lattice))
        columns, is_final = (
            self._get_word_columns(lattice),
            lattice.targets == lattice.num_states - 1,
        )
        table_indices = histories * len(self.offsets) + columns
        return lattice, np.where((columns > 0) | is_final, 1 + table_indices, 0).astype(np.int32)

    def _get_word_columns(self, lattice: Lattice) -> Ints:
        return np.array(
            [self._column_of_word.get(word, 0) for word in lattice.words.tolist()], np.int32
        )

    def forward(self) -> Tensor:
        """Return the offset to each feature's score in the graph."""
        table = self.offsets + self.pairs if self.with_history else self.offsets
        return nn.functional.pad(table.ravel(), (1, 0))

    def format_acceptor(self, vocabulary: Sequence[int]) -> Iterator[str]:
        """Yield the OpenFst text of an acceptor that adds the scores when G is composed with it."""
        costs = -self().detach().numpy()[1:].reshape(-1, len(self.offsets))
        for state, row in enumerate(costs):
            for word in vocabulary:
                column = self._column_of_word.get(word, 0)
                target = column if self.with_history else 0
                yield f"{state} {target} {word} {word} {row[column] if column else 0}"
            yield f"{state} {row[0]}"
