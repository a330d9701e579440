import shutil

import pytest

from steps_py.core.text import read_table, write_lines
from tests.support import call_senone, run_failing_command


def run_ctm(capsys, *arguments):
    capsys.readouterr()
    call_senone("ctm", *arguments)
    return capsys.readouterr().out


@pytest.fixture
def ctm_arguments(work_directory, tmp_path):
    """The arguments of `ctm` for record-free copies of mono's dev data, model and decode."""
    shutil.copytree(work_directory / "exp/mono/decode_dev", tmp_path / "model/decode_dev")
    shutil.rmtree(tmp_path / "model/decode_dev/.senone")
    shutil.copy(work_directory / "exp/mono/final.mdl", tmp_path / "model")
    (tmp_path / "data").mkdir()
    shutil.copy(work_directory / "data/dev/utt2spk", tmp_path / "data")
    return tmp_path / "data", work_directory / "exp/mono/graph", tmp_path / "model/decode_dev"


@pytest.mark.parametrize(
    ("files", "expected_factor"),
    [
        ({"data/frame_shift": "0.02"}, 2),
        ({"data/conf/mfcc.conf": "--frame-shift=20", "data/frame_shift": "0.01"}, 2),
        ({"model/conf/fbank.conf": "--frame-shift=20"}, 2),
        ({"data/frame_shift": "0.02", "model/frame_subsampling_factor": "3"}, 6),
    ],
)
def test_times_scale_with_frame_shift_and_subsampling(
    tmp_path, ctm_arguments, capsys, files, expected_factor
):
    def read_start_times():
        return [float(line.split()[2]) for line in run_ctm(capsys, *ctm_arguments).splitlines()]

    expected = [expected_factor * start for start in read_start_times()]
    for name, text in files.items():
        write_lines(tmp_path / name, [text])
    assert read_start_times() == pytest.approx(expected, abs=0.006 * (expected_factor + 1))


def test_invalid_frame_shift_is_an_error(tmp_path, ctm_arguments, capsys):
    write_lines(tmp_path / "data/frame_shift", ["fast"])
    assert "frame_shift: the frame shift must be a positive" in run_failing_command(
        capsys, "ctm", *ctm_arguments
    )


def test_ctm_applies_dev_weights(work_directory, tmp_path, ctm_arguments, capsys):
    *_, graph_dir, dev_dir = ctm_arguments
    test_dir = tmp_path / "model/decode_test"
    shutil.copytree(dev_dir, test_dir)
    write_lines(test_dir / "scoring_kaldi/best_wer", ["%WER 1.00 [ 1 / 100 ] wer_900_50.0"])
    output = run_ctm(capsys, tmp_path / "data", graph_dir, test_dir)
    expected = " ".join(read_table(dev_dir / "hyp.txt").values()).split()
    assert [line.split()[4] for line in output.splitlines()] == expected
