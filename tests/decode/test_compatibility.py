"""An incompatible graph or acoustic scale is rejected before decoding."""

import shutil

import numpy as np
import pytest

from steps_py.core.text import read_table
from steps_py.decode.compatibility import check_compatibility
from steps_py.decode.config import AcousticModelSpec, SearchConfig
from steps_py.kaldi.fst import sample_arcs
from steps_py.kaldi.objects import load_floats
from steps_py.kaldi.transitions import TransitionModel, write_with_log_probs
from steps_py.lang.graph import write_phone_scores
from steps_py.models.checksums import compute_file_digest
from tests.support import call_senone, run_failing_command, run_kaldi


@pytest.fixture
def get_decode_error(work_directory, tmp_path, capsys):
    def run_decode(model_dir, graph_dir, *options):
        data_root = "data-fmllr" if (model_dir / "model.json").exists() else "data"
        paths = (graph_dir, work_directory / data_root / "dev", tmp_path / "decode")
        return run_failing_command(capsys, "decode", "--srcdir", model_dir, *options, *paths)

    return run_decode


def assert_compatible(model_dir, graph_dir, **search):
    check_compatibility(AcousticModelSpec(model_dir), SearchConfig(**search), graph_dir)


def copy_model(source, destination):
    return shutil.copytree(source, destination, ignore=shutil.ignore_patterns("decode*", "graph"))


def perturb_transitions(model_dir):
    log_probs = TransitionModel.from_file(model_dir / "final.mdl").log_probs[1:]
    factors = np.random.default_rng(0).uniform(0.8, 1.2, len(log_probs))
    old_digest, metadata = compute_file_digest(model_dir / "final.mdl"), model_dir / "model.json"
    write_with_log_probs(model_dir / "final.mdl", log_probs * factors)
    new_digest = compute_file_digest(model_dir / "final.mdl")
    metadata.write_text(metadata.read_text().replace(old_digest, new_digest))


def copy_as_kaldi_graph(source, destination):
    """Copy a graph directory without the files that Kaldi's mkgraph.sh does not write."""
    return shutil.copytree(source, destination, ignore=shutil.ignore_patterns(".senone", "tree"))


@pytest.mark.parametrize(
    ("model", "graph_model"),
    [
        *((model, "tri3") for model in ("dnn", "dnn_mmi", "dnn_int8", "dnn_realign", "tri3_bmmi")),
        *((model, model) for model in ("mono", "dnn_joint", "dnn_crf", "tdnn_crf")),
    ],
)
def test_matching_graph_is_accepted(work_directory, tmp_path, model, graph_model):
    graph_dir = work_directory / "exp" / graph_model / "graph"
    assert_compatible(work_directory / "exp" / model, graph_dir)
    if "crf" not in model:
        assert_compatible(
            work_directory / "exp" / model, copy_as_kaldi_graph(graph_dir, tmp_path / "graph")
        )


def test_joint_model_with_gmm_graph_is_rejected_by_every_command(
    work_directory, tmp_path, capsys, get_decode_error
):
    # Joint training on the small demo may keep its initial transition probabilities.
    model_dir = copy_model(work_directory / "exp/dnn_joint", tmp_path / "joint")
    (tmp_path / "tri3").symlink_to(
        work_directory / "exp/tri3"
    )  # The front end's relative reference.
    perturb_transitions(model_dir)
    call_senone("mkgraph", model_dir / "lang", model_dir, model_dir / "graph")
    graph_dir = work_directory / "exp/tri3/graph"
    audio = next(iter(read_table(work_directory / "data/dev/wav.scp").values()))
    inputs = (work_directory / "data-fmllr/dev", work_directory / "data/lang", model_dir)
    call_senone("quantise", model_dir, tmp_path / "int8")
    for message in (
        get_decode_error(model_dir, graph_dir),
        get_decode_error(model_dir, copy_as_kaldi_graph(graph_dir, tmp_path / "graph")),
        get_decode_error(tmp_path / "int8", graph_dir),
        run_failing_command(
            capsys, "make-denlats", "--graph", graph_dir, *inputs, tmp_path / "lattices"
        ),
        run_failing_command(capsys, "transcribe", "--graph", graph_dir, model_dir, audio),
    ):
        assert "other transition probabilities" in message
        assert f"senone mkgraph {model_dir / 'lang'} " in message
    assert "does not belong" in get_decode_error(work_directory / "exp/dnn", model_dir / "graph")


