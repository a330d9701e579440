"""Run by release 0.4.0 in its work directory: train two more backbones, then get killed."""

import os
import signal
import sys

from steps_py.nnet import trainer

from steps_py.cli.main import dispatch

KILL_AT = (1, 3)
"""The number of finished epochs, and of finished batches of the next."""


def save_then_kill(self, save=trainer.Trainer._save):
    save(self)
    if (self.position.epoch, self.position.batch) == KILL_AT:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    *complete_commands, killed_command = (command.split() for command in sys.argv[1:])
    for command in complete_commands:
        assert dispatch(command) == 0
    trainer.CHECKPOINT_SECONDS, trainer.Trainer._save = -1, save_then_kill
    dispatch(killed_command)
