"""Training data: validated once, stored on disk, and streamed through a bounded shuffle buffer."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steps_py.core.progress import track_progress
from steps_py.core.skipped_utterances import check_skipped_utterances
from steps_py.data.datadir import DataDir
from steps_py.kaldi.alignments import are_lengths_compatible, check_alignment_lengths
from steps_py.kaldi.objects import Floats
from steps_py.kernels.device import copy_to_device
from steps_py.models.frames import Frames
from steps_py.models.inputs import FeaturePipeline, IvectorTable
from steps_py.train import distributed
from steps_py.train.array_store import DiskArrayStore
from steps_py.train.chunks import SequenceSampler
from steps_py.train.config import BatchConfig

_MAX_LENGTH_JITTER = 1.3


def get_shard_rows(frames: Frames) -> slice:
    """Return this rank's rows of `frames`. Chunks and sequences are not split."""
    if frames.sequence_lengths is None:
        return distributed.get_shard_slice(len(frames))
    boundaries = [0, *frames.get_group_lengths().cumsum(0).tolist()]
    groups = distributed.get_shard_slice(len(boundaries) - 1)
    return slice(boundaries[groups.start], boundaries[groups.stop])


class FrameBatch(NamedTuple):
    frames: Frames
    labels: Tensor

    @property
    def size(self) -> int:
        return len(self.labels)

    def get_rank_shard(self) -> "FrameBatch":
        rows = get_shard_rows(self.frames)
        return FrameBatch(self.frames.select_sequences(rows), self.labels[rows])


class Labels(NamedTuple):
    """One integer array for each utterance, and the directory that they were read from."""

    store: DiskArrayStore
    source_directory: Path

    def get_lengths(self) -> dict[str, int]:
        return {utterance: shapes[0][0] for utterance, shapes in self.store.iterate_shapes()}


