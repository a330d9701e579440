"""Collects the scored systems and the appendices of an experiment directory."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.systems import SYSTEMS
from steps_py.frontend.serialisation import find_bottleneck_network
from steps_py.models.layout import is_network_dir
from steps_py.records.record import SUMMARY, Record
from steps_py.records.staleness import StalenessCache, find_stale_reason
from steps_py.report.caveats import Caveat, CaveatFinder, format_marks
from steps_py.scoring.decode_names import (
    find_decodes,
    get_set_sort_key,
    is_dev_set,
    parse_decode_name,
)
from steps_py.scoring.decodes import DecodeResult, read_decode
from steps_py.scoring.significance import RelativeChange, compute_relative_change
from steps_py.scoring.wer import ErrorCounts

_SKIPPED_DIRECTORIES = re.compile(r"\.|decode|study_|log$")


class OutOfDateError(SenoneError):
    def __init__(self, directory: Path, reason: str) -> None:
        super().__init__(f"{directory} is out of date: {reason}; rerun the steps that build it")
        self.reason = reason


@dataclass(frozen=True)
class ScoredSystem:
    name: str
    directory: Path
    variant: str
    sets: dict[str, DecodeResult]
    """By set name, with the dev sets first."""
    caveats: dict[str, list[Caveat]]
    """By set name."""

    @property
    def dev(self) -> DecodeResult | None:
        return next((result for name, result in self.sets.items() if is_dev_set(name)), None)

    @property
    def pooled(self) -> ErrorCounts:
        return ErrorCounts.sum_counts(result.total for result in self.sets.values())

    def select_sets(self, set_names: Collection[str]) -> ScoredSystem:
        sets = {name: result for name, result in self.sets.items() if name in set_names}
        return dataclasses.replace(self, sets=sets)

    def list_caveats(self) -> list[Caveat]:
        return [caveat for set_name in self.sets for caveat in self.caveats[set_name]]

    def format_error_rate(self) -> str:
        """Return the pooled error rate with the marks of its caveats, or `-` without any set."""
        return f"{self.pooled.percent:.2f}{format_marks(self.list_caveats())}" if self.sets else "-"

    def compute_change_from(self, baseline: ScoredSystem) -> RelativeChange | None:
        """Return None unless both systems have error counts for the same utterances."""
        before, after = baseline.get_utterance_errors(), self.get_utterance_errors()
        if not before or before.keys() != after.keys():
            return None
        return compute_relative_change(list(before.values()), [after[key] for key in before])

    def get_utterance_errors(self) -> dict[tuple[int, str, int], int]:
        """Return the error count by set index, utterance id and reference length."""
        tables = [result.by_utterance for result in self.sets.values()]
        return {
            (set_index, utterance, counts.word_count): counts.total
            for set_index, table in enumerate(tables if all(tables) else ())
            for utterance, counts in (table or {}).items()
        }


@dataclass
class Experiment:
    systems: list[ScoredSystem] = field(default_factory=list)
    appendices: list[Path] = field(default_factory=list)
    """The current directories that have a summary, such as a study's."""
    omissions: list[str] = field(default_factory=list)
    """One line for each system, decode or appendix that is out of date or unreadable."""


def list_set_names(systems: Iterable[ScoredSystem]) -> list[str]:
    return sorted({name for system in systems for name in system.sets}, key=get_set_sort_key)


def select_pooled_sets(set_names: Iterable[str]) -> list[str]:
    """Return the first dev set and the first other set.

    >>> select_pooled_sets(["eval", "test", "dev"])
    ['dev', 'test']
    """
    first_by_kind: dict[bool, str] = {}
    for name in sorted(set_names, key=get_set_sort_key):
        first_by_kind.setdefault(is_dev_set(name), name)
    return list(first_by_kind.values())


def is_baseline_gmm(directory: Path) -> bool:
    """Return whether `directory` has a GMM that does not use a network's features."""
    gmm_files = ("final.occs", "final.alimdl", "final.mat")
    is_neural = is_network_dir(directory) or find_bottleneck_network(directory)
    return not is_neural and any((directory / name).exists() for name in gmm_files)


