"""One MMI criterion for the network's weights, the transition probabilities and the LM scores."""

import dataclasses
import shutil
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.progress import log_message
from steps_py.criteria.lattice import reference
from steps_py.criteria.lattice.config import JointConfig
from steps_py.criteria.lattice.data import LatticeData, SequenceInputs, open_lattice_data
from steps_py.criteria.lattice.graph_scores import LmScores, TransitionScores
from steps_py.criteria.lattice.objectives import Criterion
from steps_py.criteria.lattice.task import Batch, LatticeTask
from steps_py.criteria.lattice.train import SequenceSettings, make_task, save_trained_model
from steps_py.data.datadir import DataDir
from steps_py.kaldi.best_path import find_best_arcs
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.kaldi.execution.process import run_pipelines
from steps_py.kaldi.lattice import Lattice
from steps_py.kaldi.objects import Doubles, Ints, Longs
from steps_py.kaldi.transitions import TransitionModel, write_with_log_probs
from steps_py.kernels.device import DeviceContext
from steps_py.lang.langdir import LangDir, compile_fst
from steps_py.models.checksums import update_checksums
from steps_py.models.inputs import IvectorTable
from steps_py.records.step import Step
from steps_py.train.array_store import DiskArrayStore
from steps_py.train.optimisers import make_score_optimiser
from steps_py.train.task import Metrics
from steps_py.train.trainer import Trainer

_COST_TOLERANCE = 1.0


@dataclass
class JointCriterion:
    """Wraps MMI for the utterances of one batch, and accumulates the graph scores' gradients.

    Graph scores are used only by the forward-backward over arcs, so they stay on the CPU.
    """

    mmi: Criterion
    id_offsets: Doubles
    feature_offsets: Doubles
    """What is added to the graph score of each transition-id, and of each LM feature."""

    def __post_init__(self) -> None:
        self.id_gradients = np.zeros_like(self.id_offsets)
        self.feature_gradients = np.zeros_like(self.feature_offsets)

    def __call__(
        self,
        log_likelihoods: Tensor,
        lattice: Lattice,
        features: Ints,
        path: Longs,
        gradient: Tensor,
    ) -> Metrics:
        """Fill `gradient`. `path` holds the reference's arcs, and `features` each arc's feature."""
        lmwt = self.mmi.config.lmwt
        offsets = lattice.sum_per_arc(self.id_offsets[lattice.ids]) + self.feature_offsets[features]
        lattice = lattice._replace(graph_costs=lattice.graph_costs - offsets)
        alignment = lattice.select_arcs(path).ids
        metrics, arc_gradients = self.mmi(log_likelihoods, alignment, lattice, gradient)
        arc_gradients[path] -= 1
        arc_gradients *= lmwt
        id_gradients = np.repeat(arc_gradients, np.diff(lattice.id_starts))
        np.add.at(self.id_gradients, lattice.ids, id_gradients)
        np.add.at(self.feature_gradients, features, arc_gradients)
        return metrics | {"loss": metrics["loss"] + lmwt * float(lattice.graph_costs[path].sum())}


@dataclass
class JointTask(LatticeTask):
    joint: JointConfig
    transitions: TransitionScores
    lm: LmScores
    references: DiskArrayStore
    _batch_criterion: JointCriterion = field(init=False)

    def compute_loss(self, batch: Batch, is_training: bool) -> Metrics:
        id_offsets, feature_offsets = self.transitions(), self.lm()
        self._batch_criterion = criterion = JointCriterion(
            self.criterion, id_offsets.detach().numpy(), feature_offsets.detach().numpy()
        )
        metrics = super().compute_loss(batch, is_training)
        for module, offsets, gradient, l2_weight in (
            (self.transitions, id_offsets, criterion.id_gradients, self.joint.transition_penalty),
            (self.lm, feature_offsets, criterion.feature_gradients, self.joint.lm_penalty),
        ):
            if is_training and offsets.requires_grad:
                squared_norm = sum(parameter.square().sum() for parameter in module.parameters())
                penalty = l2_weight / 2 * squared_norm * metrics["frames"] / self.frames
                (offsets @ torch.from_numpy(gradient) + penalty).backward()
        return metrics

    def compute_utterance_loss(
        self,
        utterance: str,
        criterion: Criterion,
        log_likelihoods: Tensor,
        alignment: Ints,
        lattice: Lattice,
        gradient: Tensor,
    ) -> Metrics:
        features, path = self.references.get_arrays(utterance)
        self._batch_criterion.mmi = criterion
        return self._batch_criterion(log_likelihoods, lattice, features, path, gradient)


