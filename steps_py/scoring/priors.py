"""Tunes the scale of the log priors on dev, jointly with the scoring weights."""

import dataclasses
from collections import Counter
from pathlib import Path

import numpy as np

from steps_py.core.progress import log_message
from steps_py.data.front_end import inherit_front_end
from steps_py.kaldi.lattice import Lattice, read_lattices
from steps_py.kaldi.transitions import TransitionModel
from steps_py.models.model import Model, load_acoustic_model, save_model
from steps_py.records.step import Step
from steps_py.scoring.config import PriorConfig, ScoreConfig
from steps_py.scoring.hypotheses import Detokeniser
from steps_py.scoring.layout import ScoringWeights
from steps_py.scoring.references import References


class PriorRescaler:
    """Recomputes the acoustic costs of a lattice of `model` for another prior scale."""

    def __init__(self, model: Model, model_dir: Path) -> None:
        pdfs, self._decoding = (
            TransitionModel.from_file(model_dir / "final.mdl").pdfs,
            model.decoding,
        )
        self._log_priors_by_transition_id = (
            self._decoding.lattice_scale * model.compute_log_priors().numpy()[pdfs]
        )

    def __call__(self, lattice: Lattice, scale: float) -> Lattice:
        cost_change = (scale - self._decoding.prior_scale) * lattice.sum_per_arc(
            self._log_priors_by_transition_id[lattice.ids]
        )
        return lattice._replace(
            acoustic_costs=(lattice.acoustic_costs + cost_change).astype(np.float32)
        )


def tune_priors(
    step: Step,
    config: PriorConfig,
    scoring: ScoreConfig,
    data_dir: Path,
    graph_dir: Path,
    model_dir: Path,
    decode_dir: Path,
    trust_model_code: bool = False,
) -> None:
    """Save a copy of `model_dir` with the prior scale of the fewest errors in `decode_dir`."""
    model = load_acoustic_model(model_dir, trust_model_code=trust_model_code)
    references = References(data_dir, graph_dir, scoring.word_map)
    detokeniser, decoding = Detokeniser(graph_dir, references.vocabulary), model.decoding
    grid = scoring.build_grid()
    rescale = PriorRescaler(model, model_dir)
    errors: Counter[tuple[float, ScoringWeights]] = Counter()
    for utterance, lattice in read_lattices(decode_dir):
        for scale in config.prior_scales or [decoding.prior_scale]:
            rescaled = rescale(lattice, scale)
            for weights in grid:
                words = detokeniser.find_best_words(utterance, rescaled, weights)
                errors[scale, weights] += references.count_errors(utterance, words).total
    best = min(errors, key=lambda key: (errors[key], abs(key[0] - decoding.prior_scale)))
    log_message(
        f"{step.directory}: a prior scale of {best[0]:g} gives the fewest errors, {errors[best]}"
    )
    model.decoding = dataclasses.replace(decoding, prior_scale=best[0])
    save_model(step, model, model_dir)
    inherit_front_end(step, model_dir)
