"""The stages of a front end, and the Kaldi command that runs each.

Training steps and recognition both take their commands from these classes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from steps_py.core.errors import SenoneError
from steps_py.kaldi.execution.pipeline import Pipeline, ProcessSubstitution, make_command

_AUDIO_DEFAULTS = {
    "sample-frequency": "16000",
    "frame-length": "25",
    "frame-shift": "10",
    "num-mel-bins": "23",
    "low-freq": "20",
    "high-freq": "0",
    "window-type": "povey",
    "blackman-coeff": "0.42",
    "preemphasis-coefficient": "0.97",
    "remove-dc-offset": "true",
    "round-to-power-of-two": "true",
    "raw-energy": "true",
    "htk-compat": "false",
    "subtract-mean": "false",
}
_AUDIO_DEFAULTS_BY_KIND = {
    "mfcc": {"use-energy": "true", "num-ceps": "13", "cepstral-lifter": "22"},
    "fbank": {"use-energy": "false", "use-log-fbank": "true", "use-power": "true"},
}
_BOOLEAN_SPELLINGS = {"": "true", "t": "true", "1": "true", "f": "false", "0": "false"}


def resolve_options(options: tuple[str, ...], defaults: Mapping[str, str]) -> dict[str, str]:
    """Return the value of each option of `defaults` in one spelling, ignoring other options.

    >>> resolve_options(("--a=1.0", "--b_c", "--x=2"), {"a": "0", "b-c": "false", "d": "3"})
    {'a': '1', 'b-c': 'true', 'd': '3'}
    """
    values = dict(defaults)
    for option in options:
        name, _, value = option.removeprefix("--").partition("=")
        name, value = name.replace("_", "-").lower(), value.strip().lower()
        if defaults.get(name) in ("true", "false"):
            values[name] = _BOOLEAN_SPELLINGS.get(value, value)
        elif name in defaults:
            try:
                values[name] = f"{float(value):g}"
            except ValueError:
                values[name] = value
    return values


@dataclass(frozen=True)
class Stage:
    label: ClassVar[str]
    """The stage's name in messages."""

    def get_identity(self) -> dict[str, str]:
        """Return the known values that determine the feature space of the stage's output."""
        return {}

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class UnknownFeatures(Stage):
    """Stored features whose origin is not recorded. Only the first stage of a chain."""

    label = "unrecorded features"


@dataclass(frozen=True)
class AudioFeatures(Stage):
    kind: str
    options: tuple[str, ...] | None
    """The lines of the config of compute-KIND-feats, or None if they are not recorded."""

    def get_identity(self) -> dict[str, str]:
        """Return the options, except those such as --dither that preserve the feature space."""
        if self.options is None:
            return {"kind": self.kind}
        values = resolve_options(self.options, _AUDIO_DEFAULTS | _AUDIO_DEFAULTS_BY_KIND[self.kind])
        try:
            # A --high-freq that is not positive is an offset from the Nyquist frequency.
            if (high_frequency := float(values["high-freq"])) <= 0:
                values["high-freq"] = f"{float(values['sample-frequency']) / 2 + high_frequency:g}"
        except ValueError:  # compute-KIND-feats reports the invalid number.
            pass
        return {"kind": self.kind, **{f"--{name}": value for name, value in values.items()}}

    def get_option(self, name: str, default: str) -> str:
        """Return the value of the option `name`, such as sample-frequency, or `default`."""
        return resolve_options(self.options or (), {name: default})[name]

    @property
    def sample_rate(self) -> int:
        text = self.get_option("sample-frequency", _AUDIO_DEFAULTS["sample-frequency"])
        if not text.isdecimal() or not int(text):
            raise SenoneError(f"--sample-frequency must be a positive integer, got '{text}'")
        return int(text)

    @property
    def frame_shift(self) -> float:
        """The frame shift in seconds."""
        text = self.get_option("frame-shift", _AUDIO_DEFAULTS["frame-shift"])
        try:
            return float(text) / 1000
        except ValueError:
            raise SenoneError(f"--frame-shift must be a number, got '{text}'") from None

    def make_command(self, wav_archive: str = "ark:-") -> Pipeline:
        """Return the command that reads `wav_archive`, whose audio is mono and at `sample_rate`."""
        # The channel is selected when the audio is read, so the last option overrides --channel.
        options = (*(self.options or ()), "--channel=0")
        return make_command(f"compute-{self.kind}-feats", *options, wav_archive, "ark:-")

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Storage(Stage):
    """Kaldi's lossy compression, which features undergo when a step stores them."""

    label = "storage"

    def make_command(self, wspecifier: str = "ark:-", **options: object) -> Pipeline:
        return make_command("copy-feats", "ark:-", wspecifier, compress=True, **options)


@dataclass(frozen=True)
class _StageWithOptions(Stage):
    options: tuple[str, ...] = ()
    defaults: ClassVar[dict[str, str]]

    def get_identity(self) -> dict[str, str]:
        values = resolve_options(self.options, self.defaults)
        return {f"--{name}": value for name, value in values.items()}


