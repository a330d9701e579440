"""Sequence training of a network on fixed alignments and denominator lattices."""

from dataclasses import dataclass

import numpy as np
import torch

from steps_py.core.progress import log_message
from steps_py.criteria.lattice.config import MmiConfig, MpeConfig, SequenceConfig
from steps_py.criteria.lattice.data import LatticeData, SequenceInputs, open_lattice_data
from steps_py.criteria.lattice.objectives import Criterion, Mmi, Mpe
from steps_py.criteria.lattice.task import LatticeTask
from steps_py.data.front_end import inherit_front_end
from steps_py.kaldi.nnet1 import write_nnet1
from steps_py.kaldi.objects import Floats
from steps_py.kernels.device import DeviceContext
from steps_py.lang.langdir import LangDir
from steps_py.models.inputs import IvectorTable
from steps_py.models.model import is_nnet1_compatible, save_model
from steps_py.models.network import Network
from steps_py.models.nnet1 import make_layer_components
from steps_py.models.scores import iterate_outputs
from steps_py.records.step import Step
from steps_py.train import distributed
from steps_py.train.augmentation import Augmentation
from steps_py.train.config import AugmentationConfig, OptimiserConfig
from steps_py.train.dataset import Dataset
from steps_py.train.optimisers import Optimiser, make_optimisers
from steps_py.train.schedules import Linear, Schedule
from steps_py.train.trainer import Trainer

_PRIOR_FRAMES = 1_000_000


@dataclass(frozen=True)
class SequenceSettings:
    criterion: MmiConfig | MpeConfig
    loop: SequenceConfig
    optimiser: OptimiserConfig
    augmentation: AugmentationConfig

    def make_schedule(self, epochs: int) -> Schedule:
        if self.loop.schedule == "linear":
            return Linear(epochs, decay_epochs=epochs)
        return Schedule(epochs, self.loop.halving_factor)

    def make_optimisers(self, data: LatticeData, compute: DeviceContext) -> list[Optimiser]:
        mean_length = data.training.frames / len(data.training.lengths)
        frames = max(self.loop.update_frames, mean_length)
        return make_optimisers(self.optimiser, data.model.network, frames, compute)


def train_sequence(
    step: Step,
    settings: SequenceSettings,
    compute: DeviceContext,
    ivectors: IvectorTable,
    inputs: SequenceInputs,
) -> None:
    lang, epochs = LangDir(inputs.lang), settings.loop.num_iters
    with open_lattice_data(step, inputs, settings.loop.data_cv, ivectors) as data:
        task, network = make_task(step, settings, compute, lang, data), data.model.network

        def save_epoch_model(epoch: int) -> None:
            """Write `epoch`.nnet, which nnet1's recipes decode with."""
            if is_nnet1_compatible(data.model):
                write_nnet1(
                    step.checkpoint_directory / f"{epoch}.nnet",
                    make_layer_components(network.layers),
                )

        optimisers, schedule = (
            settings.make_optimisers(data, compute),
            settings.make_schedule(epochs),
        )
        trainer = Trainer(step, "train", network, optimisers, schedule, compute)
        trainer.fit_task(task, save_epoch_model, is_pretrained=True)
        step.copy_files(
            step.checkpoint_directory, *(f"{epoch + 1}.nnet" for epoch in range(epochs))
        )
        if isinstance(settings.criterion, MmiConfig):
            data.model.criterion = "mmi"
        else:
            data.model.criterion = "smbr" if settings.criterion.do_smbr else "mpe"
        save_trained_model(step, settings.loop, compute, data, inputs)


def make_task(
    step: Step, settings: SequenceSettings, compute: DeviceContext, lang: LangDir, data: LatticeData
) -> LatticeTask:
    model, config = data.model, settings.criterion
    model.network.to(compute.device).set_dropout(settings.augmentation.dropout)
    torch.manual_seed(settings.loop.seed)
    log_message(f"{step.directory}: {data.training.frames:,} frames, {compute}")
    if distributed.get_world_size() > 1 and not settings.loop.update_frames:
        log_message(
            "Each update is one utterance, which only one rank processes; raise --update-frames"
        )
    silence = list(map(int, lang.silence.split(":")))
    criterion: Criterion
    if isinstance(config, MmiConfig):
        criterion = Mmi(config, data.transitions, silence)
    else:
        criterion = Mpe(config, data.transitions, config.silence_phones or silence)
    log_priors = (model.decoding.prior_scale * model.compute_log_priors()).to(compute.device)
    return LatticeTask(
        data, criterion, settings.loop, Augmentation(settings.augmentation), log_priors
    )


def save_trained_model(
    step: Step,
    loop: SequenceConfig,
    compute: DeviceContext,
    data: LatticeData,
    inputs: SequenceInputs,
) -> None:
    if loop.priors == "posteriors":
        data.model.counts = _compute_posterior_counts(data.model.network, data.training, compute)
    save_model(step, data.model, inputs.model)
    inherit_front_end(step, inputs.data)


@torch.no_grad()
def _compute_posterior_counts(network: Network, data: Dataset, compute: DeviceContext) -> Floats:
    """Return summed posteriors: after sequence training they differ from the aligned counts."""
    counts = torch.full((network.out_features,), 0.5, dtype=torch.float64, device=compute.device)
    sample = next(data.iterate_groups(_PRIOR_FRAMES, np.random.default_rng(0)))
    with compute.enable_autocast():
        for name in sample:
            for chunk in iterate_outputs(
                network, data.load_utterances([name], compute.device).frames
            ):
                counts += chunk.softmax(1, dtype=torch.float32).sum(0)
    return counts.float().cpu().numpy()
