"""Learning-rate schedules. Their fields are JSON values, whose names are checkpoint keys."""

import math
from dataclasses import dataclass
from enum import Enum

from steps_py.train.config import ScheduleConfig

_WARM_UP_FRACTION = 0.03


class EpochDecision(Enum):
    KEEP = "kept"
    """This epoch's weights become the accepted ones."""
    CONTINUE = "not the best"
    REVERT = "rejected"


@dataclass
class Schedule:
    """Exponential learning rate decay. Keeps the epoch with the lowest validation loss."""

    epochs: int
    epoch_factor: float = 1
    scale: float = 1
    best_loss: float = math.inf
    stopped: bool = False
    keep_last: bool = False

    def get_lr_scale(self, epochs_done: float) -> float:
        """Return the factor on the peak learning rate after a fractional `epochs_done`."""
        return self.scale

    def compute_relative_improvement(self, loss: float) -> float:
        """Return the decrease from `best_loss` to `loss`, relative to `best_loss`."""
        return (self.best_loss - loss) / max(abs(self.best_loss), 1e-30)

    def step_epoch(self, epoch: int, loss: float | None) -> EpochDecision:
        """Update the schedule after `epoch`, counted from 1, given any validation `loss`."""
        self.scale *= self.epoch_factor
        if loss is not None and not self.keep_last:
            if not loss < self.best_loss:
                return EpochDecision.CONTINUE
            self.best_loss = loss
        return EpochDecision.KEEP


@dataclass
class Linear(Schedule):
    """A short warm-up, the peak rate until the validation loss plateaus, then linear decay to 0."""

    decay_epochs: int = 1
    start_gain: float = 0

    def get_lr_scale(self, epochs_done: float) -> float:
        warm_up_scale = (epochs_done / self.decay_epochs + 1e-3) / _WARM_UP_FRACTION
        decay_scale = (self.epochs - epochs_done) / self.decay_epochs
        return self.scale * max(min(warm_up_scale, decay_scale, 1), 0)

    def step_epoch(self, epoch: int, loss: float | None) -> EpochDecision:
        if loss is not None and self.compute_relative_improvement(loss) < self.start_gain:
            self.epochs = min(self.epochs, epoch + self.decay_epochs)
        return super().step_epoch(epoch, loss)


@dataclass
class Newbob(Schedule):
    """nnet1's schedule: halve the rate once the validation loss plateaus, and then stop."""

    start_gain: float = 0
    end_gain: float = 0
    min_epochs: int = 0
    steady_epochs: int = 0
    halving: bool = False

    def step_epoch(self, epoch: int, loss: float | None) -> EpochDecision:
        assert loss is not None
        is_accepted = loss < self.best_loss or epoch <= max(self.min_epochs, self.steady_epochs)
        gain = self.compute_relative_improvement(loss) if is_accepted else 0
        if is_accepted:
            self.best_loss = loss
        if epoch > self.steady_epochs:
            self.stopped = self.halving and gain < self.end_gain and epoch > self.min_epochs
            self.halving = self.halving or gain < self.start_gain
            self.scale *= self.epoch_factor if self.halving else 1
        return EpochDecision.KEEP if is_accepted else EpochDecision.REVERT


def make_schedule(config: ScheduleConfig) -> Schedule:
    if config.schedule == "linear":
        decay = min(config.decay_iters or config.max_iters, config.max_iters)
        return Linear(config.max_iters, decay_epochs=decay, start_gain=config.start_halving_impr)
    return Newbob(
        config.max_iters,
        config.halving_factor,
        start_gain=config.start_halving_impr,
        end_gain=config.end_halving_impr,
        min_epochs=config.min_iters,
        steady_epochs=config.keep_lr_iters,
    )
