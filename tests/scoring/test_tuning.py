"""Tuning of the prior scale and of a combination's system weights."""

import gzip

import numpy as np
import pytest

from steps_py.core.text import read_table, write_lines, write_table
from steps_py.data.datadir import DataDir
from steps_py.kaldi.best_path import find_best_arcs
from steps_py.kaldi.lattice import read_lattices
from steps_py.kaldi.transitions import TransitionModel
from steps_py.models.model import load_model
from steps_py.scoring.priors import PriorRescaler
from tests.support import call_senone, encode_lattices, parse_archive, run_kaldi


def read_error_count(decode_dir):
    return int((decode_dir / "scoring_kaldi/best_wer").read_text().split()[3])


def test_rescaled_acoustic_costs_match_forward_pass_at_new_prior_scale(work_directory, tmp_path):
    data, graph, dnn = (
        work_directory / "data-fmllr/dev",
        work_directory / "exp/tri3/graph",
        work_directory / "exp/dnn",
    )
    call_senone("tune-priors", "--prior-scales=0.3", data, graph, dnn / "decode_dev", tmp_path)
    call_senone("forward", tmp_path, data, f"ark:{tmp_path / 'ark'}")
    scores, rescale = (
        parse_archive((tmp_path / "ark").read_bytes()),
        PriorRescaler(load_model(dnn), dnn),
    )
    pdfs = TransitionModel.from_file(dnn / "final.mdl").pdfs
    for name, lattice in read_lattices(dnn / "decode_dev"):
        path = rescale(lattice, 0.3).select_arcs(find_best_arcs(lattice, 10, 0))
        expected = -scores[name][np.arange(len(path.ids)), pdfs[path.ids]].sum()
        assert path.acoustic_costs.sum() == pytest.approx(expected, abs=1)


def test_tune_priors_replaces_a_bad_scale_and_lowers_the_error_count(work_directory, tmp_path):
    dev, data_dir, graph_dir = (
        work_directory / "data-fmllr/dev",
        tmp_path / "data",
        work_directory / "exp/tri3/graph",
    )
    DataDir(dev).write_subset(DataDir(dev).utterances_with_features[:12], data_dir)

    def tune_and_decode(scales, tuning_data_dir, decode_dir, model_dir):
        call_senone(
            "tune-priors",
            "--prior-scales",
            scales,
            tuning_data_dir,
            graph_dir,
            decode_dir,
            model_dir,
        )
        call_senone("decode", "--nj=1", "--beam=11", graph_dir, data_dir, model_dir / "decode_dev")
        return model_dir / "decode_dev"

    bad_dir = tune_and_decode("4", dev, work_directory / "exp/dnn/decode_dev", tmp_path / "bad")
    # The search at that scale prunes the correct paths, so tuning uses rescored dnn lattices.
    rescored_dir, scores = tmp_path / "bad/decode_rescored", f"ark:{tmp_path / 'scores.ark'}"
    call_senone("forward", tmp_path / "bad", dev, scores)
    lattices = run_kaldi("gzip", "-dc", *sorted(work_directory.glob("exp/dnn/decode_dev/lat.*.gz")))
    model = tmp_path / "bad/final.mdl"
    rescored = run_kaldi("lattice-rescore-mapped", model, "ark:-", scores, "ark:-", stdin=lattices)
    write_lines(rescored_dir / "num_jobs", [1])
    (rescored_dir / "lat.1.gz").write_bytes(gzip.compress(rescored, 1))
    tuned_dir = tune_and_decode("4,1,6", dev, rescored_dir, tmp_path / "tuned")
    assert load_model(tmp_path / "tuned").decoding.prior_scale == 1
    assert read_error_count(tuned_dir) < read_error_count(bad_dir)


def test_combine_minimises_bayes_risk_and_tunes_system_weights(tmp_path):
    """In u, no system's best path is correct. In v, only the second system is correct."""
    write_table(tmp_path / "data/text", {"u": "A B", "v": "C"})
    write_table(tmp_path / "data/utt2spk", {"u": "u", "v": "v"})
    write_table(tmp_path / "words.txt", {"<eps>": 0, "A": 1, "B": 2, "C": 3, "D": 4})
    paths = {
        "first": {"u": {(1, 3): 0.0, (4, 2): 0.1}, "v": {(4,): 0.0, (3,): 2.0}},
        "second": {"u": {(3, 2): 0.0, (1, 4): 0.1}, "v": {(3,): 0.0, (4,): 1.0}},
    }
    for system, utterances in paths.items():
        lines = []
        for name, costs in utterances.items():
            lines.append(f"{name} ")
            for path_index, (words, cost) in enumerate(costs.items()):
                states = [0, *range(1 + 2 * path_index, 1 + 2 * path_index + len(words))]
                lines += [
                    f"{a} {b} {w} 0,0,1" for a, b, w in zip(states, states[1:], words, strict=False)
                ]
                lines.append(f"{states[-1]} {cost},0,")
            lines.append("")
        write_lines(tmp_path / system / "num_jobs", [1])
        text = "".join(f"{line}\n" for line in lines).encode()
        (tmp_path / system / "lat.1.gz").write_bytes(gzip.compress(encode_lattices(text)))
        call_senone("score", tmp_path / "data", tmp_path, tmp_path / system)
    common = (tmp_path / "data", tmp_path, tmp_path / "first", tmp_path / "second")
    call_senone("combine", *common, tmp_path / "both")
    call_senone("score", tmp_path / "data", tmp_path, tmp_path / "both")
    assert [read_error_count(tmp_path / name) for name in ("first", "second", "both")] == [2, 1, 0]
    assert float((tmp_path / "both/shares").read_text().split()[1]) > 0.5

    write_lines(tmp_path / "given/shares", [0.9, 0.1])
    call_senone("combine", "--shares-from", tmp_path / "given", *common, tmp_path / "fixed")
    call_senone("score", tmp_path / "data", tmp_path, tmp_path / "fixed")
    assert read_table(tmp_path / "fixed/hyp.txt")["v"] == "D"
