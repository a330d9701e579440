"""Frame-level training of a network on alignments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.criteria.frame_loss import compute_cross_entropy
from steps_py.data.datadir import DataDir
from steps_py.data.front_end import inherit_front_end
from steps_py.kaldi.alignments import check_same_tree, read_alignments
from steps_py.kaldi.transitions import TransitionModel
from steps_py.kernels.device import DeviceContext
from steps_py.kernels.linear import backpropagate_gradients
from steps_py.models.config import InputConfig, NetworkConfig
from steps_py.models.inputs import FeaturePipeline, IvectorTable
from steps_py.models.model import Model, save_model
from steps_py.models.network import Network
from steps_py.records.step import Step
from steps_py.train import initialisation
from steps_py.train.array_store import DiskArrayStore, open_array_stores
from steps_py.train.augmentation import Augmentation
from steps_py.train.chunk_augmentation import make_augmentation
from steps_py.train.chunks import SequenceSampler
from steps_py.train.config import AugmentationConfig, BatchConfig, OptimiserConfig, ScheduleConfig
from steps_py.train.convergence import BASELINE_LOSS
from steps_py.train.dataset import Dataset, FrameBatch, Labels
from steps_py.train.optimisers import Optimiser, make_optimisers
from steps_py.train.schedules import make_schedule
from steps_py.train.task import Metrics
from steps_py.train.trainer import Trainer

EVALUATION_FRAMES = 2048
_SAMPLE_FRAMES = 32768
_PSEUDO_COUNT = 0.5
"""Keeps the prior of a pdf that training never saw above zero."""


TeacherFunction = Callable[[FrameBatch, Augmentation | None], Tensor]
"""Returns a distillation term, which is added to the gradient at a batch's logits."""


