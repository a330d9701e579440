"""The CRF's states, estimated from alignments, and the equivalent Kaldi tree and model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.criteria.crf.config import CrfConfig
from steps_py.kaldi.objects import Doubles, Ints
from steps_py.kernels.crf_denominator import PhoneGraph
from steps_py.lang.langdir import LangDir

MAX_PHONES = 200
_MIN_COUNT = 20
"""A pair of phones that is rarer than this shares its second phone's unit."""


@dataclass(frozen=True)
class PhoneClasses:
    """Maps the stress and word-position variants of a phone to one CRF phone class."""

    members: list[list[int]]
    class_of_phone: Ints
    start_class: int
    """The class that precedes an utterance: silence."""

    @classmethod
    def from_lang(cls, lang: LangDir) -> Self:
        members = lang.read_phone_sets()
        if len(members) > MAX_PHONES:
            raise SenoneError(
                f"{lang.path} has {len(members)} phones, not counting their variants; "
                f"the CRF's limit is {MAX_PHONES}"
            )
        of_phone = np.zeros(max(map(max, members)) + 1, np.int32)
        for class_index, phones in enumerate(members):
            of_phone[phones] = class_index
        of_phone[0] = of_phone[lang.optional_silence]
        return cls(members, of_phone, int(of_phone[0]))

    def prepend_history(self, classes: Ints) -> Ints:
        return np.concatenate([np.full(2, self.start_class, np.int32), classes])


@dataclass(frozen=True)
class Units:
    """The CRF's output units. Unit c is phone c's fallback for left contexts without a unit."""

    classes: PhoneClasses
    graph: PhoneGraph
    class_of_unit: Ints
    entry_counts: Doubles
    frame_counts: Doubles
    """For each unit: how often the alignments enter it, and their output frames in it."""

    @classmethod
    def from_alignments(
        cls, config: CrfConfig, classes: PhoneClasses, segments: Iterable[tuple[Ints, Ints]]
    ) -> Self:
        """Estimate the units and the trigram from each utterance's phones and their lengths."""
        class_count = len(classes.members)
        triples, durations = (
            np.zeros((class_count, class_count, class_count)),
            np.zeros((class_count, class_count)),
        )
        for phones, lengths in segments:
            path = classes.prepend_history(classes.class_of_phone[phones])
            np.add.at(triples, (path[:-2], path[1:-1], path[2:]), 1)
            np.add.at(durations, (path[1:-1], path[2:]), lengths / config.frame_subsampling)
        pairs = triples.sum(0)
        if durations.sum() < 1.2 * pairs.sum():
            raise SenoneError(
                f"the aligned labels last {durations.sum() / pairs.sum():.1f} output frames on "
                "average, but at least 1.2 are required; lower --frame-subsampling"
            )
        max_pair_count = (
            max(config.leaves // 2 - class_count, 0) if config.states == "senone" else 0
        )
        frequent_pairs = np.argsort(-pairs.ravel(), kind="stable")[:max_pair_count]
        frequent_pairs = frequent_pairs[pairs.ravel()[frequent_pairs] >= _MIN_COUNT]
        units = np.tile(np.arange(class_count, dtype=np.int32), (class_count, 1))
        units.ravel()[frequent_pairs] = class_count + np.arange(len(frequent_pairs))
        phone_of = np.concatenate([np.arange(class_count), frequent_pairs % class_count]).astype(
            np.int32
        )

        bigram = _smooth_counts(
            pairs, _smooth_counts(pairs.sum(0), np.full(class_count, 1 / class_count))
        )
        initial = _smooth_counts(
            durations.ravel(), np.full(class_count * class_count, class_count**-2.0)
        ).reshape(class_count, class_count)
        graph = PhoneGraph(
            _smooth_counts(triples, bigram).astype(np.float32), initial.astype(np.float32), units
        )
        entry_counts, frames = (
            np.bincount(units.ravel(), counts.ravel()) for counts in (pairs, durations)
        )
        return cls(classes, graph, phone_of, entry_counts.astype(float), frames.astype(float))

    @property
    def pdf_count(self) -> int:
        return 2 * len(self.class_of_unit)

    def compute_pdf_counts(self) -> Doubles:
        loops = np.maximum(self.frame_counts - self.entry_counts, 0)
        counts: Doubles = np.stack([self.entry_counts, loops], 1).ravel() + 0.5
        return counts

    def format_tree(self) -> str:
        """Return Kaldi's text of a tree that splits on phone, left context and pdf-class."""
        members = [
            self.classes.members[class_index] for class_index in range(len(self.graph.units))
        ]
        phone_ids = [
            np.flatnonzero(self.classes.class_of_phone == a).tolist() for a in range(len(members))
        ]

        def format_leaves(unit: int) -> str:
            return f"TE -1 2 ( CE {2 * unit} CE {2 * unit + 1} )"

        def format_questions(key: int, cases: list[tuple[list[int], str]], otherwise: str) -> str:
            questions = [
                f"SE {key} [ {_join_values(sorted(ids))} ] {{ {subtree}" for ids, subtree in cases
            ]
            return "\n".join([*questions, otherwise, "} " * len(cases)])

        by_phone = []
        for c, column in enumerate(self.graph.units.T):
            pair_cases = [
                (phone_ids[b], format_leaves(unit)) for b, unit in enumerate(column) if unit != c
            ]
            by_phone.append((members[c], format_questions(0, pair_cases, format_leaves(c))))
        root = format_questions(1, by_phone[:-1], by_phone[-1][1])
        return f"ContextDependency 2 1 ToPdf {root} EndContextDependency"

    def format_transition_model(self, log_probs: Doubles) -> Iterator[str]:
        """Yield the lines of final.mdl. `log_probs` has shape (units, 2), for exit and loop."""
        states = sorted(
            (phone, unit)
            for unit, class_index in enumerate(self.class_of_unit)
            for phone in self.classes.members[class_index]
        )
        yield "<TransitionModel> <Topology> <TopologyEntry>"
        yield f"<ForPhones> {_join_values(sorted({phone for phone, _ in states}))} </ForPhones>"
        yield "<State> 0 <ForwardPdfClass> 0 <SelfLoopPdfClass> 1"
        yield "<Transition> 0 0.5 <Transition> 1 0.5 </State> <State> 1 </State>"
        yield f"</TopologyEntry> </Topology> <Tuples> {len(states)}"
        yield from (f"{phone} 0 {2 * unit} {2 * unit + 1}" for phone, unit in states)
        values = log_probs[[unit for _, unit in states], ::-1].ravel()
        yield f"</Tuples> <LogProbs> [ 0 {_join_values(values)} ] </LogProbs> </TransitionModel>"


def _smooth_counts(counts: Doubles, backoff_probs: Doubles) -> Doubles:
    """Return Witten-Bell probabilities along the last axis of `counts`, all above zero."""
    type_counts = np.maximum(np.count_nonzero(counts, axis=-1, keepdims=True), 1)
    smoothed: Doubles = (counts + type_counts * backoff_probs) / (
        counts.sum(-1, keepdims=True) + type_counts
    )
    return smoothed


def _join_values(values: Iterable[object]) -> str:
    return " ".join(map(str, values))
