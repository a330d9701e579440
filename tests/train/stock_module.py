"""A network of torch's own modules, with a regression task. As a script, it is one rank."""

import dataclasses
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext
from steps_py.models.network import Layer
from steps_py.records.step import StepSpec, open_step
from steps_py.train import distributed
from steps_py.train.config import OptimiserConfig
from steps_py.train.optimisers import make_optimisers
from steps_py.train.schedules import Schedule
from steps_py.train.trainer import Trainer

CLIPPED_SGD = OptimiserConfig(learn_rate=0.005, momentum=0.5, max_grad_norm=0.5)
BATCH_SIZE = 7


class StockNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(5, 4)
        self.convolution = nn.Conv1d(4, 6, 3)
        self.lstm = nn.LSTM(6, 8, batch_first=True)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.unused = nn.Parameter(torch.ones(2))
        self.input_statistics = nn.BatchNorm1d(5, affine=False)
        self.layers = nn.ModuleList([Layer(8, 1, None).initialise_weights(first=False)])
        self.tied_convolution = self.convolution

    def forward(self, tokens):
        # The output is unused, so that the gradients do not depend on how a batch is sharded.
        self.input_statistics(tokens.float())
        hidden = self.convolution(self.embedding(tokens).mT).mT
        return self.gain * self.layers[0](self.lstm(hidden)[0][:, -1])[:, 0]


class TokenBatch(NamedTuple):
    tokens: torch.Tensor

    @property
    def size(self):
        return len(self.tokens)

    def get_rank_shard(self):
        return TokenBatch(self.tokens[distributed.get_shard_slice(self.size)])


@dataclasses.dataclass
class RegressionTask:
    network: StockNetwork
    frames = 6 * BATCH_SIZE

    def iterate_batches(self, epoch):
        generator = torch.Generator().manual_seed(epoch)
        tokens = torch.randint(5, (self.frames, 5), generator=generator)
        return map(TokenBatch, tokens.to(self.network.gain.device).split(BATCH_SIZE))

    def iterate_validation_batches(self):
        return self.iterate_batches(100)

    def compute_loss(self, batch, is_training):
        assert self.network.training == is_training
        loss = (self.network(batch.tokens) - batch.tokens[:, -1]).square().sum()
        if is_training:
            loss.backward()
        return {"frames": batch.size, "loss": loss.detach()}


def make_trainer(step, config, schedule=None, device="auto"):
    compute = DeviceContext.from_config(ComputeConfig(device, "fp32"))
    network = StockNetwork().to(compute.device)
    optimisers = make_optimisers(config, network, BATCH_SIZE, compute)
    return Trainer(step, "train", network, optimisers, schedule or Schedule(2), compute)


def train_network(directory, config, schedule=None, device="auto", open_context=open_step):
    with open_context(StepSpec("train", directory, [])) as step:
        trainer = make_trainer(step, config, schedule, device)
        trainer.fit_task(RegressionTask(trainer.module), is_pretrained=True)
        rank = distributed.get_rank()
    return trainer.module, rank


if __name__ == "__main__":
    root = Path(sys.argv[1])
    module, rank = train_network(
        root / "ranks", CLIPPED_SGD, open_context=distributed.open_shared_step
    )
    torch.save(module.state_dict(), root / f"rank{rank}.pt")
