"""Trains a network under the CRF (LF-MMI) criterion, from alignments by any model."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.text import write_lines
from steps_py.criteria.crf.config import CrfConfig
from steps_py.criteria.crf.task import CRF_PDF, Crf, CrfTask
from steps_py.criteria.crf.units import PhoneClasses, Units
from steps_py.data.datadir import DataDir
from steps_py.data.front_end import inherit_front_end
from steps_py.kaldi.alignments import check_same_phones, read_alignments, read_phone_segments
from steps_py.kaldi.objects import Ints
from steps_py.kaldi.transitions import TransitionModel
from steps_py.kernels.device import DeviceContext
from steps_py.lang.graph import write_phone_scores
from steps_py.lang.langdir import LangDir
from steps_py.models.config import InputConfig, LayersConfig
from steps_py.models.inputs import IvectorTable
from steps_py.models.layout import DecodingScales
from steps_py.models.model import Model, save_model
from steps_py.models.network import Network
from steps_py.records.step import Step
from steps_py.train import initialisation
from steps_py.train.array_store import open_array_stores
from steps_py.train.augmentation import Augmentation
from steps_py.train.config import AugmentationConfig, BatchConfig, OptimiserConfig
from steps_py.train.dataset import Dataset, Labels
from steps_py.train.optimisers import make_optimisers, make_score_optimiser
from steps_py.train.schedules import Linear
from steps_py.train.trainer import Trainer

_SCORE_LEARNING_RATE = 0.001

TopRbmFunction = Callable[[Step, DeviceContext, Network, Dataset, int, int, int, int], None]
"""The type of `methods.rbm_stack.add_top_rbm`, which implements --top-rbm-iters."""


@dataclass(frozen=True)
class CrfSettings:
    crf: CrfConfig
    inputs: InputConfig
    shape: LayersConfig
    augmentation: AugmentationConfig
    batching: BatchConfig
    optimiser: OptimiserConfig
    trust_model_code: bool = False


def train_crf(
    step: Step,
    settings: CrfSettings,
    compute: DeviceContext,
    ivectors: IvectorTable,
    data: DataDir,
    lang: LangDir,
    ali_dir: Path,
    add_top_rbm: TopRbmFunction,
) -> None:
    check_same_phones(lang.path, ali_dir)
    pipeline, network = initialisation.load_initial_network(
        settings.inputs,
        settings.shape.dbn,
        settings.crf.frame_subsampling,
        backbone=settings.shape.backbone,
        trust_model_code=settings.trust_model_code,
    )
    transitions = TransitionModel.from_file(ali_dir / "final.mdl")
    with open_array_stores(step.scratch_directory) as open_store:
        labels = Labels(open_store("labels"), ali_dir)
        units = _make_units_and_labels(
            settings.crf, PhoneClasses.from_lang(lang), transitions, data, labels
        )
        training, validation = Dataset(open_store("training"), ivectors), None
        training.add_data_directory(data, pipeline, network.input_dims if network else None, labels)
        if settings.crf.data_cv:
            validation = Dataset(open_store("held_out"), ivectors)
            validation.add_data_directory(
                DataDir(settings.crf.data_cv), pipeline, training.input_dims, labels
            )
        datasets = training, validation
        crf = fit_crf(
            step, settings, compute, network, datasets, units, transitions.num_pdfs, add_top_rbm
        )
    _write_hmm(step, crf, units, lang)
    decoding = DecodingScales(1.0, 0.0, settings.crf.frame_subsampling, 1.0, 10.0)
    counts = units.compute_pdf_counts().astype(np.float32)
    save_model(step, Model(crf.network, pipeline, counts, decoding, criterion="lf-mmi"))
    inherit_front_end(step, data.path)


def fit_crf(
    step: Step,
    settings: CrfSettings,
    compute: DeviceContext,
    network: Network | None,
    datasets: tuple[Dataset, Dataset | None],
    units: Units,
    aligned_pdf_count: int,
    add_top_rbm: TopRbmFunction,
) -> Crf:
    """Complete `network`, or create one, and train a CRF over it.

    `datasets` are for training and validation, with the labels of `make_frame_labels`.
    """
    config, training = settings.crf, datasets[0]
    torch.manual_seed(settings.batching.seed)
    network = network or initialisation.make_input_network(settings.inputs, training)
    shape, pdf_count = settings.shape, units.pdf_count
    if epochs := config.top_rbm_iters:
        initialisation.add_hidden_layers(network, dataclasses.replace(shape, rectify_dbn=False))
        if not network.is_framewise:
            raise SenoneError(
                "--top-rbm-iters requires a DBN, because an RBM is trained on single frames"
            )
        add_top_rbm(step, compute, network, training, shape.hid_dim, pdf_count, CRF_PDF, epochs)
        if shape.rectify_dbn:
            initialisation.convert_sigmoids_to_relu(network)
    else:
        has_backbone = network.backbone or shape.backbone or shape.get_backbone_descriptions()
        if not (network.layers or shape.hid_layers or has_backbone):
            shape = dataclasses.replace(shape, hid_layers=LayersConfig.hid_layers)
        initialisation.add_layers(network, shape, pdf_count)
    network.check_frame_subsampling(config.frame_subsampling)
    network.set_dropout(settings.augmentation.dropout)
    crf = Crf(network, units, aligned_pdf_count).to(compute.device)
    log_message(
        f"{step.directory}: {network.parameter_count:,} parameters, {pdf_count} pdfs of "
        f"{len(units.graph.units)} phones, {compute}"
    )
    augmentation = Augmentation(settings.augmentation)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        task = CrfTask(crf, units, config, settings.batching, augmentation, *datasets, threads)
        _train_phases(step, settings, compute, task)
    return crf


def _make_units_and_labels(
    config: CrfConfig, classes: PhoneClasses, model: TransitionModel, data: DataDir, labels: Labels
) -> Units:
    """Estimate the units from the alignments of `data`, and fill the store of `labels`."""

    def get_segments(utterance: str) -> tuple[Ints, Ints]:
        _, phones, lengths = labels.store.get_arrays(utterance)
        return phones, lengths

    ali_dir, utterances = labels.source_directory, []
    for (utterance, ids), segments in zip(
        read_alignments(ali_dir), read_phone_segments(ali_dir), strict=True
    ):
        labels.store.put_arrays(utterance, [model.pdfs[ids], *segments])
        utterances.append(utterance)
    # If the alignments are of other data, Dataset.add_data_directory raises the error.
    counted = [utterance for utterance in utterances if utterance in data.utt2spk] or utterances
    units = Units.from_alignments(config, classes, map(get_segments, counted))
    for utterance in utterances:
        pdfs, phones, lengths = labels.store.get_arrays(utterance)
        frame_labels = make_frame_labels(units, config.frame_subsampling, pdfs, phones, lengths)
        labels.store.put_arrays(utterance, [frame_labels])
    return units


def make_frame_labels(
    units: Units, frame_subsampling: int, aligned_pdfs: Ints, phones: Ints, lengths: Ints
) -> Ints:
    """Return an utterance's labels, with the columns ALIGNED_PDF, STARTED_PHONE and CRF_PDF.

    `aligned_pdfs` has one entry per frame, and `phones` and `lengths` one per phone.
    """
    path = units.classes.prepend_history(units.classes.class_of_phone[phones])
    starts = lengths.cumsum() - lengths
    started_phones = np.full(len(aligned_pdfs), -1)
    started_phones[starts] = path[2:]
    is_loop = np.arange(len(aligned_pdfs)) - starts.repeat(lengths) >= frame_subsampling
    crf_pdfs = 2 * units.graph.units[path[1:-1], path[2:]].repeat(lengths) + is_loop
    return np.stack([aligned_pdfs, started_phones, crf_pdfs], 1).astype(np.int32)


def _train_phases(step: Step, settings: CrfSettings, compute: DeviceContext, task: CrfTask) -> None:
    crf, loop = task.crf, settings.crf
    output = [*crf.network.layers[-1].parameters(), crf.shared, *crf.side_output.parameters()]
    for name, epochs in (("frozen", loop.frozen_iters), ("train", loop.num_iters)):
        if not epochs:
            continue
        crf.network.requires_grad_("weights" in loop.learn and name == "train")
        for parameter in output:
            parameter.requires_grad_()
        crf.side_output.requires_grad_(bool(loop.ce_weight))
        crf.transitions.requires_grad_("transitions" in loop.learn)
        crf.bigram.requires_grad_("lm" in loop.learn)
        optimisers = [
            *make_optimisers(
                settings.optimiser, crf.network, settings.batching.minibatch_size, compute, output
            ),
            make_score_optimiser([crf.transitions, crf.bigram], _SCORE_LEARNING_RATE),
        ]
        schedule = Linear(epochs, decay_epochs=epochs, keep_last=True)
        trainer = Trainer(step, name, crf, optimisers, schedule, compute)
        trainer.fit_task(task, is_pretrained=name == "train" and loop.frozen_iters > 0)


@torch.no_grad()
def _write_hmm(step: Step, crf: Crf, units: Units, lang: LangDir) -> None:
    """Fold the shared weights into the network; write final.mdl, the tree and the phone scores."""
    crf.network.layers[-1].weight.copy_(crf.compute_output_weight())
    log_probs = crf.compute_transition_log_probs().double().cpu().numpy()
    write_lines(step.staging_directory / "final.mdl", units.format_transition_model(log_probs))
    write_lines(step.staging_directory / "tree", [units.format_tree()])
    step.copy_files(lang.path, "phones.txt")
    of_phone = units.classes.class_of_phone
    write_phone_scores(step.staging_directory, crf.bigram.cpu().numpy()[np.ix_(of_phone, of_phone)])
