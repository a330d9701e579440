import re
import shutil

import pytest

from steps_py.core.systems import SYSTEMS
from steps_py.core.text import read_table, write_lines, write_table
from steps_py.lang.ngram import estimate_arpa
from tests.support import ALL_SYSTEMS, call_senone, run_failing_command, run_kaldi, run_senone

MAX_POOLED_WER = {"mono": 43, "tri1": 38, "tri2": 34, "tri3": 22}
MAX_POOLED_WER |= {"dnn_crf": 27, "tdnn_crf": 26, "cnn": 32, "subword": 44}
"""Every other system is built on tri3's features, and must come within 5 points of it."""


def compute_pooled_wer(work_directory, system, suffix=""):
    """Return the WER of a system's dev and test hypotheses, by Kaldi's compute-wer."""
    error_count = word_count = 0
    for name in ("dev", "test"):
        paths = (f"data/{name}/text", f"exp/{system}/decode_{name}{suffix}/hyp.txt")
        report = run_kaldi(
            "compute-wer", "--text", *(f"ark:{work_directory / path}" for path in paths)
        )
        errors, words = map(int, re.search(rb"%WER \S+ \[ (\d+) / (\d+)", report).groups())
        error_count, word_count = error_count + errors, word_count + words
    return 100 * error_count / word_count


def read_results_table(work_directory):
    rows = map(str.split, (work_directory / "RESULTS").read_text().splitlines())
    return {row[0]: row[1:] for row in rows if row and row[0] in SYSTEMS}


def rerun_recipe(work_directory, systems=ALL_SYSTEMS):
    """Return the directories in which a step ran."""
    process = run_senone(
        "run", "demo", "--work-dir", work_directory, "--systems", systems, "--nj", 2
    )
    assert process.stdout.decode() == (work_directory / "RESULTS").read_text()
    return {
        line.split(":")[0]
        for line in process.stderr.decode().splitlines()
        if " took " in line and "draw" not in line
    }


def test_every_system_recognises_held_out_synthetic_speakers(work_directory):
    table = read_results_table(work_directory)
    assert set(SYSTEMS) - set(table) == {"attributes"}
    pooled = {name: float(row[2]) for name, row in table.items()}
    for name, wer in pooled.items():
        assert wer == pytest.approx(compute_pooled_wer(work_directory, name), abs=0.006), name
        assert wer < MAX_POOLED_WER.get(name, pooled["tri3"] + 5), name
    assert max(pooled["tri3"], pooled["dnn"], pooled["dnn_mmi"]) < pooled["mono"]
    assert "synthetic" in (work_directory / "RESULTS").read_text()
    assert f"<td>{table['dnn'][0]}</td>" in (work_directory / "report.html").read_text()
    speakers = [
        s
        for name in ("train", "dev", "test")
        for s in read_table(work_directory / f"data/{name}/spk2utt")
    ]
    assert len(speakers) == len(set(speakers))


def test_changed_config_reruns_only_dependent_steps(work_directory, tmp_path):
    copy = shutil.copytree(work_directory, tmp_path / "copy", symlinks=True)
    (copy / "conf/smbr.yaml").write_text("num_iters: 1\ndo_smbr: false\n")
    assert rerun_recipe(copy) == {
        "exp/dnn_smbr",
        "exp/dnn_smbr/decode_dev",
        "exp/dnn_smbr/decode_test",
    }


def test_changed_transcript_removes_stale_rows(work_directory, tmp_path):
    copy = shutil.copytree(work_directory, tmp_path / "copy", symlinks=True)
    text = read_table(copy / "data/test/text")
    write_table(copy / "data/test/text", text | {min(text): "never said at all"})
    run_senone("run", "demo", "--work-dir", copy, "--systems", "mono", "--stage", 3)
    assert list(read_results_table(copy)) == ["mono"]
    assert read_results_table(copy)["mono"][1] != read_results_table(work_directory)["mono"][1]


def test_pron_probs_change_lattices_and_rescore_lm_lowers_wer(work_directory, tmp_path, capsys):
    ignore = shutil.ignore_patterns("data-*", "dnn*", "tdnn*", "aebn*", "subword", "tandem*")
    copy = shutil.copytree(work_directory, tmp_path / "copy", symlinks=True, ignore=ignore)
    references = [
        read_table(work_directory / f"data/{name}/text").values() for name in ("dev", "test")
    ]
    sentences = [text.split() for texts in references for text in texts]
    write_lines(tmp_path / "oracle.arpa", estimate_arpa(sentences, 4))
    options = ("--pron-probs=true", "--rescore-lm", tmp_path / "oracle.arpa", "--stage=6")
    run_senone("run", "demo", "--work-dir", copy, "--systems=tri3", "--nj=2", *options)

    rescored_wer = compute_pooled_wer(copy, "tri3", "_rescored")
    assert rescored_wer < 0.6 * compute_pooled_wer(copy, "tri3")
    assert re.search(
        rf"^tri3\S*rescored.* {rescored_wer:.2f}", (copy / "RESULTS").read_text(), re.M
    )

    # Without records, rescore accepts only the L.fst whose costs the lattices hold.
    shutil.rmtree(copy / "exp/tri3/decode_dev/.senone")
    paths = (copy / "data/lang_rescore", copy / "exp/tri3/decode_dev", tmp_path / "rescored")
    assert "graph costs deviate" in run_failing_command(
        capsys, "rescore", copy / "data/lang", *paths
    )
    call_senone("rescore", copy / "data/lang_prons", *paths)


def test_help_lists_stages_and_systems():
    text = run_senone("run", "an4", "--help").stdout.decode()
    stages = [int(line.split()[0]) for line in text.split("stages of an4:\n")[1].splitlines()]
    assert stages == list(range(28))
    assert all(name in text for name in SYSTEMS)


def test_unknown_system_is_rejected_before_creating_work_directory(tmp_path):
    process = run_senone("run", "--systems", "dnn_mni", cwd=tmp_path, check=False)
    assert (process.returncode, list(tmp_path.iterdir())) == (1, [])
    assert b"did you mean dnn_mmi?" in process.stderr


def test_report_is_self_contained_and_escapes_user_text(work_directory, tmp_path):
    copy = shutil.copytree(work_directory, tmp_path / "copy", symlinks=True)
    for path in copy.glob("exp/*/decode_dev/scoring_kaldi/wer_details/ops"):
        path.write_text("S <script>$x$</script> b&b 9\n")
    run_senone("results", "--title=<b>", "--write-to", copy, copy / "exp")
    page = (copy / "report.html").read_text()
    assert "&lt;script&gt;$x$" in page
    assert not re.search("<script|<b>|href=|src=.(?!data:)", page)
    assert page.count("<img") == 4
    assert all(
        f"<td>{name}</td>" in page for name in read_table(work_directory / "data/dev/spk2utt")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--study=dept"], "did you mean depth?"),
        (["--combine=dnn,tri3"], "add that to --systems"),
        (["--systems=combined", "--combine=dnn,subword"], "the same words"),
        (["timit", "--subwords=true"], "makes its own lexicon"),
        (["custom", "--systems=attributes"], "needs phones"),
    ],
)
def test_conflicting_recipe_options_are_rejected(tmp_path, capsys, arguments, message):
    assert message in run_failing_command(capsys, "run", *arguments, "--work-dir", tmp_path)
