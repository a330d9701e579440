"""Follows step records from a decode directory to its training data and its LM text."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from steps_py.records.record import Record

_DERIVING_STEPS = (
    *("make-feats", "make-fmllr-feats", "make-bn-feats"),
    *("paste-feats", "hold-out", "import-dir"),
)
"""Steps that copy the utterances of the data directory that is, or holds, their first input."""
_LM_INPUTS = {
    "decode": slice(0, 1),
    "rescore": slice(1, 3),
    "combine": slice(2, None),
    "mkgraph": slice(0, 1),
    "train-joint": slice(1, 2),
    "prepare-lang": slice(1, 2),
    "const-arpa": slice(0, 1),
    "import-dir": slice(0, 1),
}
"""For each step, the indices of the inputs that its language model comes from."""


class RecordedStep(NamedTuple):
    record: Record
    input_paths: list[Path]


class Provenance:
    """Reads each directory's records once."""

    def __init__(self) -> None:
        self.read_steps = cache(self._read_steps)
        self._find_producer = cache(self._find_producer_uncached)

    def find_upstream_steps(self, directory: Path) -> list[RecordedStep]:
        """Return the steps in `directory` and all steps that they depend on."""
        return list(self._iterate_steps(directory, None))

    def find_training_directories(self, decode_dir: Path) -> tuple[Path, ...]:
        """Return the data directories that any model behind `decode_dir` was trained on."""
        first_inputs = {
            input_paths[0]
            for record, input_paths in self.find_upstream_steps(decode_dir)
            if record.step.startswith(("train", "pretrain")) and input_paths
        }
        return tuple(sorted(path for path in first_inputs if (path / "utt2spk").exists()))

    def find_lm_texts(self, decode_dir: Path) -> dict[Path, str]:
        """Return the path and digest of each text that `train-lm` read for `decode_dir`."""
        return {
            input_paths[0]: record.inputs[0][1]
            for record, input_paths in self._iterate_steps(decode_dir, _LM_INPUTS)
            if record.step == "train-lm"
        }

    def find_source_directories(self, data_dir: Path) -> list[Path]:
        """Return `data_dir` and the data directories that it was derived from."""
        directories = [data_dir]
        for directory in directories:
            sources = [
                input_paths[0] if input_paths[0].is_dir() else input_paths[0].parent
                for record, input_paths in self.read_steps(directory)
                if record.step in _DERIVING_STEPS
            ]
            sources += [
                path.parent
                for record, input_paths in self.read_steps(directory.parent)
                for path in input_paths
                if record.step == "make-phone-task" and path.parent.name == directory.name
            ]
            directories += [path for path in dict.fromkeys(sources) if path not in directories]
        return directories

    def _iterate_steps(
        self, directory: Path, followed_inputs: dict[str, slice] | None
    ) -> Iterator[RecordedStep]:
        """Search upstream of `directory`, through `followed_inputs` or, if None, all inputs."""
        pending = [directory.resolve()]
        visited = set(pending)
        while pending:
            for step in self.read_steps(pending.pop()):
                yield step
                paths = step.input_paths
                if followed_inputs is not None:
                    paths = paths[followed_inputs.get(step.record.step, slice(0))]
                producers = {self._find_producer(path) for path in paths} - visited
                pending += sorted(filter(None, producers))
                visited.update(pending)

    def _find_producer_uncached(self, path: Path) -> Path | None:
        """Return the directory of the step that wrote `path`, such as MODEL for MODEL/lang."""
        if self.read_steps(path):
            return path
        for record, _ in self.read_steps(path.parent):
            if path.name in record.outputs or f"{path.name}/G.fst" in record.outputs:
                return path.parent
        return None

    @staticmethod
    def _read_steps(directory: Path) -> list[RecordedStep]:
        records = Record.load_all(directory)
        return [RecordedStep(record, record.get_input_paths(directory)) for record in records]