def train_jointly(
    step: Step,
    config: JointConfig,
    settings: SequenceSettings,
    compute: DeviceContext,
    ivectors: IvectorTable,
    inputs: SequenceInputs,
) -> None:
    require_files(inputs.lang, "the lang directory of the lattices' graph", "G.fst")
    lang, loop = LangDir(inputs.lang), settings.loop
    texts = lang.read_word_ids(DataDir(inputs.data, "text"))
    lm = LmScores.from_transcripts(
        lang.vocabulary, texts.values(), config.bigram_words, config.min_count
    )
    texts |= lang.read_word_ids(DataDir(loop.data_cv, "text")) if loop.data_cv else {}
    with open_lattice_data(step, inputs, loop.data_cv, ivectors) as data:
        model, hmm = data.model, TransitionModel.from_file(inputs.model / "final.mdl")
        transitions = TransitionScores(hmm, model.decoding.self_loop_scale)
        references = _add_references(step, inputs, lang, data, texts, transitions, lm)
        lattice_task = make_task(step, settings, compute, lang, data)
        transitions.requires_grad_("transitions" in config.learn)
        lm.offsets.requires_grad_("lm" in config.learn)
        lm.pairs.requires_grad_("lm" in config.learn and lm.with_history)
        module = nn.ModuleList([model.network, transitions, lm])
        for name, epochs in _get_phase_epochs(config, loop.num_iters).items():
            model.network.requires_grad_(name == "train" and "weights" in config.learn)
            task = JointTask(
                **vars(lattice_task),
                joint=config,
                transitions=transitions,
                lm=lm,
                references=references,
            )
            if name == "frozen" and config.frozen_acwt:
                frozen_config = dataclasses.replace(settings.criterion, acwt=config.frozen_acwt)
                task.criterion = dataclasses.replace(task.criterion, config=frozen_config)
            optimisers = [
                *settings.make_optimisers(data, compute),
                make_score_optimiser(transitions.parameters(), config.transition_step_size),
                make_score_optimiser(lm.parameters(), config.lm_step_size),
            ]
            trainer = Trainer(
                step, name, module, optimisers, settings.make_schedule(epochs), compute
            )
            trainer.fit_task(task, is_pretrained=True)
        if "weights" not in config.learn:
            loop = dataclasses.replace(loop, priors="keep")
        model.criterion = "joint-mmi"
        save_trained_model(step, loop, compute, data, inputs)
    write_with_log_probs(
        step.staging_directory / "final.mdl", transitions.compute_log_probs().detach().numpy()
    )
    update_checksums(step.staging_directory)
    _write_lang(step, lang, lm)


def _get_phase_epochs(config: JointConfig, epochs: int) -> dict[str, int]:
    has_frozen_phase = config.frozen_iters and set(config.learn) - {"weights"}
    return ({"frozen": config.frozen_iters} if has_frozen_phase else {}) | {"train": epochs}


def _add_references(
    step: Step,
    inputs: SequenceInputs,
    lang: LangDir,
    data: LatticeData,
    texts: dict[str, list[int]],
    transitions: TransitionScores,
    lm: LmScores,
) -> DiskArrayStore:
    """Add the reference to each lattice, and return a store of its LM features and that path."""
    costs = reference.compute_word_costs(step, lang, texts, inputs.alignments)
    id_costs, references = transitions.get_initial_costs(), data.open_store("references")
    alignment_stores = {
        name: dataset.store for dataset in data.datasets for name in dataset.lengths
    }
    if missing := alignment_stores.keys() - texts.keys():
        raise SenoneError(f"{inputs.data / 'text'} has no transcript for {min(missing)}")
    cost_errors, inserted_count = [], 0
    for name, store in alignment_stores.items():
        lattice, words = data.get_lattice(name), texts[name]
        if (path := reference.find_word_path(lattice, words)) is None:
            ids = store.get_arrays(name)[1]
            # A transcript that G forbids still trains the network, at the best path's cost.
            cost = (
                costs[name] + id_costs[ids].sum()
                if name in costs
                else _compute_best_path_cost(lattice)
            )
            lattice, inserted_count = (
                reference.add_reference_path(lattice, words, ids, cost),
                inserted_count + 1,
            )
        elif name in costs:
            reference_path = lattice.select_arcs(path)
            cost_errors.append(
                reference_path.graph_costs.sum() - costs[name] - id_costs[reference_path.ids].sum()
            )
        lattice, features = lm.label_arcs(lattice)
        data.lattices.put_arrays(name, lattice)
        references.put_arrays(
            name, [features, np.asarray(reference.find_word_path(lattice, words))]
        )
    if cost_errors and np.median(np.abs(cost_errors)) > _COST_TOLERANCE:
        raise SenoneError(
            f"the lattices of {inputs.lattices} were not scored by {lang.path / 'G.fst'}, so "
            "scores learned on them would not match it; give make-denlats the decoding --graph"
        )
    log_message(
        f"{step.directory}: the reference was added to {inserted_count} of "
        f"{len(alignment_stores)} lattices"
    )
    return references


def _compute_best_path_cost(lattice: Lattice) -> float:
    return float(lattice.graph_costs[find_best_arcs(lattice, 10, 0)].sum())


def _write_lang(step: Step, lang: LangDir, lm: LmScores) -> None:
    output_directory, changes = (
        step.staging_directory / "lang",
        step.scratch_directory / "changes.fst",
    )
    ignored = shutil.ignore_patterns(".*", "log", "tmp", "G.fst")
    shutil.copytree(lang.path, output_directory, ignore=ignored, copy_function=shutil.copyfile)
    compile_fst(step, lm.format_acceptor(lang.vocabulary), changes, "ilabel")
    composed = make_command("fstcompose", lang.path / "G.fst", changes)
    run_pipelines(
        (composed | make_command("fstarcsort", "--sort_type=ilabel")).redirect_to(
            output_directory / "G.fst"
        )
    )
