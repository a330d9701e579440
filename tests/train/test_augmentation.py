"""The effect of each augmentation option, on frames and on chunks."""

import pytest
import torch

from steps_py.train.augmentation import Augmentation
from steps_py.train.chunk_augmentation import ChunkAugmentation
from steps_py.train.config import AugmentationConfig

CHUNK_COUNT, CHUNK_LENGTH, BIN_COUNT, EXTRA_DIM = 400, 20, 16, 4


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def augment_chunks(chunks, **options):
    """Augment `chunks`, which broadcasts to (CHUNK_COUNT, CHUNK_LENGTH, BIN_COUNT + EXTRA_DIM)."""
    chunks = chunks.expand(CHUNK_COUNT, CHUNK_LENGTH, BIN_COUNT + EXTRA_DIM)
    lengths = torch.full([CHUNK_COUNT], CHUNK_LENGTH)
    augmentation = ChunkAugmentation(AugmentationConfig(**options), lengths, BIN_COUNT)
    return augmentation.augment_features(chunks.flatten(0, 1)[:, None].clone()).view(chunks.shape)


def test_default_options_leave_chunks_unchanged():
    chunks = torch.randn(CHUNK_COUNT, CHUNK_LENGTH, BIN_COUNT + EXTRA_DIM)
    torch.testing.assert_close(augment_chunks(chunks), chunks)


def test_warp_perturbs_unit_variance_features_by_its_value():
    windows = torch.randn(4096, 3, 40)
    augmented = Augmentation(AugmentationConfig(warp=0.2)).augment_features(windows.clone())
    assert (augmented - windows).std() == pytest.approx(0.2, rel=0.05)


def test_stretch_scales_each_windows_offsets_within_its_range():
    offsets = Augmentation(AugmentationConfig(stretch=0.2)).perturb_tempo(
        torch.tensor([-10, 0, 10]), 500
    )
    assert offsets[:, 2].unique().tolist() == [8, 9, 10, 11, 12]
    assert torch.equal(offsets[:, 0], -offsets[:, 2])
    assert not offsets[:, 1].any()


def test_frequency_warp_shifts_only_filterbanks_equally_within_a_chunk():
    ramp = torch.arange(BIN_COUNT + EXTRA_DIM).float()
    shifts = augment_chunks(ramp, frequency_warp=0.05) - ramp
    torch.testing.assert_close(shifts, shifts[:, :1].expand_as(shifts))
    assert 0.5 < shifts[..., :BIN_COUNT].abs().max() < 1.6 * 0.05 * BIN_COUNT
    assert shifts[..., [0, *range(BIN_COUNT - 1, BIN_COUNT + EXTRA_DIM)]].abs().max() < 1e-4


def test_colouring_adds_a_smooth_filter_to_filterbanks():
    offsets = augment_chunks(torch.zeros(1), colouring=0.3)[:, 0]
    assert offsets[:, :BIN_COUNT].std() == pytest.approx(0.22, abs=0.02)
    assert offsets[:, :BIN_COUNT].diff().std() < 0.05
    assert not offsets[:, BIN_COUNT:].any()


def test_extra_dropout_zeroes_all_extra_columns_of_some_chunks():
    augmented = augment_chunks(torch.ones(1), extra_dropout=0.3)
    chunk_means = augmented[..., BIN_COUNT:].mean((1, 2))
    assert chunk_means.unique().tolist() == [0, 1]
    assert chunk_means.mean() == pytest.approx(0.7, abs=0.07)
    assert (augmented[..., :BIN_COUNT] == 1).all()


def test_mixing_interpolates_towards_the_previous_chunk():
    indices = torch.arange(CHUNK_COUNT).float()[:, None, None]
    weights = (indices - augment_chunks(indices, mixing=0.3))[1:]
    assert [weights.min(), weights.mean(), weights.max()] == pytest.approx([0, 0.15, 0.3], abs=0.02)


def test_masks_zero_whole_frames_and_whole_columns():
    frame_means = augment_chunks(torch.ones(1), time_mask=0.1).mean(2)
    column_means = augment_chunks(torch.ones(1), feature_mask=0.1).mean(1)
    for means in (frame_means, column_means):
        assert means.unique().tolist() == [0, 1]
        assert means.mean() == pytest.approx(0.9, abs=0.03)
