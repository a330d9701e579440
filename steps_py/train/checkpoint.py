"""The versioned file from which training resumes exactly."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from steps_py.core.errors import SenoneError
from steps_py.train.optimisers import Optimiser
from steps_py.train.schedules import Schedule

StateDict = dict[str, Tensor]

FORMAT_VERSION = 2
"""Version 1, of senone 0.4.0 and earlier, has no `format_version` field."""
_VERSION_1_STATE_NAMES = {"sums": "metric_sums", "divergences": "divergence_count"}


@dataclass
class TrainerState:
    """The trainer's progress and history.

    Field names are checkpoint keys: a change needs a new FORMAT_VERSION and a migration.
    """

    epoch: int = 0
    """The number of finished epochs."""
    batch: int = 0
    """The number of finished batches of the current epoch."""
    metric_sums: dict[str, float] = field(default_factory=dict)
    divergence_count: int = 0
    restart_count: int = 0
    seconds: float = 0
    history: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Checkpointer:
    """Saves and restores a module with its buffers, its optimisers, a schedule and torch's RNG."""

    path: Path
    module: nn.Module
    optimisers: Sequence[Optimiser]
    schedule: Schedule
    device: torch.device

    def save_state(self, state: TrainerState, accepted_state_dict: StateDict) -> None:
        """Replace the file atomically. `accepted_state_dict` is of the last accepted epoch."""
        groups = {
            "module": self.module.state_dict(),
            "accepted": accepted_state_dict,
            "random": {"cpu": torch.get_rng_state()},
        }
        if self.device.type == "cuda":
            groups["random"]["cuda"] = torch.cuda.get_rng_state()
        for index, optimiser in enumerate(self.optimisers):
            groups[f"optimiser{index}"] = {
                f"{parameter_index}/{name}": tensor
                for parameter_index, parameter in enumerate(optimiser.parameters)
                for name, tensor in optimiser.state[parameter].items()
            }
        header = {
            "format_version": FORMAT_VERSION,
            "state": vars(state),
            "schedule": vars(self.schedule),
        }
        _write_file(self.path, groups, header)

    def restore_state(self) -> tuple[TrainerState, StateDict]:
        """Return the arguments of `save_state`. Raise SenoneError at any mismatch of fields."""
        try:
            return self._restore_contents(*_read_file(self.path))
        except (SafetensorError, ValueError) as error:
            raise SenoneError(
                f"cannot resume from {self.path}: {error}. Delete that file to train from the start"
            ) from None

    def _restore_contents(
        self, groups: dict[str, StateDict], header: dict[str, Any]
    ) -> tuple[TrainerState, StateDict]:
        if "format_version" not in header:
            self._migrate_version_1(groups, header)
        if (version := header["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"its format version is {version}, expected {FORMAT_VERSION}")
        _check_names("the header", header, ["format_version", "state", "schedule"])
        _check_names("the trainer state", header["state"], vars(TrainerState()))
        _check_names("the schedule", header["schedule"], vars(self.schedule))
        optimisers = {f"optimiser{index}": item for index, item in enumerate(self.optimisers)}
        # An optimiser that has no state has no tensors in the file.
        _check_names("the file", groups.keys() - optimisers, ["module", "accepted", "random"])
        _check_names("the RNG state", groups["random"].keys() - {"cuda"}, ["cpu"])
        for name in ("module", "accepted"):
            _check_tensors(f"the group '{name}'", groups[name], self.module.state_dict())

        for name, optimiser in optimisers.items():
            _restore_optimiser(name, optimiser, groups.get(name, {}))
        self.module.load_state_dict(groups["module"])
        vars(self.schedule).update(header["schedule"])
        torch.set_rng_state(groups["random"]["cpu"])
        if self.device.type == "cuda" and "cuda" in groups["random"]:
            torch.cuda.set_rng_state(groups["random"]["cuda"])
        return TrainerState(**header["state"]), groups["accepted"]

    def _migrate_version_1(self, groups: dict[str, StateDict], header: dict[str, Any]) -> None:
        """Convert `groups` and `header` to version 2, in place."""
        _check_names("the header", header, ["position", "schedule"])
        header["format_version"] = 2
        header["state"] = {"restart_count": 0} | {
            _VERSION_1_STATE_NAMES.get(name, name): value
            for name, value in header.pop("position").items()
        }
        header["schedule"].setdefault("keep_last", self.schedule.keep_last)  # Added in 0.4.0.
        groups["accepted"] = groups.pop("kept", {})


def _check_names(location: str, names: Iterable[str], expected_names: Iterable[str]) -> None:
    actual, expected = set(names), set(expected_names)
    problems = [
        f"{kind} fields: {', '.join(sorted(difference))}"
        for kind, difference in (("unknown", actual - expected), ("missing", expected - actual))
        if difference
    ]
    if problems:
        raise ValueError(f"{location} has {'; '.join(problems)}")


def _check_tensors(location: str, tensors: StateDict, expected_tensors: StateDict) -> None:
    _check_names(location, tensors, expected_tensors)
    for name, expected in expected_tensors.items():
        if tensors[name].shape != expected.shape:
            raise ValueError(
                f"{name} in {location} has shape {tuple(tensors[name].shape)}, "
                f"expected {tuple(expected.shape)}"
            )


def _restore_optimiser(group_name: str, optimiser: Optimiser, tensors: StateDict) -> None:
    """Copy `tensors` into the state of `optimiser`. A parameter that was never updated has none."""
    updated_indices = {key.partition("/")[0] for key in tensors}
    destinations = {
        f"{index}/{name}": tensor
        for index, parameter in enumerate(optimiser.parameters)
        if str(index) in updated_indices
        for name, tensor in optimiser.get_parameter_state(parameter).items()
    }
    _check_tensors(f"the group '{group_name}'", tensors, destinations)
    for key, destination in destinations.items():
        destination.copy_(tensors[key])


def _write_file(path: Path, groups: dict[str, StateDict], header: dict[str, Any]) -> None:
    # safetensors rejects tensors that share memory, such as tied weights, so each is copied.
    tensors = {
        f"{group}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for group, state_dict in groups.items()
        for name, tensor in state_dict.items()
    }
    partial_path = path.with_suffix(".partial")
    try:
        safetensors.torch.save_file(tensors, partial_path, {"progress": json.dumps(header)})
    except SafetensorError as error:
        raise SenoneError(f"{path}: {error}") from None
    # safetensors creates the file with mode 0600. Some network file systems reject chmod.
    with suppress(OSError):
        partial_path.chmod(path.parent.stat().st_mode & 0o666)
    partial_path.replace(path)


def _read_file(path: Path) -> tuple[dict[str, StateDict], dict[str, Any]]:
    groups: dict[str, StateDict] = {}
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        _check_names("the metadata", metadata, ["progress"])
        for key in file.offset_keys():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
    return groups, json.loads(metadata["progress"])