@dataclass
class CrossEntropyTask:
    network: Network
    training: Dataset
    validation: Dataset | None
    batching: BatchConfig
    augmentation: Augmentation
    device: torch.device
    teacher: TeacherFunction | None = field(default=None, kw_only=True)
    has_softmax: ClassVar[bool] = True
    """Whether the outputs are one distribution."""

    @property
    def frames(self) -> int:
        return self.training.frames

    def iterate_batches(self, epoch: int) -> Iterator[FrameBatch]:
        if self.network.is_framewise:
            return self.training.iterate_shuffled(self.batching, epoch, self.device)
        rng = np.random.default_rng([self.batching.seed, epoch])
        return self._iterate_sequences(self.training, rng)

    def iterate_validation_batches(self) -> Iterator[FrameBatch] | None:
        if self.validation is None:
            return None
        if self.network.is_framewise:
            return self.validation.iterate_in_order(EVALUATION_FRAMES, self.device)
        return self._iterate_sequences(self.validation, None)

    def _iterate_sequences(
        self, data: Dataset, rng: np.random.Generator | None
    ) -> Iterator[FrameBatch]:
        is_unbounded = self.network.context is None
        sampler = SequenceSampler(
            self.batching, 1, self.augmentation.config.stretch, rng, is_unbounded
        )
        return data.iterate_sequences(sampler, self.device)

    def compute_loss(self, batch: FrameBatch, is_training: bool) -> Metrics:
        augmentation = self._make_augmentation(batch) if is_training else None
        distillation_gradient = (
            self.teacher(batch, augmentation) if self.teacher and is_training else None
        )
        logits = self.network(batch.frames, augmentation)
        metrics, gradient = self.evaluate_criterion(logits, batch.labels, is_training)
        if distillation_gradient is not None:
            gradient += distillation_gradient
        if is_training:
            backpropagate_gradients((logits, gradient))
        else:
            metrics[BASELINE_LOSS] = self.compute_baseline_loss(logits, batch.labels)
        return {"frames": len(batch.frames), **metrics}

    def compute_baseline_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the summed loss of the mean of `logits` over the batch."""
        return -logits.mean(0).float().log_softmax(0)[labels].sum()

    def _make_augmentation(self, batch: FrameBatch) -> Augmentation:
        return make_augmentation(self.network, self.augmentation, batch.frames)

    @torch.no_grad()
    def sample_layer_inputs(self, depth: int) -> Tensor:
        """Return a sample of the inputs of the layer at `depth`, with augmentation and dropout."""
        batches = islice(
            self.iterate_batches(0), -(-_SAMPLE_FRAMES // self.batching.minibatch_size)
        )
        hidden = self.network.compute_hidden
        return torch.cat(
            [hidden(batch.frames, self._make_augmentation(batch), depth) for batch in batches]
        )

    def evaluate_criterion(
        self, logits: Tensor, labels: Tensor, is_training: bool
    ) -> tuple[Metrics, Tensor]:
        loss, gradient = compute_cross_entropy(logits, labels)
        accuracy = {} if is_training else {"accuracy": (logits.argmax(1) == labels).sum()}
        return {"loss": loss, **accuracy}, gradient


PruningFunction = Callable[[CrossEntropyTask, float, DeviceContext], Optimiser]
"""The type of `methods.pruning.start_sparse_training`, which implements --sparsity."""


@dataclass(frozen=True)
class TrainSettings:
    inputs: InputConfig
    shape: NetworkConfig
    augmentation: AugmentationConfig
    batching: BatchConfig
    optimiser: OptimiserConfig
    schedule: ScheduleConfig
    trust_model_code: bool = False


def train_on_alignments(
    step: Step,
    settings: TrainSettings,
    compute: DeviceContext,
    ivectors: IvectorTable,
    training: tuple[DataDir, Path],
    validation: tuple[DataDir, Path],
    prune: PruningFunction,
) -> None:
    """Train and save a model. `training` and `validation` are data and alignment directories."""
    with open_labelled_sets(step, settings, ivectors, training, validation) as (
        pipeline,
        network,
        datasets,
    ):
        pdfs = TransitionModel.from_file(training[1] / "final.mdl").num_pdfs
        network = fit_network(step, settings, compute, network, datasets, pdfs, prune)
        counts = np.full(pdfs, _PSEUDO_COUNT)
        for name in datasets[0].lengths:
            counts += np.bincount(datasets[0].store.get_arrays(name)[1], minlength=pdfs)
    model = Model(network, pipeline, counts.astype(np.float32), criterion="cross-entropy")
    save_model(step, model, training[1])
    inherit_front_end(step, training[0].path)
    if settings.shape.sparsity:
        step.metadata["parameters"] = sum(
            int(parameter.count_nonzero()) for parameter in network.parameters()
        )


@contextmanager
def open_labelled_sets(
    step: Step,
    settings: TrainSettings,
    ivectors: IvectorTable,
    training: tuple[DataDir, Path],
    validation: tuple[DataDir, Path],
    kind: Literal["pdfs", "phones"] = "pdfs",
) -> Iterator[tuple[FeaturePipeline, Network | None, tuple[Dataset, Dataset]]]:
    """Yield the feature pipeline, any initial network, and the training and validation sets."""
    shape, ali_dir = settings.shape, training[1]
    check_same_tree(ali_dir, validation[1])
    if shape.nnet_init and kind == "pdfs":
        check_same_tree(
            shape.nnet_init if shape.nnet_init.is_dir() else shape.nnet_init.parent, ali_dir
        )
    pipeline, network = initialisation.load_initial_network(
        settings.inputs,
        shape.dbn or shape.nnet_init,
        backbone=shape.backbone,
        trust_model_code=settings.trust_model_code,
    )
    with open_array_stores(step.scratch_directory) as open_store:
        labels = {
            directory: read_frame_labels(directory, open_store(f"labels{index}"), kind)
            for index, directory in enumerate(dict.fromkeys([ali_dir, validation[1]]))
        }
        datasets = (
            Dataset(open_store("training"), ivectors),
            Dataset(open_store("held_out"), ivectors),
        )
        datasets[0].add_data_directory(
            training[0], pipeline, network.input_dims if network else None, labels[ali_dir]
        )
        datasets[1].add_data_directory(
            validation[0], pipeline, datasets[0].input_dims, labels[validation[1]]
        )
        yield pipeline, network, datasets


def read_frame_labels(
    ali_dir: Path, store: DiskArrayStore, kind: Literal["pdfs", "phones"] = "pdfs"
) -> Labels:
    table = getattr(TransitionModel.from_file(ali_dir / "final.mdl"), kind)
    for name, ids in read_alignments(ali_dir):
        store.put_arrays(name, [table[ids]])
    return Labels(store, ali_dir)


def fit_network(
    step: Step,
    settings: TrainSettings,
    compute: DeviceContext,
    network: Network | None,
    datasets: tuple[Dataset, Dataset],
    pdfs: int,
    prune: PruningFunction | None = None,
    make_task: Callable[..., CrossEntropyTask] = CrossEntropyTask,
) -> Network:
    """Complete `network`, or create one, and train it. `datasets` are for training and validation.

    `prune` is required if `settings.shape.sparsity` is set.
    """
    torch.manual_seed(settings.batching.seed)
    network = network or initialisation.make_input_network(settings.inputs, datasets[0])
    if settings.shape.nnet_init is None:
        initialisation.add_layers(network, settings.shape, pdfs, settings.shape.bn_dim)
    elif network.out_features != pdfs:
        raise SenoneError(
            f"{settings.shape.nnet_init} has {network.out_features} outputs, but the alignments' "
            f"tree has {pdfs} pdfs"
        )
    network.to(compute.device).train().set_dropout(settings.augmentation.dropout)
    batching = settings.batching
    if network.is_plain and not settings.shape.sparsity:
        weights = [layer.weight.numel() for layer in network.layers]
        compute = compute.choose_training_precision(
            weights, datasets[0].frames, batching.minibatch_size
        )
    log_message(f"{step.directory}: {network.parameter_count:,} parameters, {compute}")
    task = make_task(
        network, *datasets, batching, Augmentation(settings.augmentation), compute.device
    )
    optimisers = make_optimisers(settings.optimiser, network, batching.minibatch_size, compute)
    if sparsity := settings.shape.sparsity:
        assert prune is not None
        optimisers.append(prune(task, sparsity, compute))
    trainer = Trainer(step, "train", network, optimisers, make_schedule(settings.schedule), compute)
    trainer.fit_task(task, is_pretrained=settings.shape.nnet_init is not None)
    return network
