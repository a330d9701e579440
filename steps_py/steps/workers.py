"""Commands that only senone's own jobs call."""

from pathlib import Path

from steps_py.data.config import AdditiveNoiseConfig, ChannelConfig
from steps_py.kernels.config import ComputeConfig
from steps_py.models.config import ExtractionConfig, IvectorConfig, ModelCodeConfig


def run_job(plan: str, number: int) -> None:
    """Run one job of a plan, under a launcher."""
    from steps_py.kaldi.execution.jobs import run_planned_job

    run_planned_job(plan, number)


def print_wav_archive(
    data: Path,
    rate: int,
    *,
    noise: AdditiveNoiseConfig = AdditiveNoiseConfig(),
    channels: ChannelConfig = ChannelConfig(),
) -> None:
    """Write a data directory's audio to standard output, as an archive of WAVs."""
    from steps_py.data.datadir import DataDir
    from steps_py.data.recordings import write_wav_archive
    from steps_py.kaldi.archive import open_binary_stdout

    with open_binary_stdout() as stream:
        write_wav_archive(DataDir(data, "wav.scp"), rate, channels.channel, noise.snr, stream)


def print_hidden_archive(
    model_dir: Path,
    data: Path,
    *,
    config: ExtractionConfig = ExtractionConfig(),
    ivectors: IvectorConfig = IvectorConfig(),
    code: ModelCodeConfig = ModelCodeConfig(),
    compute: ComputeConfig = ComputeConfig(),
) -> None:
    """Write a hidden layer's outputs to standard output, as an archive."""
    from steps_py.data.datadir import DataDir
    from steps_py.kaldi.archive import open_matrix_writer
    from steps_py.kernels.device import configure_process
    from steps_py.models.extraction import FeatureExtractor
    from steps_py.models.inputs import IvectorTable
    from steps_py.models.model import load_model

    model = load_model(model_dir, trust_model_code=code.trust_model_code)
    removed_count = config.remove_last_components
    inputs = model.pipeline.read_inputs(
        DataDir(data), IvectorTable(ivectors.ivector), model.network.input_dims
    )
    extractor = FeatureExtractor(model, removed_count, configure_process(compute))
    with open_matrix_writer("ark:-") as write:
        for utterance, features in inputs:
            write(utterance, extractor.compute_features(features))


def check_archive(data: Path) -> None:
    """Copy an archive of features computed from DATA, and fail at NaN or infinity."""
    from steps_py.data.features import copy_finite_features

    copy_finite_features(data)
