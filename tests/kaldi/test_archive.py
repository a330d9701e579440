import gzip
import pickle
import shlex
import struct
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from steps_py.core.errors import SenoneError
from steps_py.kaldi.archive import open_matrix_writer, read_indexed_matrices, write_int_entry
from steps_py.kaldi.objects import read_floats, read_ints, write_floats
from tests.support import parse_archive, run_kaldi

shapes = array_shapes(min_dims=2, max_dims=2, max_side=12)
values = st.floats(-1e4, 1e4, width=32, allow_subnormal=False)
matrices = arrays(np.float32, shapes, elements=values)
MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3) / 7


def encode_archive(matrix, binary=True):
    stream = BytesIO()
    stream.write(b"key ")
    write_floats(stream, matrix, binary)
    return stream.getvalue()


@given(matrices, st.booleans(), st.sampled_from(["ark:-", "ark,t:-"]))
def test_matrix_round_trip_through_copy_feats(matrix, binary, wspecifier):
    copied = run_kaldi("copy-feats", "ark:-", wspecifier, stdin=encode_archive(matrix, binary))
    np.testing.assert_allclose(parse_archive(copied)["key"], matrix, rtol=1e-6)


@given(st.integers(0, 999), shapes, st.sampled_from([2, 3, 5]))
def test_decompressed_matrix_matches_copy_feats(seed, shape, method):
    matrix = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    options = ["--compress=true", f"--compression-method={method}"]
    compressed = run_kaldi("copy-feats", *options, "ark:-", "ark:-", stdin=encode_archive(matrix))
    decompressed = run_kaldi("copy-feats", "ark:-", "ark:-", stdin=compressed)
    np.testing.assert_allclose(
        parse_archive(compressed)["key"], parse_archive(decompressed)["key"], atol=1e-5
    )


@given(
    st.lists(st.integers(-(2**31), 2**31 - 1), max_size=9), st.sampled_from(["ark:-", "ark,t:-"])
)
def test_integer_vector_round_trip_through_copy_int_vector(numbers, wspecifier):
    stream = BytesIO()
    for key in "ab":
        write_int_entry(stream, key, np.array(numbers, np.int32))
    copied = run_kaldi("copy-int-vector", "ark:-", wspecifier, stdin=stream.getvalue())
    actual = parse_archive(copied, read_ints)
    assert {key: ids.tolist() for key, ids in actual.items()} == {"a": numbers, "b": numbers}


@given(st.booleans(), st.integers(1, 60))
def test_truncated_matrix_raises_error(binary, byte_count):
    with pytest.raises(SenoneError, match="archive, k"):
        parse_archive(encode_archive(MATRIX, binary)[:byte_count])


@pytest.mark.parametrize(
    ("archive", "reader", "message"),
    [
        (b"key PKL" + pickle.dumps(MATRIX), read_floats, "not a matrix"),
        (b"key \0BFM " + struct.pack("<bibi", 4, 2**30, 4, 2**30), read_floats, "the limit is"),
        (encode_archive(MATRIX), read_ints, "not a vector of integers"),
    ],
)
def test_entry_of_unexpected_type_is_rejected(archive, reader, message):
    with pytest.raises(SenoneError, match=message):
        parse_archive(archive, reader)


def test_posteriors_are_rejected_as_integer_vectors():
    posteriors = run_kaldi("ali-to-post", "ark:-", "ark:-", stdin=b"key 1 2 3\n")
    with pytest.raises(SenoneError, match="not a vector of integers"):
        parse_archive(posteriors, read_ints)


@pytest.mark.parametrize(
    ("wspecifier", "rspecifier"),
    [
        ("ark:a", "ark:a"),
        ("ark,t:a", "ark:a"),
        ("ark,scp:a,b", "scp:b"),
        ("ark,t,scp:a,b", "scp:b"),
        ("scp:targets", "scp:targets"),
        ("ark:| gzip -c > a.gz", "ark:gzip -dc a.gz |"),
    ],
)
def test_kaldi_reads_output_of_each_wspecifier_type(tmp_path, monkeypatch, wspecifier, rspecifier):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "targets").write_text("x x.mat\ny y.mat\n")
    with open_matrix_writer(wspecifier) as write_matrix:
        write_matrix("x", MATRIX)
        write_matrix("y", -MATRIX)
    actual = parse_archive(run_kaldi("copy-feats", rspecifier, "ark:-"))
    np.testing.assert_array_equal([actual["x"], actual["y"]], [MATRIX, -MATRIX])


def test_failing_output_pipe_raises_error():
    with (
        pytest.raises(SenoneError, match="bash failed"),
        open_matrix_writer("ark:| cat; exit 3") as write_matrix,
    ):
        write_matrix("x", MATRIX)


def test_scp_supports_ranges_and_commands(tmp_path):
    (tmp_path / "a.ark").write_bytes(encode_archive(MATRIX))
    (tmp_path / "a.gz").write_bytes(gzip.compress(encode_archive(MATRIX)[4:]))
    lines = f"x {tmp_path / 'a.ark'}:4[1:2,0:1]\ny gzip -dc {shlex.quote(str(tmp_path))}/a.gz |\n"
    (tmp_path / "feats.scp").write_text(lines)
    actual = dict(read_indexed_matrices(tmp_path / "feats.scp"))
    np.testing.assert_array_equal(actual["x"], MATRIX[1:3, :2])
    np.testing.assert_array_equal(actual["y"], MATRIX)
