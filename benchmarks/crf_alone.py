"""CRF (LF-MMI) training speed and GPU utilisation on synthetic frames. It needs no Kaldi."""

import dataclasses
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from steps_py.cli.command import run_script
from steps_py.core.config import define_option
from steps_py.criteria.crf.config import (
    CrfBatchConfig,
    CrfConfig,
    CrfNetworkConfig,
    CrfOptimiserConfig,
)
from steps_py.criteria.crf.train import CrfSettings, fit_crf, make_frame_labels
from steps_py.criteria.crf.units import PhoneClasses, Units
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import configure_process
from steps_py.methods.rbm_stack import add_top_rbm
from steps_py.models.config import InputConfig
from steps_py.records.step import Step
from steps_py.train.array_store import DiskArrayStore
from steps_py.train.config import AugmentationConfig
from steps_py.train.dataset import Dataset, FrameBatch

EPOCH_COUNT = 3
_PHONES_PER_UTTERANCE = 150
_MIN_PHONE_FRAMES, _MAX_PHONE_FRAMES = 3, 13


@dataclass(frozen=True)
class CorpusSize:
    utterances: int = define_option(1500, "utterances, of about 1,200 frames each", least=1)
    phones: int = define_option(41, "phones", least=2)
    pdfs: int = define_option(2000, "pdfs of the alignments", least=2)
    feature_dim: int = define_option(80, "feature dimensions", least=1)


def add_synthetic_utterances(data: Dataset, size: CorpusSize, config: CrfConfig) -> Units:
    """Fill `data` with random phone sequences, whose frames are Gaussian around a phone's mean."""
    rng = np.random.default_rng(0)
    shape = size.utterances, _PHONES_PER_UTTERANCE
    all_phones = rng.integers(size.phones, size=shape, dtype=np.int32)
    all_lengths = rng.integers(_MIN_PHONE_FRAMES, _MAX_PHONE_FRAMES + 1, shape, np.int32)
    segments = list(zip(all_phones, all_lengths, strict=True))
    class_of_phone = np.arange(size.phones, dtype=np.int32)
    classes = PhoneClasses(class_of_phone[:, None].tolist(), class_of_phone, 0)
    units = Units.from_alignments(config, classes, segments)
    means = rng.standard_normal((size.phones, size.feature_dim), np.float32)
    for index, (phones, lengths) in enumerate(segments):
        pdfs = ((phones + size.phones * np.roll(phones, 1)) % size.pdfs).repeat(lengths)
        noise = rng.standard_normal((len(pdfs), size.feature_dim), np.float32)
        labels = make_frame_labels(units, config.frame_subsampling, pdfs, phones, lengths)
        data.add_utterance(str(index), means[phones.repeat(lengths)] + noise, labels)
    return units


@dataclass
class TimedDataset(Dataset):
    """Records when each pass over the data starts."""

    start_times: list[float] = field(default_factory=list)

    def iterate_buffers(self, *arguments: Any, **options: Any) -> Iterator[FrameBatch]:
        self.start_times.append(time.monotonic())
        return super().iterate_buffers(*arguments, **options)


@contextmanager
def sample_gpu_utilisation(device: torch.device) -> Iterator[dict[float, float]]:
    """Yield a map from times to the percentage that nvidia-smi reports. For a CPU it is empty."""
    samples: dict[float, float] = {}
    if device.type != "cuda":
        yield samples
        return
    gpu_id = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    options = ("--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100")
    command = ["nvidia-smi", f"--id={gpu_id}", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def read_samples() -> None:
            for line in process.stdout or ():
                samples[time.monotonic()] = float(line)

        reader = threading.Thread(target=read_samples)
        reader.start()
        try:
            yield samples
        finally:
            process.terminate()
            reader.join()


def run_benchmark(
    size: CorpusSize,
    config: CrfConfig,
    inputs: InputConfig,
    architecture: CrfNetworkConfig,
    augmentation: AugmentationConfig,
    batching: CrfBatchConfig,
    optimiser: CrfOptimiserConfig,
    compute: ComputeConfig,
) -> None:
    """Train for three epochs, and measure the last two, with data loading and checkpoints."""
    config = dataclasses.replace(config, num_iters=EPOCH_COUNT, frozen_iters=0, top_rbm_iters=0)
    settings = CrfSettings(config, inputs, architecture, augmentation, batching, optimiser)
    context = configure_process(compute)
    with tempfile.TemporaryDirectory() as directory, DiskArrayStore(Path(directory, "x")) as store:
        root, data = Path(directory), TimedDataset(store)
        step = Step(root, root, root, root, root)
        units = add_synthetic_utterances(data, size, config)
        with sample_gpu_utilisation(context.device) as samples:
            fit_crf(step, settings, context, None, (data, None), units, size.pdfs, add_top_rbm)
    # After the last epoch, the trainer starts another pass to compare the losses.
    start, end = data.start_times[1], data.start_times[EPOCH_COUNT]
    summary = f"{context}: {(EPOCH_COUNT - 1) * data.frames / (end - start):,.0f} input frames/s"
    if percentages := [value for moment, value in samples.items() if start <= moment <= end]:
        summary += f", GPU {fmean(percentages):.0f}% busy ({len(percentages)} samples)"
    print(summary)


if __name__ == "__main__":
    run_script(run_benchmark)
