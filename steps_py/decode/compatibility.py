"""Checks that the model, the graph and the acoustic scale are compatible before decoding."""

from pathlib import Path

import numpy as np

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.text import read_number
from steps_py.decode.config import AcousticModelSpec, SearchConfig
from steps_py.decode.provenance import (
    find_input_directory,
    get_recorded_digests,
    has_recorded_file,
    load_record,
)
from steps_py.kaldi.alignments import check_same_phones, check_same_tree
from steps_py.kaldi.fst import sample_arcs
from steps_py.kaldi.objects import load_floats
from steps_py.kaldi.transitions import TransitionModel
from steps_py.lang.graph import PHONE_SCORES
from steps_py.models.layout import is_network_dir, read_criterion, read_decoding_scales
from steps_py.records.record import Record

_ARC_SAMPLE_SIZE = 200_000
_MAX_SCALE_RATIO = 3.5
_MIN_ACWT_RATIO = 0.099
"""Except for LF-MMI, a low acoustic scale is usual: it makes deeper denominator lattices."""
_COST_TOLERANCE = 1e-4
_OVERRIDE_HINT = "If this is intended, add --check-scales false"
_DERIVING_STEPS = ("quantise", "tune-priors", "train-mmi", "train-mpe", "export-nnet1")
"""Steps that copy their input model's transition probabilities."""


def check_compatibility(
    spec: AcousticModelSpec, search: SearchConfig, graph_dir: Path | None
) -> None:
    """Raise SenoneError if `search.acwt` or `graph_dir` is incompatible with the model of `spec`.

    Models trained by maximum likelihood, cross-entropy, MMI or sMBR can share the graph of
    their tree. Joint training and LF-MMI learn scores that are compiled into the graph.
    """
    model_dir = spec.directory
    if search.check_scales and search.acwt:
        _check_acoustic_scale(search.acwt, model_dir)
    if graph_dir is None:
        return
    require_files(graph_dir, "a graph directory", "HCLG.fst", "words.txt")
    check_same_phones(graph_dir, model_dir)
    check_same_tree(graph_dir, model_dir)
    record = load_record(graph_dir, "mkgraph")
    _check_transitions(graph_dir, record, spec, search.check_scales)
    _check_phone_scores(graph_dir, record, model_dir)
    if joint_dir := _find_joint_model(model_dir):
        _check_lm_scores(graph_dir, record, model_dir, joint_dir)


def _check_acoustic_scale(acwt: float, model_dir: Path) -> None:
    expected = read_decoding_scales(model_dir).acoustic_scale
    min_ratio = 1 / _MAX_SCALE_RATIO if _is_lf_mmi(model_dir) else _MIN_ACWT_RATIO
    if not min_ratio <= acwt / expected <= _MAX_SCALE_RATIO:
        raise SenoneError(
            f"--acwt {acwt:g} is far from the acoustic scale of {model_dir}; "
            f"use --acwt {expected:g}, which is the default. {_OVERRIDE_HINT}"
        )


def _check_transitions(
    graph_dir: Path, record: Record | None, spec: AcousticModelSpec, check_scales: bool
) -> None:
    """Compare the self-loop arcs, whose cost is -self_loop_scale * log_prob, with the model."""
    model_dir, transitions = spec.directory, TransitionModel.from_file(spec.model)
    if (graph_dir / "num_pdfs").exists():
        expected, actual = read_number(graph_dir / "num_pdfs"), transitions.num_pdfs
        if actual != expected:
            raise SenoneError(f"{graph_dir} is for {expected} pdfs, but {model_dir} has {actual}")
    arcs = sample_arcs(graph_dir / "HCLG.fst", _ARC_SAMPLE_SIZE)
    arcs = arcs[arcs["ilabel"] != 0]
    transitions.check_ids(arcs["ilabel"], str(graph_dir / "HCLG.fst"))
    is_self_loop = (transitions.steps == 0) & (transitions.log_probs < 0)
    loops = arcs[is_self_loop[arcs["ilabel"]]]
    if not len(loops):
        return
    model_costs = -transitions.log_probs[loops["ilabel"]]
    scale = float(np.median(loops["cost"] / model_costs))
    has_learned_scores = _has_learned_scores(model_dir)
    if np.abs(loops["cost"] - scale * model_costs).max() > _COST_TOLERANCE:
        source_dir = record.get_input_paths(graph_dir)[1] if record else graph_dir.resolve().parent
        if has_learned_scores or _has_learned_scores(source_dir):
            raise _make_graph_error(graph_dir, model_dir, "it has other transition probabilities")
        if not (graph_dir / "tree").exists():
            check_same_tree(source_dir, model_dir)
    expected_scale = read_decoding_scales(model_dir).self_loop_scale
    max_ratio = 1.01 if has_learned_scores else _MAX_SCALE_RATIO
    if check_scales and not expected_scale / max_ratio <= scale <= expected_scale * max_ratio:
        cause = f"its self-loop scale is {scale:.2g}, but the model's is {expected_scale:g}"
        raise SenoneError(f"{_make_graph_error(graph_dir, model_dir, cause)}. {_OVERRIDE_HINT}")


