from functools import cache
from pathlib import Path

import pytest

import senone
from steps_py.core.text import read_table
from tests.support import call_senone


@pytest.fixture(scope="session")
def speaker_files(work_directory):
    """The audio files of the first speaker of dev. Their stems are the utterance ids."""
    utterances = next(iter(read_table(work_directory / "data/dev/spk2utt").values())).split()
    return [
        Path(read_table(work_directory / "data/dev/wav.scp")[utterance]) for utterance in utterances
    ]


@pytest.fixture(scope="session")
def get_bundle(work_directory, tmp_path_factory):
    """A function from a system's name to its bundle, which has been moved since its export."""

    @cache
    def export_bundle(system):
        root = tmp_path_factory.mktemp(system)
        call_senone(
            "export", "--format", "bundle", work_directory / "exp" / system, root / "a/exported"
        )
        return (root / "a/exported").rename(root / "moved, $bundle")

    return export_bundle


@pytest.fixture(scope="session")
def recognizer(get_bundle):
    with senone.load_model(get_bundle("dnn_mmi")) as loaded:
        yield loaded