class ResultReader:
    """Reads scored systems, and raises OutOfDateError rather than return a stale result."""

    def __init__(self) -> None:
        self._staleness_cache: StalenessCache = {}
        self._caveat_finder = CaveatFinder()

    def open_system(self, path: Path) -> ScoredSystem:
        """Read the system at `path`, a decode directory or a model directory with decodes."""
        variants = find_decodes(path)
        if len(variants) > 1 and "" not in variants:
            raise SenoneError(
                f"{path} has the decode variants {', '.join(variants)}; name one decode directory"
            )
        decodes = next(iter(variants.values()), None) or {parse_decode_name(path).set_name: path}
        return self._read_system(str(path), "", decodes)

    def read_experiment(self, exp_dir: Path) -> Experiment:
        if not exp_dir.is_dir():
            raise SenoneError(f"{exp_dir} is not a directory")
        experiment = Experiment()
        for directory in _iterate_model_directories(exp_dir):
            for variant, decodes in find_decodes(directory).items():
                name = os.path.relpath(directory, exp_dir) + variant
                self._add_system(experiment, name, variant, decodes)
        experiment.systems.sort(key=_get_row_sort_key)
        for path in sorted(exp_dir.glob(f"*/{SUMMARY}")):
            try:
                if Record.load_all(path.parent):
                    self._require_current(path.parent)
                    experiment.appendices.append(path.parent)
            except (SenoneError, OSError) as error:
                experiment.omissions.append(_describe_omission(path.parent.name, error))
        experiment.omissions.sort()
        return experiment

    def _add_system(
        self, experiment: Experiment, name: str, variant: str, decodes: Mapping[str, Path]
    ) -> None:
        """Add the system of `decodes` to `experiment`, or record why it is omitted.

        A stale dev or test decode omits the row; any further set omits only its own cell.
        """
        pooled_decodes = {set_name: decodes[set_name] for set_name in select_pooled_sets(decodes)}
        try:
            system = self._read_system(name, variant, pooled_decodes)
            Record.load_all(system.directory)  # The row's size and training time come from these.
        except (SenoneError, OSError) as error:
            experiment.omissions.append(_describe_omission(name, error))
            return
        for set_name in decodes.keys() - pooled_decodes.keys():
            try:
                addition = self._read_system(name, variant, {set_name: decodes[set_name]})
            except (SenoneError, OSError) as error:
                experiment.omissions.append(_describe_omission(f"{name} on {set_name}", error))
            else:
                system.sets.update(addition.sets)
                system.caveats.update(addition.caveats)
        experiment.systems.append(system)

    def _read_system(self, name: str, variant: str, decodes: Mapping[str, Path]) -> ScoredSystem:
        for path in decodes.values():
            self._require_current(path)
        sets = {set_name: read_decode(path) for set_name, path in decodes.items()}
        caveats = {
            set_name: self._caveat_finder.find_caveats(set_name, result)
            for set_name, result in sets.items()
        }
        return ScoredSystem(name, path.parent, variant, sets, caveats)

    def _require_current(self, directory: Path) -> None:
        if reason := find_stale_reason(directory, self._staleness_cache):
            raise OutOfDateError(directory, reason)


def _describe_omission(name: str, error: Exception) -> str:
    if isinstance(error, OutOfDateError):
        return f"{name} is out of date: {error.reason}"
    return f"{name} is unreadable: {error}"


def _iterate_model_directories(exp_dir: Path) -> Iterator[Path]:
    """Yield the directories under `exp_dir`, except studies. Symbolic links are not followed."""
    for directory, children, _ in os.walk(exp_dir):
        children[:] = [name for name in children if not _SKIPPED_DIRECTORIES.match(name)]
        yield Path(directory)
        yield from filter(Path.is_symlink, (Path(directory, name) for name in children))


def _get_row_sort_key(system: ScoredSystem) -> tuple[str, bool, int, bool, str]:
    base_name = system.directory.name.removesuffix("_sat")
    return (
        system.variant,
        not is_baseline_gmm(system.directory),
        list(SYSTEMS).index(base_name) if base_name in SYSTEMS else len(SYSTEMS),
        base_name == system.directory.name,
        system.name,
    )