def _check_phone_scores(graph_dir: Path, record: Record | None, model_dir: Path) -> None:
    path = model_dir / PHONE_SCORES
    if not path.exists():
        if record and get_recorded_digests(record, PHONE_SCORES):
            raise _make_graph_error(graph_dir, model_dir, "it has an LF-MMI model's phone scores")
    elif record:
        if not has_recorded_file(record, path):
            raise _make_graph_error(graph_dir, model_dir, f"it has other phone scores than {path}")
    # Only senone's mkgraph copies the tree, and only it adds the phone scores.
    elif not (graph_dir / "tree").exists() and load_floats(path).any():
        raise _make_graph_error(graph_dir, model_dir, f"Kaldi's mkgraph.sh omits {path}")


def _check_lm_scores(
    graph_dir: Path, record: Record | None, model_dir: Path, joint_dir: Path
) -> None:
    """Raise SenoneError for the initial grammar of `joint_dir`, or one learned by another model.

    An unrelated grammar is accepted: it replaces the learned LM scores deliberately.
    """
    grammar, training_record = joint_dir / "lang/G.fst", load_record(joint_dir, "train-joint")
    if record and has_recorded_file(record, grammar):
        return
    if record and is_network_dir(record.get_input_paths(graph_dir)[0].parent):
        raise _make_graph_error(graph_dir, model_dir, f"it has other LM scores than {grammar}")
    if not training_record or "lm" not in training_record.settings["learn"]:
        return
    if record:
        digests = get_recorded_digests(record, "G.fst")
        has_initial_grammar = bool(digests & get_recorded_digests(training_record, "G.fst"))
    else:
        has_initial_grammar = any(
            has_recorded_file(lattice_record, graph_dir / "HCLG.fst")
            for path in training_record.get_input_paths(joint_dir)
            if (lattice_record := load_record(path, "make-denlats"))
        )
    if has_initial_grammar:
        raise _make_graph_error(graph_dir, model_dir, f"it lacks the LM scores of {grammar}")


def _is_lf_mmi(model_dir: Path) -> bool:
    return read_criterion(model_dir) == "lf-mmi"


def _has_learned_scores(model_dir: Path) -> bool:
    criterion = read_criterion(model_dir)
    return criterion in ("lf-mmi", "joint-mmi") or _find_joint_model(model_dir) is not None


def _find_joint_model(model_dir: Path) -> Path | None:
    """Return the output directory of train-joint that `model_dir` is, or was derived from."""
    visited: set[Path] = set()
    directory: Path | None = model_dir
    while directory and directory not in visited and is_network_dir(directory):
        if (directory / "lang/G.fst").exists():
            return directory
        visited.add(directory)
        record = load_record(directory, *_DERIVING_STEPS)
        directory = find_input_directory(record, directory, "final.mdl") if record else None
    return None


def _make_graph_error(graph_dir: Path, model_dir: Path, cause: str) -> SenoneError:
    joint_dir = _find_joint_model(model_dir)
    lang = joint_dir / "lang" if joint_dir else "LANG"
    return SenoneError(
        f"{graph_dir} does not belong to {model_dir}: {cause}. "
        f"Build the model's graph with `senone mkgraph {lang} {model_dir} GRAPH_DIR`"
    )