@dataclass
class Dataset:
    """Each entry of `store` is an utterance's features and, optionally, its labels."""

    store: DiskArrayStore
    ivectors: IvectorTable = field(default_factory=IvectorTable)
    lengths: dict[str, int] = field(default_factory=dict)
    dimension: int = 0

    @property
    def frames(self) -> int:
        return sum(self.lengths.values())

    @property
    def input_dims(self) -> tuple[int, int]:
        return self.dimension - self.ivectors.dimension, self.ivectors.dimension

    def add_data_directory(
        self,
        data: DataDir,
        pipeline: FeaturePipeline,
        input_dims: tuple[int, int] | None,
        labels: Labels | None,
        whole_labels: bool = False,
    ) -> None:
        """Add the utterances of `data`, trimmed to the shorter of their features and `labels`.

        With `whole_labels`, shorter features are instead padded with their last frame.
        """
        frame_counts = dict.fromkeys(data.utterances_with_features, 0)
        entries = pipeline.read_inputs(data, self.ivectors, input_dims)
        label_counts = labels.get_lengths() if labels else {}
        for utterance, features in track_progress(
            entries, f"reading {data.path}", len(frame_counts), "utterances"
        ):
            frame_counts[utterance] = len(features)
            if labels is None:
                self.add_utterance(utterance, features)
            elif are_lengths_compatible(len(features), label_counts.get(utterance, 0)):
                (ids,) = labels.store.get_arrays(utterance)
                if whole_labels and len(features) < len(ids):
                    features = np.pad(features, [(0, len(ids) - len(features)), (0, 0)], "edge")
                self.add_utterance(utterance, features[: len(ids)], ids[: len(features)])
        if labels:
            context = f"{labels.source_directory} does not fit all of {data.path}"
            check_alignment_lengths(frame_counts, label_counts, context)
        else:
            skip_reasons = {
                key: "has no frames" for key, count in frame_counts.items() if not count
            }
            check_skipped_utterances(skip_reasons, len(frame_counts), str(data.path))

    def add_utterance(self, utterance: str, features: Floats, *labels: np.ndarray) -> None:
        self.store.put_arrays(utterance, [features, *labels])
        self.lengths[utterance], self.dimension = features.shape

    def compute_moments(self) -> tuple[Floats, Floats]:
        """Return the mean and the standard deviation of each dimension."""
        sums, square_sums = np.zeros((2, self.dimension))
        for utterance in self.lengths:
            features = self.store.get_arrays(utterance)[0].astype(np.float64)
            sums += features.sum(0)
            square_sums += np.einsum("td,td->d", features, features)
        mean = sums / self.frames
        deviation = np.sqrt(np.maximum(square_sums / self.frames - mean**2, 0))
        return mean.astype(np.float32), deviation.astype(np.float32)

    def iterate_groups(
        self, min_frames: float, rng: np.random.Generator | None
    ) -> Iterator[list[str]]:
        """Yield all utterance ids, shuffled by `rng`, in the shortest lists of `min_frames`."""
        utterances = list(self.lengths)
        group, frame_count = [], 0
        for index in rng.permutation(len(utterances)) if rng else range(len(utterances)):
            group.append(utterances[index])
            frame_count += self.lengths[utterances[index]]
            if frame_count >= min_frames:
                yield group
                group, frame_count = [], 0
        if group:
            yield group

    def load_utterances(self, utterances: Iterable[str], device: torch.device) -> FrameBatch:
        """Return the concatenated `utterances` on `device`. Missing labels are zeros."""
        features, *labels = zip(*map(self.store.get_arrays, utterances), strict=True)
        ids = np.concatenate(labels[0]) if labels else np.zeros(sum(map(len, features)), np.int8)
        return FrameBatch(
            Frames.from_utterances(features, device), copy_to_device(ids, device).long()
        )

    def iterate_buffers(
        self,
        config: BatchConfig,
        rng: np.random.Generator | None,
        device: torch.device,
        sort_by_length: bool = False,
    ) -> Iterator[FrameBatch]:
        """Yield all utterances, in buffers of about `config.randomizer_size` frames at most."""
        # Buffers are of equal size: a small last one would end each epoch on a few speakers.
        buffer_count = -(-self.frames // config.randomizer_size)
        groups = self.iterate_groups(self.frames / buffer_count, rng)
        # Sorting draws from `rng` between the caller's draws, so it cannot run ahead.
        if sort_by_length:
            groups = (self._sort_by_length(group, rng) for group in groups)
        elif torch.device(device).type == "cuda":
            return self.prefetch_buffers(groups, device)
        return (self.load_utterances(group, device) for group in groups)

    def prefetch_buffers(
        self, groups: Iterator[list[str]], device: torch.device
    ) -> Iterator[FrameBatch]:
        """Yield each of `groups` on `device`, while a thread reads the next one from disk."""
        with ThreadPoolExecutor(1) as reader:
            cpu = torch.device("cpu")
            futures = (reader.submit(self.load_utterances, group, cpu) for group in groups)
            next_future = next(futures, None)
            while next_future:
                (frames, labels), next_future = next_future.result(), next(futures, None)
                features, spans, labels = (
                    copy_to_device(tensor, device)
                    for tensor in (frames.features, frames.spans, labels)
                )
                yield FrameBatch(replace(frames, features=features, spans=spans), labels)

    def _sort_by_length(self, utterances: list[str], rng: np.random.Generator | None) -> list[str]:
        """Sort `utterances` to reduce padding, with jitter from `rng` so that batches vary."""
        jitter = rng.uniform(1, _MAX_LENGTH_JITTER, len(utterances)) if rng else 1
        lengths = np.array([self.lengths[utterance] for utterance in utterances])
        return [utterances[index] for index in np.argsort(lengths * jitter, stable=True)]

    def iterate_sequences(
        self, sampler: SequenceSampler, device: torch.device
    ) -> Iterator[FrameBatch]:
        """Yield the batches of chunks, or of whole utterances, that `sampler` selects."""
        for buffer, labels in self.iterate_buffers(
            sampler.config, sampler.rng, device, sampler.keeps_whole_utterances
        ):
            for _, frames in sampler.iterate_batches(buffer):
                yield FrameBatch(frames, labels[frames.spans[:, 0]])

    def iterate_shuffled(
        self, config: BatchConfig, epoch: int, device: torch.device
    ) -> Iterator[FrameBatch]:
        """Yield batches of `config.minibatch_size` frames, in the random order of `epoch`."""
        rng = np.random.default_rng([config.seed, epoch])
        batch_size = config.minibatch_size
        for frames, labels in self.iterate_buffers(config, rng, device):
            order = copy_to_device(rng.permutation(len(frames)), device)
            # A last batch of a few frames would have a noisy gradient.
            order = order[: max(len(order) - len(order) % batch_size, batch_size)]
            yield from map(
                FrameBatch,
                frames.select_frames(order).split_frames(batch_size),
                labels[order].split(batch_size),
            )
            del frames, labels

    def iterate_in_order(self, batch_size: int, device: torch.device) -> Iterator[FrameBatch]:
        """Yield all frames in their stored order, in batches of at most `batch_size`."""
        for utterances in self.iterate_groups(16 * batch_size, None):
            frames, labels = self.load_utterances(utterances, device)
            yield from map(FrameBatch, frames.split_frames(batch_size), labels.split(batch_size))
