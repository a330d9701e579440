import pytest

from steps_py.core.text import read_table, write_lines
from steps_py.kaldi.best_path import find_best_words
from steps_py.kaldi.lattice import read_lattices
from tests.support import call_senone, run_failing_command, run_kaldi, run_senone


def test_lattice_best_paths_match_latgen_faster_mapped(work_directory):
    dnn = work_directory / "exp/dnn"
    scores = run_senone(
        "forward", dnn, work_directory / "data-fmllr/dev", "ark:-", OMP_NUM_THREADS="1"
    ).stdout
    decoded = run_kaldi(
        *("latgen-faster-mapped", "--acoustic-scale=0.1", "--allow-partial", "--beam=13"),
        *(
            dnn / "final.mdl",
            work_directory / "exp/tri3/graph/HCLG.fst",
            "ark:-",
            "ark:/dev/null",
            "ark,t:-",
        ),
        stdin=scores,
    )
    expected = {
        name.decode(): tuple(map(int, ids)) for name, *ids in map(bytes.split, decoded.splitlines())
    }
    actual = {
        name: find_best_words(lattice, 10, 0) for name, lattice in read_lattices(dnn / "decode_dev")
    }
    assert actual == expected


def test_hypotheses_are_independent_of_job_count(work_directory, tmp_path):
    tri3 = work_directory / "exp/tri3"
    write_lines(tmp_path / "1/lat.2.gz", ["left by an earlier run of Kaldi's"])
    for job_count in (1, 9):
        call_senone(
            "decode",
            "--overwrite=true",
            "--nj",
            job_count,
            "--srcdir",
            tri3,
            tri3 / "graph",
            work_directory / "data/dev",
            tmp_path / str(job_count),
        )
    assert read_table(tmp_path / "1/hyp.txt") == read_table(tmp_path / "9/hyp.txt")
    assert not (tmp_path / "1/lat.2.gz").exists()
    assert (tmp_path / "9/num_jobs").read_text() == "4\n"


def run_failing_dnn_decode(capsys, work_directory, graph_name, data_name, decode_dir):
    """Return the error of decoding with exp/dnn. The names are relative to `work_directory`."""
    paths = (work_directory / name for name in ("exp/dnn", graph_name, data_name))
    return run_failing_command(capsys, "decode", "--srcdir", *paths, decode_dir)


def test_graph_with_different_tree_is_rejected(work_directory, tmp_path, capsys):
    inputs = "exp/tri1/graph", "data-fmllr/dev"
    message = run_failing_dnn_decode(capsys, work_directory, *inputs, tmp_path)
    assert "come from different trees" in message


def test_decode_rejects_mfcc_features_for_fmllr_network(work_directory, tmp_path, capsys):
    message = run_failing_dnn_decode(capsys, work_directory, "exp/tri3/graph", "data/dev", tmp_path)
    assert "has the wrong kind of features" in message
    assert f"expected fMLLR of {work_directory / 'exp/tri3'}, got mfcc" in message


@pytest.mark.parametrize("system", ["tri1", "tri3_bmmi", "dnn_mmi"])
def test_transcribe_output_matches_decode_hypotheses(work_directory, capsys, system):
    audio = list(read_table(work_directory / "data/dev/wav.scp").items())[:12]
    call_senone("transcribe", work_directory / "exp" / system, *(path for _, path in audio))
    decoded = read_table(work_directory / "exp" / system / "decode_dev/hyp.txt")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == [name for name, _ in audio]
    # Dither differs with the job's size, which can change the best path.
    assert (
        sum(line == f"{name} {decoded[name]}" for line, (name, _) in zip(lines, audio, strict=True))
        >= 10
    )
