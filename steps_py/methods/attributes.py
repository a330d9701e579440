"""Detectors of articulatory attributes: one network, with a sigmoid output for each."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_numbered_lines, write_lines
from steps_py.criteria.cross_entropy import (
    EVALUATION_FRAMES,
    CrossEntropyTask,
    TrainSettings,
    fit_network,
    open_labelled_sets,
)
from steps_py.data.datadir import DataDir
from steps_py.data.front_end import inherit_front_end
from steps_py.kernels.device import DeviceContext
from steps_py.lang.langdir import read_symbols
from steps_py.lang.phones import get_base_phone
from steps_py.methods.pruning import start_sparse_training
from steps_py.models.inputs import IvectorTable
from steps_py.models.model import Model, save_model
from steps_py.models.network import Network
from steps_py.records.record import SUMMARY
from steps_py.records.step import Step
from steps_py.train.dataset import Dataset
from steps_py.train.task import Metrics


def read_attributes(path: Path, phones_txt: Path) -> tuple[list[str], Tensor]:
    """Return the attribute names in `path`, and binary targets of shape (phone ids, names)."""
    table: dict[str, set[str]] = {}
    for number, line in read_numbered_lines(path):
        phone, *attributes = line.split(" #")[0].split()
        if phone[0] != "#" and table.setdefault(phone, set(attributes)) != set(attributes):
            raise SenoneError(f"{path}, line {number}: {phone} is listed twice")
    # Case matters only where the table makes it matter, as in SAMPA.
    spelling = {name.casefold(): name for name in table}
    phones = {
        number: base
        if (base := get_base_phone(name)) in table
        else spelling.get(base.casefold(), base)
        for name, number in read_symbols(phones_txt).items()
        if number and not name.startswith("#")
    }
    if missing := sorted(set(phones.values()) - table.keys()):
        raise SenoneError(
            f"{path} has no line for these phones of {phones_txt}: {' '.join(missing)}"
        )
    names = sorted(set().union(*(table[phone] for phone in phones.values())))
    targets = torch.zeros(max(phones) + 1, len(names))
    for number, phone in phones.items():
        targets[number] = torch.tensor([name in table[phone] for name in names])
    return names, targets


@dataclass
class AttributeDetectionTask(CrossEntropyTask):
    """The task of the attribute detectors. Its labels are phone ids."""

    targets: Tensor
    has_softmax = False

    def evaluate_criterion(
        self, logits: Tensor, labels: Tensor, is_training: bool
    ) -> tuple[Metrics, Tensor]:
        scores, targets = logits.detach().float(), self.targets[labels]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            scores, targets, reduction="sum"
        )
        return {"loss": loss}, scores.sigmoid().sub_(targets)

    def compute_baseline_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        metrics, _ = self.evaluate_criterion(
            logits.mean(0).expand_as(logits), labels, is_training=False
        )
        return torch.as_tensor(metrics["loss"])


def train_detectors(
    step: Step,
    table: Path,
    settings: TrainSettings,
    compute: DeviceContext,
    ivectors: IvectorTable,
    training: tuple[DataDir, Path],
    validation: tuple[DataDir, Path],
) -> None:
    names, targets = read_attributes(table, training[1] / "phones.txt")
    targets = targets.to(compute.device)
    with open_labelled_sets(
        step, settings, ivectors, training, validation, "phones"
    ) as labelled_sets:
        pipeline, network, datasets = labelled_sets
        task = partial(AttributeDetectionTask, targets=targets)
        network = fit_network(
            step, settings, compute, network, datasets, len(names), start_sparse_training, task
        )
        accuracies, present = _compute_detection_rates(network, datasets[1], targets, compute)
    lines = [
        f"{name:14}{100 * accuracy:9.1f}{100 * max(frequency, 1 - frequency):10.1f}"
        for name, accuracy, frequency in zip(names, accuracies, present, strict=True)
    ]
    title = f"Attribute detectors: percent of the frames of {validation[0].path} that are right"
    write_lines(
        step.staging_directory / SUMMARY, [title, "", f"{'attribute':15}detector  majority", *lines]
    )
    write_lines(step.staging_directory / "attributes.txt", names)
    save_model(
        step, Model(network, pipeline, attribute_names=names, criterion="binary-cross-entropy")
    )
    inherit_front_end(step, training[0].path)


@torch.no_grad()
def _compute_detection_rates(
    network: Network, data: Dataset, targets: Tensor, compute: DeviceContext
) -> np.ndarray:
    """Return shape (2, attributes): the frame accuracy, and the fraction of positive frames."""
    counts = torch.zeros(2, targets.shape[1], dtype=torch.float64, device=compute.device)
    with compute.enable_autocast():
        for frames, phones in data.iterate_in_order(EVALUATION_FRAMES, compute.device):
            present = targets[phones] > 0
            counts += torch.stack([(network(frames) > 0) == present, present]).sum(1)
    return (counts / data.frames).cpu().numpy()
