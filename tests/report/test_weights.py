"""Every command applies the weights of the model's dev decode, or marks the error rate."""

import json
import shutil
from pathlib import Path

import pytest

from steps_py.core.text import read_table, write_table
from tests.support import call_senone

pytestmark = pytest.mark.usefixtures("tiny_setup")


def score_sets(system, *set_names, options=()):
    for set_name in set_names:
        call_senone("score", *options, f"data/{set_name}", ".", f"exp/{system}/decode_{set_name}")


def parse_rows(output):
    """Return the cells of the first table in `output`, by the first cell of each row."""
    return {name: cells for name, *cells in map(str.split, output.split("\n\n")[1].splitlines())}


def read_hypothesis(decode_dir):
    (hypothesis,) = read_table(Path(decode_dir, "hyp.txt")).values()
    return hypothesis


def test_score_applies_dev_weights_without_weights_from():
    score_sets("a", "dev", "test")
    assert read_hypothesis("exp/a/decode_test") == "A X"
    assert Path("exp/a/decode_test/scoring_kaldi/best_wer").read_text().startswith("%WER 50.00")


def test_score_reports_tuning_on_test_and_reruns_once_dev_is_scored(capsys):
    score_sets("a", "test")
    assert "the weights are tuned on this set" in capsys.readouterr().err
    assert read_hypothesis("exp/a/decode_test") == "A Y"
    score_sets("a", "dev", "test")
    assert read_hypothesis("exp/a/decode_test") == "A X"


def test_score_step_of_release_0_4_0_is_up_to_date(capsys):
    score_sets("a", "test", "dev")
    record_path = Path("exp/a/decode_test/.senone/score.json")
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"facts": {}}))
    score_sets("a", "test")
    messages = capsys.readouterr().err
    assert "decode_test: score is up to date" in messages
    assert "add --weights-from" in messages


def test_compare_applies_dev_weights_to_test_decodes_or_marks_them(read_stdout):
    score_sets("a", "test", "dev")
    score_sets("b", "test")
    lines = read_stdout("compare", "exp/a/decode_test", "exp/b/decode_test").splitlines()
    assert [line.split()[1] for line in lines[:2]] == ["50.00", "0.00*"]
    assert lines[-1].startswith("* at the weights that were best on this set")


def test_study_applies_dev_weights_to_test_decodes_or_marks_them():
    score_sets("a", "test", "dev")
    score_sets("b", "test")
    call_senone("study", "exp/study_x", "a=exp/a/decode_test", "b=exp/b")
    summary = Path("exp/study_x/summary.txt").read_text()
    assert [parse_rows(summary)[label][1] for label in "ab"] == ["50.00", "0.00*"]
    assert "\n* at the weights" in summary


def test_each_set_has_its_own_column(read_stdout):
    score_sets("a", "eval", "test", "dev")
    score_sets("b", "dev", "eval")
    rows = parse_rows(read_stdout("results", "exp"))
    assert rows.pop("system")[:7:2] == ["dev", "test", "eval", "pooled"]
    assert {name: cells[:4] for name, cells in rows.items()} == {
        "a": ["0.00", "50.00", "50.00", "25.00"],
        "b": ["0.00", "-", "50.00", "0.00"],
    }


def test_set_name_comes_from_the_data_directory_if_the_decode_has_none(read_stdout):
    shutil.move("data/eval", "data/calls")
    shutil.move("exp/a/decode_eval", "exp/a/decode_calls")
    shutil.copytree("exp/a/decode_dev", "exp/a/decode_fast")
    score_sets("a", "dev", "test", "calls")
    call_senone("score", "data/dev", ".", "exp/a/decode_fast")
    rows = parse_rows(read_stdout("results", "exp"))
    assert rows["system"][:6:2] == ["dev", "test", "calls"]
    assert (rows["a"][:3], rows["a_fast"][:3]) == (["0.00", "50.00", "50.00"], ["0.00", "-", "-"])


@pytest.mark.parametrize(
    ("source_set", "expected_cell", "expected_footnote"),
    [("dev", "50.00^", "^ at the weights of a/decode_dev"), ("test", "0.00*", "* at the weights")],
)
def test_weights_from_is_footnoted_by_its_source(
    read_stdout, source_set, expected_cell, expected_footnote
):
    score_sets("a", source_set)
    score_sets("b", "test", options=[f"--weights-from=exp/a/decode_{source_set}"])
    output = read_stdout("results", "exp")
    assert parse_rows(output)["b"][1] == expected_cell
    assert output.split("\n\n")[2].startswith(expected_footnote)


def test_combine_applies_dev_weights_and_marks_system_weights_tuned_on_test(read_stdout):
    def combine_and_score(set_name):
        members = [f"exp/{system}/decode_{set_name}" for system in "ab"]
        call_senone("combine", f"data/{set_name}", ".", *members, f"exp/both/decode_{set_name}")
        score_sets("both", set_name)

    for system in "ab":
        score_sets(system, "test", "dev")
    combine_and_score("test")
    combine_and_score("dev")
    assert parse_rows(read_stdout("results", "exp"))["both"][1] == "50.00*"
    combine_and_score("test")
    assert parse_rows(read_stdout("results", "exp"))["both"][1] == "50.00"


def test_stale_and_unreadable_results_are_named_below_the_table(read_stdout):
    score_sets("a", "dev", "eval", "test")
    score_sets("b", "dev")
    call_senone("study", "exp/study_x", "exp/a")
    Path("exp/c/decode_test").mkdir(parents=True)
    Path("exp/c/decode_test/wer_10").write_text("compute-wer crashed\n")
    write_table(Path("data/eval/text"), {"eval": "A A"})
    output = read_stdout("results", "exp")
    assert list(parse_rows(output)) == ["system", "a", "b"]
    assert "- a on eval is out of date: " in output

    write_table(Path("data/test/text"), {"test": "A A"})
    output = read_stdout("results", "--write-to=.", "exp")
    assert list(parse_rows(output)) == ["system", "b"]
    assert Path("RESULTS").read_text() == output
    for text in (output, Path("report.html").read_text()):
        assert "a is out of date: data/test/text has changed" in text
        assert "study_x is out of date: " in text
        assert "c is unreadable: exp/c/decode_test has no %WER line" in text
