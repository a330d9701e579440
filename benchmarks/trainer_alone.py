"""Cross-entropy training speed on synthetic frames. It needs no Kaldi."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steps_py.cli.command import run_script
from steps_py.core.config import define_option
from steps_py.criteria.cross_entropy import TrainSettings, fit_network
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import configure_process
from steps_py.models.config import InputConfig, NetworkConfig
from steps_py.records.step import Step
from steps_py.train.array_store import open_array_stores
from steps_py.train.config import AugmentationConfig, BatchConfig, OptimiserConfig, ScheduleConfig
from steps_py.train.dataset import Dataset

UTTERANCE_FRAMES, DIMENSION, EPOCHS = 1250, 40, 3


@dataclass(frozen=True)
class DataSize:
    frames: int = define_option(2_000_000, "frames in an epoch", least=UTTERANCE_FRAMES)
    pdfs: int = define_option(2000, "outputs of the network", least=2)


def run_benchmark(
    size: DataSize,
    architecture: NetworkConfig,
    augmentation: AugmentationConfig,
    batching: BatchConfig,
    optimiser: OptimiserConfig,
    compute: ComputeConfig,
) -> None:
    """Train for three epochs, and print the last one's speed, reading from disk included."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((size.pdfs, DIMENSION), np.float32)
    schedule = ScheduleConfig("linear", EPOCHS)
    settings = TrainSettings(
        InputConfig(), architecture, augmentation, batching, optimiser, schedule
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        open_array_stores(Path(directory)) as open_store,
    ):
        root = Path(directory)
        step = Step(root, root, root, root, root)
        training, validation = open_store("training"), open_store("validation")
        datasets = Dataset(training), Dataset(validation)
        for data, utterances in zip(datasets, (size.frames // UTTERANCE_FRAMES, 8), strict=True):
            for index in range(utterances):
                labels = rng.integers(size.pdfs, size=UTTERANCE_FRAMES // 5, dtype=np.int32).repeat(
                    5
                )
                noise = rng.standard_normal((UTTERANCE_FRAMES, DIMENSION), np.float32)
                data.add_utterance(str(index), centres[labels] + noise, labels)
        fit_network(step, settings, configure_process(compute), None, datasets, size.pdfs)
    speed = step.metadata["history"]["train"][-1]["frames_per_second"]
    print(f"{step.metadata['compute']}: {speed:,.0f} frames/s")


if __name__ == "__main__":
    run_script(run_benchmark)
