import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steps_py.core.text import read_table, write_table
from steps_py.scoring.layout import ScoringWeights
from steps_py.scoring.significance import compute_relative_change
from steps_py.scoring.wer import ErrorCounts
from tests.support import call_senone, run_kaldi

sentences = st.lists(st.sampled_from(["a", "b", "c", "<é>"]), max_size=8)


def run_compute_wer(reference, hypothesis):
    report = run_kaldi(
        "compute-wer", "--text", "--mode=strict", f"ark:{reference}", f"ark:{hypothesis}"
    )
    return report.decode().splitlines()


@given(st.lists(st.tuples(sentences, sentences), max_size=6))
def test_wer_equals_compute_wer(tmp_path_factory, pairs):
    pairs, directory = [(["a"], ["a"]), *pairs], tmp_path_factory.mktemp("wer")
    for side, name in enumerate(("ref", "hyp")):
        write_table(
            directory / name, {f"u{n}": " ".join(pair[side]) for n, pair in enumerate(pairs)}
        )
    actual = ErrorCounts.sum_counts(ErrorCounts.count_edits(*pair) for pair in pairs)
    expected_line = run_compute_wer(directory / "ref", directory / "hyp")[0]
    assert str(actual).split("[")[1] == expected_line.split("[")[1]
    assert actual.percent == pytest.approx(float(expected_line.split()[1]), abs=0.0051)


@pytest.mark.parametrize("system", ["mono", "dnn_mmi"])
def test_test_set_is_scored_at_best_dev_weights(work_directory, system):
    dev, test = (work_directory / "exp" / system / f"decode_{name}" for name in ("dev", "test"))
    weights = ScoringWeights.read_best_wer(dev)
    rates = {path.name: float(path.read_text().split()[1]) for path in dev.glob("wer_*")}
    assert rates[weights.file_name] == min(rates.values())
    assert ScoringWeights.read_best_wer(test) == weights
    report = (test / weights.file_name).read_text().splitlines()
    assert report == run_compute_wer(work_directory / "data/test/text", test / "hyp.txt")


def test_undecoded_utterances_count_as_deletions(work_directory, tmp_path):
    shutil.copy(work_directory / "exp/tri1/decode_dev/lat.1.gz", tmp_path)
    (tmp_path / "num_jobs").write_text("1\n")
    call_senone("score", work_directory / "data/dev", work_directory / "exp/tri1/graph", tmp_path)
    hypotheses = read_table(tmp_path / "hyp.txt")
    assert hypotheses.keys() == read_table(work_directory / "data/dev/text").keys()
    assert list(hypotheses.values())[24:] == [""] * 24
    report = (tmp_path / ScoringWeights.read_best_wer(tmp_path).file_name).read_text().splitlines()
    assert report[0] == run_compute_wer(work_directory / "data/dev/text", tmp_path / "hyp.txt")[0]
    assert report[2] == "Scored 48 sentences, 24 not present in hyp."


def test_interval_matches_naive_paired_bootstrap():
    rng = np.random.default_rng(1)
    baseline = rng.poisson(3, 300)
    system = rng.binomial(baseline, 0.8) + rng.poisson(0.2, 300)
    draws = rng.integers(300, size=(5000, 300))
    changes = 100 * (system[draws].sum(1) / baseline[draws].sum(1) - 1)
    expected = [100 * (system.sum() / baseline.sum() - 1), *np.percentile(changes, [2.5, 97.5])]
    assert list(compute_relative_change(baseline.tolist(), system.tolist())) == pytest.approx(
        expected, abs=0.3
    )
    assert compute_relative_change([1, 5, 0], [1, 5, 0]) == (0, 0, 0)


def test_compare_accepts_systems_scored_on_different_grids(work_directory, tmp_path, capsys):
    for system in ("mono", "tri3"):
        for name, weight in {"dev": 6, "test": 12}.items():
            decode = shutil.copytree(
                work_directory / f"exp/{system}/decode_{name}",
                tmp_path / system / f"decode_{name}",
                ignore=shutil.ignore_patterns(".senone"),
            )
            grid = ("--min-lmwt=6", f"--max-lmwt={weight}")
            call_senone(
                "score", *grid, work_directory / "data" / name, work_directory / "data/lang", decode
            )
    call_senone("compare", tmp_path / "mono", tmp_path / "tri3")
    assert "the second is better" in capsys.readouterr().out


def test_error_details_sum_to_total_error_count(work_directory):
    directory = work_directory / "exp/mono/decode_dev/scoring_kaldi"
    total = int((directory / "best_wer").read_text().split()[3])
    per_utt, per_spk, ops = (
        [line.split() for line in (directory / "wer_details" / name).read_text().splitlines()]
        for name in ("per_utt", "per_spk", "ops")
    )
    assert sum(sum(map(int, row[3:])) for row in per_utt if row[1] == "#csid") == total
    assert (len(per_spk), sum(int(row[4]) for row in per_spk)) == (4, total)
    assert sum(int(row[3]) for row in ops) == total