@dataclass(frozen=True)
class Cmvn(_StageWithOptions):
    """Per-speaker normalisation."""

    label = "CMVN"
    defaults: ClassVar = {"norm-means": "true", "norm-vars": "false", "skip-dims": ""}

    @staticmethod
    def make_statistics_command(data_directory: Path, wspecifier: str) -> Pipeline:
        """Return the command that writes the statistics of each speaker of `data_directory`."""
        features, speakers = f"scp:{data_directory / 'feats.scp'}", data_directory / "spk2utt"
        return make_command("compute-cmvn-stats", features, wspecifier, spk2utt=f"ark:{speakers}")

    def make_command(self, data_directory: Path) -> Pipeline:
        """Return the command that reads the features and statistics of `data_directory`."""
        return make_command(
            "apply-cmvn",
            *self.options,
            f"scp:{data_directory / 'cmvn.scp'}",
            f"scp:{data_directory / 'feats.scp'}",
            "ark:-",
            utt2spk=f"ark:{data_directory / 'utt2spk'}",
        )


@dataclass(frozen=True)
class Splice(_StageWithOptions):
    label = "splicing"
    defaults: ClassVar = {"left-context": "4", "right-context": "4"}

    def make_command(self) -> Pipeline:
        return make_command("splice-feats", *self.options, "ark:-", "ark:-")


@dataclass(frozen=True)
class Deltas(_StageWithOptions):
    label = "deltas"
    defaults: ClassVar = {"delta-order": "2", "delta-window": "2", "truncate": "0"}

    def make_command(self) -> Pipeline:
        return make_command("add-deltas", *self.options, "ark:-", "ark:-")


@dataclass(frozen=True)
class ModelStage(Stage):
    """A stage whose parameters are files of `directory`."""

    directory: Path
    sha256: str | None = None
    """The digest of the file of `directory` that defines the stage, or None if it is not known."""

    def get_identity(self) -> dict[str, str]:
        return {"SHA-256": self.sha256} if self.sha256 else {}

    def __str__(self) -> str:
        return f"{self.label} of {self.directory}"


@dataclass(frozen=True)
class Transform(ModelStage):
    label = "LDA+MLLT"

    def make_command(self) -> Pipeline:
        return make_command("transform-feats", self.directory / "final.mat", "ark:-", "ark:-")


@dataclass(frozen=True)
class Fmllr(ModelStage):
    """Per-speaker transforms, estimated in a first pass by the GMM of `directory`."""

    label = "fMLLR"

    @staticmethod
    def make_command(
        data_directory: Path, transforms: str | ProcessSubstitution, features: str = "ark:-"
    ) -> Pipeline:
        speakers = f"ark:{data_directory / 'utt2spk'}"
        return make_command("transform-feats", transforms, features, "ark:-", utt2spk=speakers)


@dataclass(frozen=True)
class Bottleneck(ModelStage):
    """The output of the network of `directory` without its last `removed_components`."""

    removed_components: int = 0
    label = "bottleneck"

    def get_identity(self) -> dict[str, str]:
        return super().get_identity() | {"--remove-last-components": str(self.removed_components)}


@dataclass(frozen=True)
class Paste(Stage):
    """The output of the chain `first`, followed in each frame by the features so far."""

    first: tuple[Stage, ...]

    @staticmethod
    def make_command(first: str, second: str) -> Pipeline:
        return make_command("paste-feats", first, second, "ark:-", length_tolerance=2)

    def __str__(self) -> str:
        return f"pasted after ({format_chain(self.first)})"


Chain = tuple[Stage, ...]
UNKNOWN: Chain = (UnknownFeatures(),)


def iterate_stages(chain: Chain) -> Iterator[Stage]:
    """Yield the stages of `chain`, and after each Paste those of its other chain."""
    for stage in chain:
        yield stage
        if isinstance(stage, Paste):
            yield from iterate_stages(stage.first)


def drop_storage(chain: Chain) -> Chain:
    return tuple(stage for stage in chain if not isinstance(stage, Storage))


def format_chain(chain: Chain) -> str:
    return " > ".join(map(str, drop_storage(chain)))


def make_pipeline(stages: Chain, data_directory: Path) -> Pipeline:
    """Return the pipeline that applies `stages` to the stored features of `data_directory`.

    `stages` are an optional Cmvn, then any of Splice, Deltas and Transform.
    """
    if stages and isinstance(stages[0], Cmvn):
        pipeline, stages = stages[0].make_command(data_directory), stages[1:]
    else:
        pipeline = make_command("copy-feats", f"scp:{data_directory / 'feats.scp'}", "ark:-")
    for stage in stages:
        assert isinstance(stage, Splice | Deltas | Transform)
        pipeline |= stage.make_command()
    return pipeline
