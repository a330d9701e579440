import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steps_py.core.errors import SenoneError
from steps_py.data.datadir import DataDir
from steps_py.models.backbones.dropout import PooledDropout
from steps_py.models.frames import Frames
from steps_py.models.inputs import FeaturePipeline
from steps_py.train.array_store import DiskArrayStore
from steps_py.train.augmentation import Augmentation
from steps_py.train.config import AugmentationConfig, BatchConfig
from steps_py.train.dataset import Dataset, Labels
from tests.support import parse_archive, run_failing_command, run_kaldi, write_feature_dir

CPU = torch.device("cpu")


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(0, 5))
def test_windows_equal_splice_feats(lengths, context):
    utterances = [
        np.arange(2 * n, dtype=np.float32).reshape(n, 2) + 100 * i for i, n in enumerate(lengths)
    ]
    text = "".join(
        f"u{i} [\n" + "\n".join(f"{a} {b}" for a, b in matrix) + " ]\n"
        for i, matrix in enumerate(utterances)
    )
    options = (f"--left-context={context}", f"--right-context={context}", "ark:-", "ark:-")
    expected = np.concatenate(
        list(parse_archive(run_kaldi("splice-feats", *options, stdin=text.encode())).values())
    )
    windows = Frames.from_utterances(utterances, CPU).splice_windows(
        torch.arange(-context, context + 1)
    )
    np.testing.assert_array_equal(windows.flatten(1), expected)


def test_epoch_shuffles_frames_with_labels_through_bounded_buffer(tmp_path):
    with DiskArrayStore(tmp_path / "store") as store:
        data = Dataset(store)
        for index, ids in enumerate(np.arange(4000).reshape(100, 40)):
            data.add_utterance(str(index), ids[:, None].astype(np.float32), ids)
        first, second = (
            list(data.iterate_shuffled(BatchConfig(8, 400), epoch, CPU)) for epoch in (0, 1)
        )
    for frames, labels in first:
        assert len(frames.features) <= 400
        assert frames.splice_windows(torch.tensor([0])).flatten().tolist() == labels.tolist()
    order = torch.cat([batch.labels for batch in first])
    assert sorted(order.tolist()) == list(range(4000))
    assert (order.diff() == 1).sum() < 100
    assert first[0].labels.tolist() != second[0].labels.tolist()


def test_augmentation_preserves_mean_and_differs_between_batches():
    torch.manual_seed(0)
    augmentation = Augmentation(AugmentationConfig(time_mask=0.1, feature_mask=0.2))
    dropout = PooledDropout()
    dropout.set_probability(0.25)
    first, second = (dropout(torch.ones(512, 256)) for _ in range(2))
    masked = augmentation.augment_features(torch.ones(4096, 5, 8))
    assert not torch.equal(first, second)
    assert [first.mean(), masked.mean()] == pytest.approx([1, 1], abs=0.02)
    zero_fractions = [(values == 0).float().mean() for values in (first, masked)]
    assert zero_fractions == pytest.approx([0.25, 1 - 0.9 * 0.8], abs=0.01)


def load_dataset_lengths(tmp_path, label_lengths, corruption=0.0):
    matrices = {f"u{n:02}": np.ones((30, 2)) for n in range(20)}
    matrices["u07"][3] += corruption
    source = DataDir(write_feature_dir(tmp_path, matrices))
    with DiskArrayStore(tmp_path / "data") as store, DiskArrayStore(tmp_path / "labels") as labels:
        for name, length in zip(matrices, label_lengths, strict=False):
            labels.put_arrays(name, [np.zeros(length, np.int32)])
        data = Dataset(store)
        data.add_data_directory(source, FeaturePipeline(), None, Labels(labels, tmp_path / "ali"))
    return data.lengths


def test_small_mismatches_are_trimmed_and_a_few_large_ones_skipped(tmp_path, capsys):
    lengths = load_dataset_lengths(tmp_path, [26, 34, 25, *[30] * 16])
    assert [lengths.get(f"u{n:02}") for n in (0, 1, 2, 19)] == [26, 30, None, None]
    assert (
        "2 of 20 utterances are skipped; u02 has 30 frames but 25 labels" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("label_lengths", "corruption", "message"),
    [
        ([10] * 20, 0, "differ by about 3x"),
        ([30] * 10, 0, "u10 has no alignment. That is more than 10%"),
        ([30] * 20, np.nan, "u07 has features that are NaN"),
    ],
)
def test_invalid_labels_or_features_raise_error(tmp_path, label_lengths, corruption, message):
    with pytest.raises(SenoneError, match=message):
        load_dataset_lengths(tmp_path, label_lengths, corruption)


def test_feature_dimension_mismatch_is_rejected_before_writing_output(
    work_directory, tmp_path, capsys
):
    data_dir = write_feature_dir(tmp_path / "data", {"u": np.ones((30, 13))})
    (tmp_path / "ark").write_text("existing")
    message = run_failing_command(
        capsys,
        "forward",
        "--overwrite=true",
        work_directory / "exp/dnn",
        data_dir,
        f"ark:{tmp_path}/ark",
    )
    assert "has 13 dimensions, but the network takes 40" in message
    assert (tmp_path / "ark").read_text() == "existing"
