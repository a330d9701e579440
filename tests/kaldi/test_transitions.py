import numpy as np
import pytest

from steps_py.core.errors import SenoneError
from steps_py.kaldi.alignments import read_alignments
from steps_py.kaldi.objects import read_ints
from steps_py.kaldi.transitions import TransitionModel
from tests.support import parse_archive, run_kaldi


def test_pdfs_and_phones_match_ali_to_pdf_and_ali_to_phones(work_directory):
    path = work_directory / "exp/tri3_ali/final.mdl"
    model = TransitionModel.from_file(path)
    all_ids = f"all {' '.join(map(str, range(1, len(model.pdfs))))}\n".encode()
    pdfs = parse_archive(run_kaldi("ali-to-pdf", path, "ark:-", "ark:-", stdin=all_ids), read_ints)
    np.testing.assert_array_equal(model.pdfs[1:], pdfs["all"])

    archive = run_kaldi("gzip", "-dc", work_directory / "exp/tri3_ali/ali.1.gz")
    output = run_kaldi("ali-to-phones", "--per-frame", path, "ark:-", "ark:-", stdin=archive)
    alignments = dict(read_alignments(work_directory / "exp/tri3_ali"))
    for name, phones in parse_archive(output, read_ints).items():
        np.testing.assert_array_equal(model.phones[alignments[name]], phones)


def test_out_of_range_transition_ids_are_rejected(work_directory):
    triphone_ids = max(
        read_alignments(work_directory / "exp/tri3_ali"), key=lambda entry: entry[1].max()
    )[1]
    with pytest.raises(SenoneError, match="come from another model"):
        TransitionModel.from_file(work_directory / "exp/mono/final.mdl").check_ids(
            triphone_ids, "x"
        )
