"""Records in a step's output directory how its features, or its model's input, are made.

The command modules import this one, and frontend.discovery imports NumPy, so it is imported late.
"""

from pathlib import Path

from steps_py.data.config import FeatureConfig
from steps_py.frontend.serialisation import write_front_end
from steps_py.frontend.stages import Chain, Storage
from steps_py.records.step import Step

_FEATURE_CONFIGS = ("conf/mfcc.conf", "conf/fbank.conf")


def inherit_front_end(step: Step, source_directory: Path) -> None:
    """Record the chain of a data or model directory. Call it after writing any feats.scp."""
    from steps_py.frontend.discovery import describe_features, describe_model_input

    is_data = (source_directory / "utt2spk").exists()
    describe = describe_features if is_data else describe_model_input
    _record_chain(step, source_directory, describe(source_directory))


def extend_front_end(step: Step, data_directory: Path, stages: Chain) -> None:
    """Record that the features just stored are those of `data_directory` after `stages`."""
    from steps_py.frontend.discovery import describe_features

    _record_chain(step, data_directory, (*describe_features(data_directory), *stages, Storage()))


def _record_chain(step: Step, source_directory: Path, chain: Chain) -> None:
    from steps_py.frontend.discovery import list_archives

    step.copy_files(source_directory, *_FEATURE_CONFIGS)
    archive_names = {archive.name for archive in list_archives(step.staging_directory)}
    write_front_end(chain, archive_names, step.staging_directory, step.directory)


def find_feature_config(directory: Path) -> FeatureConfig | None:
    for config in (
        FeatureConfig("mfcc", directory / "conf/mfcc.conf"),
        FeatureConfig("fbank", directory / "conf/fbank.conf"),
    ):
        if config.feature_config and config.feature_config.exists():
            return config
    return None
