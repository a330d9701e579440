"""The training loop, which is given a module, a task, optimisers and a schedule."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from steps_py.core.errors import SenoneError
from steps_py.core.progress import Progress, log_message
from steps_py.kernels.device import DeviceContext
from steps_py.records.step import CHECKPOINT_SECONDS, Step
from steps_py.train import distributed
from steps_py.train.checkpoint import Checkpointer, StateDict, TrainerState
from steps_py.train.convergence import BASELINE_LOSS, ConvergenceMonitor, get_restart_lr_scale
from steps_py.train.optimisers import Optimiser, clip_gradients
from steps_py.train.schedules import EpochDecision, Schedule
from steps_py.train.task import (
    CRITERION_SECONDS,
    Batch,
    MetricAccumulator,
    Metrics,
    Task,
    average_over_frames,
    evaluate_batches,
)

_MAX_DIVERGENCES = 5
_CHECKPOINT_SYNC_INTERVAL = 32
"""The number of batches between the ranks' checks of whether a checkpoint is due."""


class Trainer:
    def __init__(
        self,
        step: Step,
        name: str,
        module: nn.Module,
        optimisers: list[Optimiser],
        schedule: Schedule,
        compute: DeviceContext,
    ) -> None:
        """`name` identifies this phase of `step` in its log, its checkpoint and its record."""
        self.step, self.name, self.label = step, name, f"{step.directory} {name}"
        self.module, self.optimisers = module, optimisers
        self.schedule, self.compute = schedule, compute
        self.state = TrainerState()
        path = step.checkpoint_directory / f"{name}.safetensors"
        self._checkpointer = Checkpointer(path, module, optimisers, schedule, compute.device)
        self._trainable_parameters: list[Tensor] = [
            parameter for parameter in module.parameters() if parameter.requires_grad
        ]
        self._prepare_reduction = distributed.make_gradient_reducer(self._trainable_parameters)
        self._seed = torch.initial_seed()
        self._accepted_state_dict = self._initial_state_dict = self._copy_state_dict()
        self._initial_schedule = dict(vars(schedule))
        self._last_save_time = time.monotonic()

    def fit_task(
        self,
        task: Task,
        after_epoch: Callable[[int], None] = lambda _: None,
        is_pretrained: bool = False,
    ) -> None:
        """Train, and leave the module in evaluation mode with the last accepted epoch's weights.

        A run that does not improve on the initial weights restarts at a lower learning rate, or
        raises SenoneError. For `is_pretrained`, see LossComparison.
        """
        if self._checkpointer.path.exists():
            self._resume_from_checkpoint()
        elif metrics := self._compute_validation_metrics(task):
            self.schedule.best_loss = metrics["loss"]
            entry = {"epoch": 0, "held_out": metrics}
            self._record_epoch(entry, f"held out: {_format_metrics(metrics)}")
        monitor = ConvergenceMonitor(
            task, self.module, self.compute, self.optimisers[0], self._seed, is_pretrained
        )
        while True:
            while self.state.epoch < self.schedule.epochs and not self.schedule.stopped:
                if monitor.has_diverged(self.state):
                    break
                self._run_epoch(task)
                if distributed.get_rank() == 0:
                    after_epoch(self.state.epoch)
                self._save_checkpoint()
            comparison = monitor.compare_losses(
                self.state, self.schedule, self._initial_state_dict, self._accepted_state_dict
            )
            if not (failure := monitor.find_failure(self.state, comparison)):
                break
            self._restart_training(monitor.plan_restart(self.state, self.label, failure))
        if not (comparison.has_improved or comparison.is_small_sample):
            result = "initial" if comparison.is_discarded else "trained"
            self._write_log(f"{self.label}: {comparison}; the model has the {result} weights")
        self.module.load_state_dict(self._accepted_state_dict)
        self.module.eval()
        if distributed.get_world_size() > 1:
            torch.manual_seed(self._seed)
        self._store_metadata()

    def _store_metadata(self) -> None:
        metadata, world_size = self.step.metadata, distributed.get_world_size()
        if self.state.restart_count:
            metadata.setdefault("restart_counts", {})[self.name] = self.state.restart_count
        metadata.setdefault("history", {})[self.name] = self.state.history
        metadata["compute"] = str(self.compute) + f", {world_size} ranks" * (world_size > 1)

    def _restart_training(self, message: str) -> None:
        """Reset the weights, the optimisers and the schedule, and count the restart."""
        previous = self.state
        self.state = TrainerState(
            restart_count=previous.restart_count + 1, seconds=previous.seconds
        )
        vars(self.schedule).update(self._initial_schedule)
        if (first_entry := previous.history[0])["epoch"] == 0:
            self.state.history.append(first_entry)
            self.schedule.best_loss = first_entry["held_out"]["loss"]
        self._accepted_state_dict = self._initial_state_dict
        self._restore_accepted_weights()
        self._write_log(message)
        self._save_checkpoint()

    def _run_epoch(self, task: Task) -> None:
        state, start_time = self.state, time.monotonic()
        resumed_frame_count = state.metric_sums.get("frames", 0)
        with ExitStack() as hooks:
            if self.compute.device.type == "cpu" and distributed.get_world_size() == 1:
                for optimiser in self.optimisers:
                    optimiser.register_step_hooks(hooks)
            self._train_on_batches(task)
        sums, state.metric_sums, state.batch = state.metric_sums, {}, 0
        speed = (sums["frames"] - resumed_frame_count) / (time.monotonic() - start_time)
        rank_seconds = sums["frames"] / speed * distributed.get_world_size() if speed else math.inf
        criterion_fraction = sums.get(CRITERION_SECONDS, 0) / rank_seconds
        training, validation = average_over_frames(sums), self._compute_validation_metrics(task)
        losses = [training["loss"], validation.get("loss", 0)]
        is_finite = all(bool(parameter.isfinite().all()) for parameter in self.module.parameters())
        if not (is_finite and all(map(math.isfinite, losses))):
            self._recover_from_divergence()
            return
        state.epoch += 1
        decision = self.schedule.step_epoch(state.epoch, validation.get("loss"))
        if decision is EpochDecision.KEEP:
            self._accepted_state_dict = self._copy_state_dict()
        elif decision is EpochDecision.REVERT:
            self._restore_accepted_weights()
        summary = _format_metrics(training)
        if validation:
            summary += f"; held out: {_format_metrics(validation)}; {decision.value}"
        summary += f"; {speed:,.0f} frames/s"
        if criterion_fraction:
            summary += f", {criterion_fraction:.0%} of the time in the criterion"
        entry = {"epoch": state.epoch, "training": training, "held_out": validation}
        entry |= {"frames_per_second": speed, "criterion_share": criterion_fraction}
        self._record_epoch(entry, summary)

    def _train_on_batches(self, task: Task) -> None:
        """Run the remaining batches of the current epoch."""
        state, frame_count = self.state, task.frames
        accumulator = MetricAccumulator(None if distributed.get_rank() else state.metric_sums)
        self.module.train()
        with Progress(f"{self.label} epoch {state.epoch + 1}", frame_count, "frames") as progress:
            progress.add_completed(int(state.metric_sums.get("frames", 0)))
            for batch in islice(task.iterate_batches(state.epoch), state.batch, None):
                epochs_done = state.epoch + progress.completed_count / frame_count
                lr_scale = self.schedule.get_lr_scale(epochs_done)
                for optimiser in self.optimisers:
                    restart_scale = get_restart_lr_scale(optimiser, state.restart_count)
                    optimiser.lr_scale = lr_scale * restart_scale
                accumulator.add_metrics(self._compute_gradients(task, batch))
                clip_gradients(self.optimisers, batch.size)
                for optimiser in self.optimisers:
                    optimiser.step()
                state.batch += 1
                progress.add_completed(batch.size)
                if self._is_checkpoint_due():
                    state.metric_sums = accumulator.compute_totals()
                    if not math.isfinite(state.metric_sums["loss"]):
                        break
                    distributed.synchronise_buffers(self.module)
                    self._save_checkpoint()
        state.metric_sums = accumulator.compute_totals()
        distributed.synchronise_buffers(self.module)

    def _compute_gradients(self, task: Task, batch: Batch) -> Metrics:
        """Set the gradients of `batch`, summed over all ranks, and return this rank's metrics."""
        if distributed.get_world_size() == 1:
            with self.compute.enable_autocast():
                return task.compute_loss(batch, True)
        # Each rank needs its own random numbers, which a resumed run must reproduce.
        seed_key = (self._seed, self.state.epoch, self.state.batch, distributed.get_rank())
        torch.manual_seed(hash(seed_key) % 2**32)
        self._prepare_reduction()
        shard = batch.get_rank_shard()
        with self.compute.enable_autocast():
            metrics = task.compute_loss(shard, True) if shard.size else {}
        # A task that sets no gradient skips the update, on all ranks.
        unused = [parameter for parameter in self._trainable_parameters if parameter.grad is None]
        if unused and (not shard.size or len(unused) < len(self._trainable_parameters)):
            distributed.set_gradients(unused, list(map(torch.zeros_like, unused)))
        return metrics

    def _is_checkpoint_due(self) -> bool:
        if distributed.get_world_size() > 1 and self.state.batch % _CHECKPOINT_SYNC_INTERVAL:
            return False
        elapsed_seconds = time.monotonic() - self._last_save_time
        return distributed.broadcast_object(elapsed_seconds > CHECKPOINT_SECONDS)

    def _compute_validation_metrics(self, task: Task) -> dict[str, float]:
        batches = task.iterate_validation_batches() or ()
        return evaluate_batches(task, self.module, self.compute, batches)

    def _copy_state_dict(self) -> StateDict:
        return {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def _restore_accepted_weights(self) -> None:
        self.module.load_state_dict(self._accepted_state_dict)
        for optimiser in self.optimisers:
            optimiser.state.clear()

    def _recover_from_divergence(self) -> None:
        self.state.divergence_count += 1
        if self.state.divergence_count > _MAX_DIVERGENCES:
            raise SenoneError(
                f"{self.label} keeps diverging: the loss was not finite in "
                f"{self.state.divergence_count} epochs; start with a much lower learning rate"
            )
        log_message(
            f"{self.label}: the loss is not finite; continuing from the last accepted weights, "
            "at half the rate"
        )
        self.schedule.scale /= 2
        self._restore_accepted_weights()

    def _record_epoch(self, entry: dict[str, Any], summary: str) -> None:
        self.state.history.append(entry)
        is_first_line = len(self.state.history) == 1 and not self.state.restart_count
        line = f"{self.label} epoch {entry['epoch']}: {summary}"
        self._write_log(line, "w" if is_first_line else "a")

    def _write_log(self, line: str, mode: str = "a") -> None:
        log_message(line)
        self.step.log_directory.mkdir(exist_ok=True)
        with (self.step.log_directory / f"{self.name}.log").open(mode, encoding="utf-8") as log:
            print(line, file=log)

    def _save_checkpoint(self) -> None:
        now = time.monotonic()
        self.state.seconds += now - self._last_save_time
        self._last_save_time = now
        if distributed.get_rank() == 0:
            self._checkpointer.save_state(self.state, self._accepted_state_dict)

    def _resume_from_checkpoint(self) -> None:
        self.state, self._accepted_state_dict = self._checkpointer.restore_state()
        self.step.resumed_seconds += self.state.seconds
        log_message(
            f"{self.label}: resuming epoch {self.state.epoch + 1} at batch {self.state.batch}"
        )


def _format_metrics(metrics: dict[str, float]) -> str:
    names = [name for name in metrics if name != BASELINE_LOSS]
    return ", ".join(f"{name} {metrics[name]:.4g}" for name in names)