def test_joint_model_with_initial_grammar_is_rejected(work_directory, tmp_path, get_decode_error):
    model_dir = work_directory / "exp/dnn_joint"
    call_senone("mkgraph", work_directory / "data/lang", model_dir, tmp_path / "graph")
    assert "lacks the LM scores" in get_decode_error(model_dir, tmp_path / "graph")


def test_graph_with_other_or_no_phone_scores_is_rejected(
    work_directory, tmp_path, get_decode_error
):
    model_dir = work_directory / "exp/dnn_crf"
    other_dir = copy_model(model_dir, tmp_path / "other")
    write_phone_scores(other_dir, load_floats(model_dir / "phone_scores.mat") * 2)
    assert "other phone scores" in get_decode_error(other_dir, model_dir / "graph")
    kaldi_graph = copy_as_kaldi_graph(model_dir / "graph", tmp_path / "graph")
    assert "mkgraph.sh omits" in get_decode_error(model_dir, kaldi_graph)


def test_wrong_self_loop_scale_is_rejected_without_a_record(
    work_directory, tmp_path, get_decode_error
):
    model_dir = work_directory / "exp/mono"
    call_senone(
        "mkgraph",
        "--self-loop-scale=1",
        work_directory / "data/lang",
        model_dir,
        tmp_path / "built",
    )
    graph_dir = copy_as_kaldi_graph(tmp_path / "built", tmp_path / "graph")
    assert "self-loop scale is 1, but the model's is 0.1" in get_decode_error(model_dir, graph_dir)
    assert_compatible(model_dir, graph_dir, check_scales=False)


def test_reestimated_transitions_may_share_a_graph(work_directory, tmp_path):
    model_dir = copy_model(work_directory / "exp/dnn", tmp_path / "model")
    perturb_transitions(model_dir)
    assert_compatible(model_dir, work_directory / "exp/tri3/graph")


@pytest.mark.parametrize(
    ("model", "graph_model", "acwt", "expected", "tuned_acwt"),
    [
        ("dnn_crf", "dnn_crf", 0.1, 1, 0.7),
        ("dnn", "tri3", 1, 0.1, 0.02),
        ("tri1", "tri1", 1, 0.1, 0.2),
    ],
)
def test_out_of_range_acoustic_scale_is_rejected(
    work_directory, tmp_path, get_decode_error, model, graph_model, acwt, expected, tuned_acwt
):
    model_dir, graph_dir = (
        work_directory / "exp" / model,
        work_directory / "exp" / graph_model / "graph",
    )
    message = get_decode_error(model_dir, graph_dir, "--acwt", acwt)
    assert f"use --acwt {expected}," in message
    assert not list(tmp_path.glob("decode/log/*"))
    assert_compatible(model_dir, graph_dir, acwt=tuned_acwt)
    assert_compatible(model_dir, graph_dir, acwt=acwt, check_scales=False)


@pytest.mark.parametrize("options", ["vector", "const", "const --fst_align"])
def test_sampled_arcs_equal_fstprint_output(work_directory, tmp_path, options):
    path = tmp_path / "G.fst"
    run_kaldi(
        "fstconvert", *f"--fst_type={options}".split(), work_directory / "data/lang/G.fst", path
    )
    rows = [
        row for row in map(bytes.split, run_kaldi("fstprint", path).splitlines()) if len(row) > 2
    ]
    expected = sorted((int(row[2]), int(row[3]), int(row[1])) for row in rows)
    assert sorted(sample_arcs(path, 10**6)[["ilabel", "olabel", "target"]].tolist()) == expected
    assert 10 <= len(sample_arcs(path, 10)) < len(expected)
