"""Decides whether a training run has improved on its initial weights, or must restart."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from steps_py.core.errors import SenoneError
from steps_py.kernels.device import DeviceContext
from steps_py.train.checkpoint import StateDict, TrainerState
from steps_py.train.optimisers import Optimiser
from steps_py.train.schedules import Schedule
from steps_py.train.task import Batch, Task, evaluate_batches

BASELINE_LOSS = "baseline loss"
"""An optional validation metric: the loss if each output is replaced by its mean over the batch."""

_MIN_GAIN_OVER_BASELINE = 0.01
_TOLERANCE_IF_DISCARDED = 0.1
_TOLERANCE_IF_ACCEPTED = 0.01
_MIN_LOSS_MAGNITUDE = 0.05
"""Tolerances are relative to at least this: the MMI loss has an offset and can be near 0."""
_DIVERGENCE_RATIO = 1.2
_MAX_RESTARTS = 3
_RESTART_LR_FACTOR = 0.2
_SAMPLE_FRAMES = 50_000
"""Without validation data, losses are compared on at most this many training frames."""
_SMALL_SAMPLE_FRACTION = 0.01
"""The size of the first such sample, relative to the frames of all epochs."""


def has_learned_only_priors(loss: float, baseline_loss: float | None) -> bool:
    return baseline_loss is not None and loss > (1 - _MIN_GAIN_OVER_BASELINE) * baseline_loss


@dataclass(frozen=True)
class LossComparison:
    """Losses per frame before and after training, on the data that `data_name` describes."""

    data_name: str
    initial_loss: float
    trained_loss: float
    baseline_loss: float | None
    """BASELINE_LOSS of the resulting weights, if the task reports it."""
    is_discarded: bool = False
    """The schedule accepted no epoch: the result is the initial weights, and `trained_loss` is
    that of the best epoch."""
    is_small_sample: bool = False
    """The sample excludes a failure, but is too small to measure a slight improvement."""

    @property
    def has_improved(self) -> bool:
        return self.trained_loss < self.initial_loss

    def find_failure(self, is_pretrained: bool) -> str | None:
        """Return why the run failed, or None if it did not.

        If `is_pretrained`, the initial weights may be near an optimum, so a loss that rises
        within a tolerance is not a failure.
        """
        tolerance = _TOLERANCE_IF_DISCARDED if self.is_discarded else _TOLERANCE_IF_ACCEPTED
        limit = self.initial_loss + tolerance * max(abs(self.initial_loss), _MIN_LOSS_MAGNITUDE)
        if not (self.has_improved or (is_pretrained and self.trained_loss <= limit)):
            return str(self)
        loss = self.initial_loss if self.is_discarded else self.trained_loss
        if has_learned_only_priors(loss, self.baseline_loss):
            return (
                f"the network learned only the priors: its loss on {self.data_name} is {loss:.4g}, "
                f"and that of a constant output is {self.baseline_loss:.4g}"
            )
        return None

    def __str__(self) -> str:
        return (
            f"the loss on {self.data_name} did not improve: {self.initial_loss:.4g} before "
            f"training, {self.trained_loss:.4g} after{' the best epoch' * self.is_discarded}"
        )


def get_restart_lr_scale(optimiser: Optimiser, restart_count: int) -> float:
    """Return the factor on the learning rate. The first restart uses at most the default rate."""
    if not restart_count:
        return 1
    first_scale = min(_RESTART_LR_FACTOR, optimiser.default_lr_scale)
    return first_scale * _RESTART_LR_FACTOR ** (restart_count - 1)


@dataclass
class ConvergenceMonitor:
    """Evaluates a run of `module` on `task`. `optimiser` has the run's main learning rate."""

    task: Task
    module: nn.Module
    compute: DeviceContext
    optimiser: Optimiser
    seed: int
    is_pretrained: bool

    def has_diverged(self, state: TrainerState) -> bool:
        """Return whether the run must restart before its last epoch."""
        initial_metrics = _get_initial_metrics(state)
        return bool(initial_metrics and self._find_divergence(state, initial_metrics["loss"]))

    def find_failure(self, state: TrainerState, comparison: LossComparison) -> str | None:
        """Return why the finished run must restart, or None if it succeeded."""
        divergence = self._find_divergence(state, comparison.initial_loss)
        return divergence or comparison.find_failure(self._has_trained_start(state))

    def plan_restart(self, state: TrainerState, label: str, failure: str) -> str:
        """Return the log line of the next restart, or raise SenoneError after _MAX_RESTARTS."""
        if state.restart_count == _MAX_RESTARTS:
            lr_scale = get_restart_lr_scale(self.optimiser, state.restart_count)
            raise SenoneError(
                f"{label} failed, also in {_MAX_RESTARTS} restarts at down to {lr_scale:.2g} times "
                f"the learning rate: {failure}. Check that the features match the labels, and try "
                "another learning rate or optimiser, more epochs or more data"
            )
        lr_scale = get_restart_lr_scale(self.optimiser, state.restart_count + 1)
        return (
            f"{label}: {failure}; restarting from the initial weights at {lr_scale:.2g} times the "
            "learning rate"
        )

    def compare_losses(
        self, state: TrainerState, schedule: Schedule, initial: StateDict, accepted: StateDict
    ) -> LossComparison:
        """Compare the `initial` and the `accepted` weights. May overwrite the module's weights."""
        if _get_initial_metrics(state) and not schedule.keep_last:
            return _compare_validation_losses(state, schedule.best_loss)
        # A small sample is fast, but can miss a regression of a good model, or show one by chance.
        if not (self._has_trained_start(state) and self._is_rate_above_default(state)):
            frame_count = _SMALL_SAMPLE_FRACTION * state.epoch * self.task.frames
            sample_size = min(frame_count, _SAMPLE_FRAMES)
            comparison = self._compare_training_losses(initial, accepted, sample_size)
            if not comparison.find_failure(self._has_trained_start(state)):
                return dataclasses.replace(comparison, is_small_sample=True)
        return self._compare_training_losses(initial, accepted, _SAMPLE_FRAMES)

    def _has_trained_start(self, state: TrainerState) -> bool:
        """Return `is_pretrained`, unless the initial weights are random, as --nnet-init may be."""
        metrics = _get_initial_metrics(state)
        if metrics and has_learned_only_priors(metrics["loss"], metrics.get(BASELINE_LOSS)):
            return False
        return self.is_pretrained

    def _is_rate_above_default(self, state: TrainerState) -> bool:
        lr_scale = get_restart_lr_scale(self.optimiser, state.restart_count)
        return lr_scale > self.optimiser.default_lr_scale

    def _find_divergence(self, state: TrainerState, initial_loss: float) -> str | None:
        """Describe an epoch that diverged at a learning rate above the default, if there is one.

        Such an epoch saturates units, so the loss may fall again but converges to a worse value.
        """
        if self._has_trained_start(state) or not self._is_rate_above_default(state):
            return None
        for entry in state.history:
            if entry["epoch"] and entry["training"]["loss"] > _DIVERGENCE_RATIO * initial_loss:
                return (
                    f"epoch {entry['epoch']} diverged: its loss is "
                    f"{entry['training']['loss']:.4g}, and the initial loss is {initial_loss:.4g}"
                )
        return None

    def _compare_training_losses(
        self, initial: StateDict, accepted: StateDict, frame_count: float
    ) -> LossComparison:
        before, after = (
            self._evaluate_training_sample(weights, frame_count) for weights in (initial, accepted)
        )
        return LossComparison(
            "training data", before["loss"], after["loss"], after.get(BASELINE_LOSS)
        )

    def _evaluate_training_sample(self, weights: StateDict, frame_count: float) -> dict[str, float]:
        self.module.load_state_dict(weights)
        is_cuda = self.compute.device.type == "cuda"
        # RBMs and denoising autoencoders draw random numbers in evaluation too.
        with torch.random.fork_rng([self.compute.device] if is_cuda else []):
            torch.default_generator.manual_seed(self.seed)
            if is_cuda:
                torch.cuda.manual_seed(self.seed)
            batches = _limit_frames(self.task.iterate_batches(0), frame_count)
            return evaluate_batches(self.task, self.module, self.compute, batches)


def _get_initial_metrics(state: TrainerState) -> dict[str, float]:
    """Return the validation metrics of the initial weights, if there is validation data."""
    history = state.history
    return history[0]["held_out"] if history and history[0]["epoch"] == 0 else {}


def _compare_validation_losses(state: TrainerState, best_loss: float) -> LossComparison:
    initial, *trained = epochs = [entry["held_out"] for entry in state.history]
    accepted = next(metrics for metrics in epochs if metrics["loss"] == best_loss)
    is_discarded = accepted is initial
    loss = min(metrics["loss"] for metrics in trained) if is_discarded else accepted["loss"]
    return LossComparison(
        "held-out data", initial["loss"], loss, accepted.get(BASELINE_LOSS), is_discarded
    )


def _limit_frames(batches: Iterable[Batch], frame_count: float) -> Iterator[Batch]:
    """Yield the first batches, until they have `frame_count` frames."""
    for batch in batches:
        yield batch
        frame_count -= batch.size
        if frame_count <= 0:
            return
