"""Checks that a lang directory's G.fst is the grammar that produced a decode's lattices."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.text import write_lines, write_table
from steps_py.criteria.lattice.reference import compute_word_costs
from steps_py.decode.provenance import (
    find_input_directory,
    get_recorded_digests,
    has_recorded_file,
    load_record,
)
from steps_py.kaldi.archive import read_archive
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.kaldi.execution.pipeline import make_cat_command, make_command
from steps_py.kaldi.execution.process import run_pipelines
from steps_py.kaldi.lattice import Lattice, read_lattice
from steps_py.kaldi.objects import Doubles, load_floats
from steps_py.kaldi.transitions import TransitionModel
from steps_py.lang.graph import PHONE_SCORES
from steps_py.lang.langdir import LangDir
from steps_py.records.record import Record
from steps_py.records.step import Step

_SAMPLED_LATTICES = 50
_PATHS_PER_LATTICE = 10
_COST_TOLERANCE = 0.05


def check_lattice_grammar(
    step: Step, lang: LangDir, decode_dir: Path, utterances: Collection[str]
) -> None:
    """Raise SenoneError unless `lang` produced the lattices of `utterances` in `decode_dir`.

    Compare the recorded digest of the graph's G.fst if there is one, or else the graph costs.
    """
    record = load_record(decode_dir, "decode")
    if load_record(decode_dir, "rescore"):
        cause = "they were rescored already, so name the first-pass decode directory"
    elif record and (graph_record := _load_graph_record(record, decode_dir)):
        if has_recorded_file(graph_record, lang.path / "G.fst"):
            return
        graph_dir = record.get_input_paths(decode_dir)[0]
        source_dir = graph_record.get_input_paths(graph_dir)[0]
        cause = f"{graph_dir} was built from another G.fst, which was in {source_dir}"
    else:
        model_dir = record and find_input_directory(record, decode_dir, "final.mdl")
        model_dir = model_dir or decode_dir.resolve().parent
        if not (model_dir / "final.mdl").exists():
            log_message(
                f"{decode_dir}: graph costs are not checked, because {model_dir} has no final.mdl"
            )
            return
        paths = _sample_paths(step, decode_dir, utterances)
        if (deviation := _compute_cost_deviation(step, lang, model_dir, paths)) <= _COST_TOLERANCE:
            return
        cause = (
            f"their graph costs deviate from its G.fst and L.fst by {deviation:.2f} per path"
            if np.isfinite(deviation)
            else "its G.fst and L.fst reject most of their paths"
        )
    raise make_grammar_error(lang, decode_dir, cause)


def make_grammar_error(lang: LangDir, decode_dir: Path, cause: str) -> SenoneError:
    return SenoneError(
        f"{lang.path} is not the lang directory that made the lattices of {decode_dir}: {cause}"
    )


def _load_graph_record(record: Record, decode_dir: Path) -> Record | None:
    """Return the record of the graph that the decode step read, unless it was rebuilt since."""
    graph_record = load_record(record.get_input_paths(decode_dir)[0], "mkgraph")
    digests = get_recorded_digests(record, "HCLG.fst")
    return graph_record if graph_record and graph_record.outputs["HCLG.fst"] in digests else None


def _sample_paths(step: Step, decode_dir: Path, utterances: Collection[str]) -> dict[str, Lattice]:
    sample_file = step.scratch_directory / "sampled_utterances"
    write_lines(sample_file, sorted(utterances)[:: max(len(utterances) // _SAMPLED_LATTICES, 1)])
    source = (
        make_cat_command(*list_job_files(decode_dir, "lat.{}.gz"))
        | make_command("lattice-copy", "ark:-", "ark:-", include=sample_file, ignore_missing=True)
        | make_command(
            "lattice-to-nbest", "ark:-", "ark:-", n=_PATHS_PER_LATTICE, acoustic_scale=0.1
        )
    )
    return dict(sorted(read_archive(source, decode_dir, read_lattice)))


def _compute_cost_deviation(
    step: Step, lang: LangDir, model_dir: Path, paths: dict[str, Lattice]
) -> float:
    """Return the median graph cost of `paths` that G, L and the transition model do not explain.

    The graph's two transition scales and its constant offset are unknown, and are fitted.
    """
    transitions, ali_dir = (
        TransitionModel.from_file(model_dir / "final.mdl"),
        step.scratch_directory / "paths",
    )
    for name, path in paths.items():
        transitions.check_ids(path.ids, f"the lattice path {name}, read with {model_dir},")
    alignments = {name: " ".join(map(str, path.ids)) for name, path in paths.items()}
    write_table(ali_dir / "ali.txt", alignments)
    run_pipelines(make_cat_command(ali_dir / "ali.txt").redirect_to(ali_dir / "ali.1.gz"))
    write_lines(ali_dir / "num_jobs", [1])
    (ali_dir / "final.mdl").symlink_to((model_dir / "final.mdl").resolve())
    texts = {name: path.words[path.words > 0].tolist() for name, path in paths.items()}
    lang_costs = compute_word_costs(step, lang, texts, ali_dir)
    if 2 * len(lang_costs) <= len(paths):
        return np.inf

    has_phone_scores = (model_dir / PHONE_SCORES).exists()
    phone_scores = load_floats(model_dir / PHONE_SCORES) if has_phone_scores else None
    transition_costs, rows = _split_transition_costs(transitions), []
    for name, lang_cost in lang_costs.items():
        ids, cost = paths[name].ids, paths[name].graph_costs.sum(dtype=np.float64) - lang_cost
        if phone_scores is not None:
            # An LF-MMI phone has one transition that is not a self-loop.
            phones = np.append(0, transitions.phones[ids[transitions.steps[ids] != 0]])
            cost += phone_scores[phones[:-1], phones[1:]].sum()
        rows.append([cost, 1, *transition_costs[:, ids].sum(1)])
    costs, predictors = np.array(rows)[:, 0], np.array(rows)[:, 1:]
    is_inlier = np.ones(len(costs), bool)
    for _ in range(3):  # Paths that did not reach a final state lack the final cost.
        coefficients = np.linalg.lstsq(predictors[is_inlier], costs[is_inlier])[0]
        residuals = np.abs(costs - predictors @ coefficients)
        is_inlier = residuals <= np.quantile(residuals, 0.8)
    return float(np.median(residuals))


def _split_transition_costs(transitions: TransitionModel) -> Doubles:
    """Return each transition-id's cost under --self-loop-scale and under --transition-scale."""
    is_self_loop = transitions.steps == 0
    exit_probs = np.bincount(transitions.states, np.exp(transitions.log_probs) * ~is_self_loop)
    exit_log_probs = np.log(exit_probs.clip(1e-10))[transitions.states]
    self_loop_costs = -np.where(is_self_loop, transitions.log_probs, exit_log_probs)
    return np.stack([self_loop_costs, -transitions.log_probs - self_loop_costs])
