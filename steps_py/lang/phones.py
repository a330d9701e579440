"""The phone set of a lexicon: word positions, tree roots, questions and HMM topology."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from steps_py.core.text import write_lines, write_table

SILENCE = "SIL"
SPOKEN_NOISE = "SPN"
_POSITIONS = {"_B": "begin", "_E": "end", "_I": "internal", "_S": "singleton"}
# The destination states of each emitting state. The inner states of silence are ergodic.
_SPEECH_HMM = [[0, 1], [1, 2], [2, 3]]
_SILENCE_HMM = [[0, 1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4], [4, 5]]


def add_position_suffixes(phones: Sequence[str]) -> tuple[str, ...]:
    """Append Kaldi's word-position suffixes to `phones`, the pronunciation of one word.

    >>> add_position_suffixes(["K", "AE", "T"]), add_position_suffixes(["AH"])
    (('K_B', 'AE_I', 'T_E'), ('AH_S',))
    """
    if len(phones) == 1:
        return (phones[0] + "_S",)
    return (phones[0] + "_B", *(phone + "_I" for phone in phones[1:-1]), phones[-1] + "_E")


def strip_stress(phone: str) -> str:
    return phone.rstrip("0123456789") or phone


def get_base_phone(phone: str) -> str:
    """Return `phone` without its word-position suffix and stress marker.

    >>> get_base_phone("AH0_B"), get_base_phone("SIL")
    ('AH', 'SIL')
    """
    return strip_stress(phone[:-2] if phone[-2:] in _POSITIONS else phone)


def _append_suffixes(
    phones: Iterable[str], suffixes: Iterable[str] = tuple(_POSITIONS)
) -> list[str]:
    return [phone + suffix for phone in phones for suffix in suffixes]


class PhoneSet:
    def __init__(self, lexicon_phones: Iterable[str], max_disambiguation_index: int) -> None:
        silences = [SILENCE, SPOKEN_NOISE]
        speech = sorted(set(lexicon_phones) - set(silences))
        # AH0, AH1 and AH2 share a root, and the tree may ask for the stress or tone.
        by_base, by_stress = defaultdict(list), defaultdict(list)
        for phone in speech:
            base = strip_stress(phone)
            by_base[base].append(phone)
            by_stress[phone.removeprefix(base)].append(phone)
        silence_suffixes = ["", *_POSITIONS]
        self.silence = _append_suffixes(silences, silence_suffixes)
        self.speech = _append_suffixes(speech)
        self.disambiguation_symbols = [f"#{index}" for index in range(max_disambiguation_index + 1)]
        self.roots = [_append_suffixes([phone], silence_suffixes) for phone in silences]
        self.roots += [_append_suffixes(group) for group in by_base.values()]
        self.questions = [self.silence, *(_append_suffixes(group) for group in by_stress.values())]
        self.questions += [_append_suffixes(speech, [suffix]) for suffix in _POSITIONS]
        self.questions += [_append_suffixes(silences, [suffix]) for suffix in silence_suffixes]
        symbols = ["<eps>", *self.silence, *self.speech, *self.disambiguation_symbols]
        self.ids = {symbol: index for index, symbol in enumerate(symbols)}

    def write_files(self, lang_dir: Path) -> None:
        write_lines(lang_dir / "phones.txt", (f"{name} {n}" for name, n in self.ids.items()))
        write_lines(lang_dir / "topo", self._generate_topology())
        phones_dir = lang_dir / "phones"
        phone_lists = {
            "silence": self.silence,
            "context_indep": self.silence,
            "nonsilence": self.speech,
            "optional_silence": [SILENCE],
            "disambig": self.disambiguation_symbols,
        }
        for name, phones in phone_lists.items():
            self._write_rows(phones_dir / name, [[phone] for phone in phones])
            write_lines(phones_dir / f"{name}.csl", [self._format_ids(phones).replace(" ", ":")])
        self._write_rows(phones_dir / "sets", self.roots)
        self._write_rows(phones_dir / "roots", self.roots, "shared split ")
        self._write_rows(phones_dir / "extra_questions", self.questions)
        boundary_types = {
            name: _POSITIONS.get(name[-2:], "nonword") for name in self.silence + self.speech
        }
        write_table(phones_dir / "word_boundary.txt", boundary_types)
        write_lines(
            phones_dir / "word_boundary.int",
            (f"{self.ids[p]} {boundary_types[p]}" for p in boundary_types),
        )

    def _format_ids(self, phones: Iterable[str]) -> str:
        return " ".join(str(self.ids[phone]) for phone in phones)

    def _write_rows(self, stem: Path, rows: list[list[str]], prefix: str = "") -> None:
        write_lines(stem.with_suffix(".txt"), (prefix + " ".join(row) for row in rows))
        write_lines(stem.with_suffix(".int"), (prefix + self._format_ids(row) for row in rows))

    def _generate_topology(self) -> Iterator[str]:
        yield "<Topology>"
        for phones, hmm in ((self.speech, _SPEECH_HMM), (self.silence, _SILENCE_HMM)):
            yield from ("<TopologyEntry>", "<ForPhones>", self._format_ids(phones), "</ForPhones>")
            for state, targets in enumerate(hmm):
                weights = [0.75, 0.25] if len(targets) == 2 else [1 / len(targets)] * len(targets)
                arcs = (f"<Transition> {t} {w}" for t, w in zip(targets, weights, strict=True))
                yield f"<State> {state} <PdfClass> {state} {' '.join(arcs)} </State>"
            yield from (f"<State> {len(hmm)} </State>", "</TopologyEntry>")
        yield "</Topology>"
