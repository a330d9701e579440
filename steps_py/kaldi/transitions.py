"""The transition model at the start of a `.mdl` file: the pdf and phone of each transition-id."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from steps_py.core.errors import SenoneError, require_files
from steps_py.kaldi.execution.pipeline import Pipeline
from steps_py.kaldi.execution.process import capture_output, make_bounded_command
from steps_py.kaldi.objects import Doubles, Ints

_MAX_PDF_COUNT = 2**20
_LOG_PROBS = re.compile(r"(?<=<LogProbs>)\s*\[(.*?)\]", re.S)


def make_transition_text_command(model: Path) -> Pipeline:
    """Return a command that prints the transition model of the binary or text `model` as text."""
    return make_bounded_command("copy-transition-model", model, "--binary=false")


def write_with_log_probs(text_model: Path, log_probs: Doubles) -> None:
    """Replace the log probabilities in `text_model` by `log_probs`, from transition-id 1."""
    vector = f" [ 0 {' '.join(f'{value:.9g}' for value in log_probs)} ]"
    text = _LOG_PROBS.sub(vector, text_model.read_text(encoding="utf-8"))
    text_model.write_text(text, encoding="utf-8")


@dataclass(frozen=True)
class TransitionModel:
    """Arrays indexed by transition-id. Index 0 is unused."""

    pdfs: Ints
    phones: Ints
    states: Ints
    """0-based transition-states."""
    steps: Ints
    """The destination HMM state minus the source state: 0 for a self-loop."""
    log_probs: Doubles

    @property
    def num_pdfs(self) -> int:
        return int(self.pdfs.max()) + 1

    @classmethod
    def from_file(cls, path: Path) -> Self:
        require_files(path.parent, "a model or alignment directory", path.name)
        try:
            return cls._parse_text(capture_output(make_transition_text_command(path)).decode())
        except (SenoneError, KeyError, IndexError, ValueError, OverflowError) as error:
            cause = str(error).removeprefix("bash failed: ")
            raise SenoneError(
                f"{path} does not contain a Kaldi transition model: {cause}"
            ) from None

    @classmethod
    @lru_cache(maxsize=1)
    def _parse_text(cls, text: str) -> Self:
        destinations: dict[int, list[list[int]]] = {}
        for phones, body in re.findall(r"<ForPhones>(.*?)</ForPhones>(.*?)</Topo", text, re.S):
            states = [
                [int(target) for target in re.findall(r"<Transition> (\d+)", state)]
                for state in body.split("</State>")
            ]
            destinations.update(dict.fromkeys(map(int, phones.split()), states))
        rows = [(0, 0, 0, 0)]
        lines = re.findall(r"<T(?:ri|u)ples> \d+(.*?)</T", text, re.S)[0].strip().splitlines()
        for transition_state, line in enumerate(lines):
            # With separate self-loop pdfs there is a fourth column.
            phone, state, *state_pdfs = map(int, line.split())
            for destination in destinations[phone][state]:
                pdf = state_pdfs[-1 if destination == state else 0]
                rows.append((pdf, phone, transition_state, destination - state))
        pdfs, phone_ids, transition_states, steps = np.array(rows, np.int32).T.copy()
        log_probs = np.array(_LOG_PROBS.findall(text)[0].split(), np.float64)
        if len(log_probs) != len(pdfs) or np.isnan(log_probs).any() or pdfs.min() < 0:
            raise ValueError("its log probabilities or pdf ids do not match its transitions")
        if pdfs.max() >= _MAX_PDF_COUNT:
            raise ValueError(f"it has {pdfs.max()} pdfs, and the limit is {_MAX_PDF_COUNT}")
        return cls(pdfs, phone_ids, transition_states, steps, log_probs)

    def check_ids(self, ids: Ints, location: str) -> None:
        """Raise a SenoneError that names `location` if any of `ids` is not a valid transition-id.

        Kaldi's programs may not check this, and then read out of bounds.
        """
        if len(ids) and not (ids.min() >= 1 and ids.max() < len(self.pdfs)):
            raise SenoneError(
                f"{location} has transition-ids from {ids.min()} to {ids.max()}, but the model's "
                f"range from 1 to {len(self.pdfs) - 1}; they come from another model"
            )
