"""Settings of networks and their inputs. Options named as in nnet1 have the same meaning."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from steps_py.core.config import define_option, format_flags
from steps_py.core.errors import SenoneError

Activation = Literal["sigmoid", "tanh", "relu"]
Output = Literal["loglike", "log-posterior", "posterior"]


@dataclass(frozen=True)
class IvectorConfig:
    ivector: str | None = define_option(None, "an rspecifier of per-utterance vectors to append")

    @property
    def files(self) -> list[Path]:
        """The step inputs: the archive, or the files that the rspecifier's command names."""
        text = self.ivector or ""
        names = [text.partition(":")[2], *(word.rpartition(":")[2] for word in text.split())]
        return [Path(name) for name in dict.fromkeys(names) if os.path.isfile(name)]


@dataclass(frozen=True)
class ModelFiles:
    """Files that override those of a model directory."""

    nnet: Path | None = define_option(None, "an nnet1 network file")
    feature_transform: Path | None = define_option(None, "its feature transform")
    class_frame_counts: Path | None = define_option(None, "a vector of pdf counts, for the priors")


@dataclass(frozen=True)
class ModelCodeConfig:
    """Permission to run a model's code. Changing it does not rerun a finished step."""

    trust_model_code: bool = define_option(False, "run the backbone.py of a model directory")


@dataclass(frozen=True, init=False)
class BackboneReference:
    """The value of --backbone. A step's record has the content of `path`, not its name.

    >>> BackboneReference("nets/my_net.py:Net").name, BackboneReference("tdnn").path
    ('Net', None)
    """

    path: Path | None
    name: str
    """A class in the file `path`, or the kind of a built-in backbone."""

    def __init__(self, text: str) -> None:
        file_name, separator, name = text.rpartition(":")
        if not name.isidentifier() or (separator and not file_name):
            raise ValueError("FILE.py:CLASS, or the name of a built-in backbone")
        object.__setattr__(self, "path", Path(file_name) if file_name else None)
        object.__setattr__(self, "name", name)

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.path else self.name


@dataclass(frozen=True)
class BackboneConfig:
    backbone: BackboneReference | None = define_option(
        None, "FILE.py:CLASS of your own nn.Module, or the name of a built-in backbone"
    )

    @property
    def files(self) -> list[Path]:
        """The step inputs. They must follow a step's other inputs, which are found by index."""
        return [self.backbone.path] if self.backbone and self.backbone.path else []


@dataclass(frozen=True)
class InputConfig:
    splice: int = define_option(5, "frames of context on each side")
    splice_step: int = define_option(1, "distance between the frames of the context", least=1)
    cmvn_opts: str | None = define_option(
        None, "apply per-speaker CMVN, with these apply-cmvn options"
    )
    delta_opts: str | None = define_option(None, "add deltas, with these add-deltas options")
    feature_transform: Path | None = define_option(
        None, "an nnet1 transform to use, with its options"
    )


@dataclass(frozen=True)
class LayersConfig(BackboneConfig):
    dbn: Path | None = define_option(
        None, "pre-trained layers: pretrain-dbn's directory, or an N.dbn"
    )
    rectify_dbn: bool = define_option(False, "convert the DBN's sigmoids to ReLUs")
    hid_layers: int = define_option(4, "hidden layers; with --dbn, those added on top")
    hid_dim: int = define_option(1024, "units in each hidden layer", least=1)
    activation: Activation = define_option("sigmoid", "activation function of the hidden layers")
    tdnn_dilations: tuple[int, ...] = define_option(
        (), "start with a TDNN: for each block, the distance between its three frames", least=1
    )
    tdnn_dim: int = define_option(512, "units in each block", least=1)
    tdnn_bottleneck: int = define_option(192, "units between the blocks", least=1)
    tdnn_channels: tuple[int, ...] = define_option(
        (), "filters of each convolution before the blocks, for filterbank features", least=1
    )
    tdnn_bins: int | None = define_option(
        None, "the first columns, which are filterbanks to convolve (default: all)", least=1
    )
    cnn_filters: int = define_option(0, "start with a CNN, of this many filters along frequency")
    cnn_sharing: Literal["full", "limited"] = define_option(
        "limited", "limited: filters for each band"
    )
    cnn_bins: int = define_option(40, "filterbanks in a frame", least=1)
    cnn_size: int = define_option(8, "bins that a filter spans", least=1)
    cnn_pool: int = define_option(4, "neighbouring positions that a band pools", least=1)
    cnn_shift: int = define_option(4, "bins from one band to the next", least=1)

    def __post_init__(self) -> None:
        for kind, switch in (("tdnn", "tdnn_dilations"), ("cnn", "cnn_filters")):
            changed_flags = [flag for flag in format_flags(self) if flag.startswith(f"--{kind}-")]
            if changed_flags and not getattr(self, switch):
                flag, required_flag = changed_flags[0].partition("=")[0], switch.replace("_", "-")
                raise SenoneError(f"{flag} has no effect without --{required_flag}")
        if self.tdnn_bins and not self.tdnn_channels:
            raise SenoneError("--tdnn-bins has no effect without --tdnn-channels")

    def get_backbone_descriptions(self) -> list[dict[str, Any]]:
        """Return the descriptions of the backbones that --cnn-filters and --tdnn-dilations add."""
        cnn = {
            "kind": "cnn",
            "bins": self.cnn_bins,
            "filters": self.cnn_filters,
            "size": self.cnn_size,
            "pool": self.cnn_pool,
            "shift": self.cnn_shift,
            "shared": self.cnn_sharing == "full",
        }
        tdnn = {
            "kind": "tdnn",
            "channels": self.tdnn_channels,
            "bottleneck": self.tdnn_bottleneck,
            "width": self.tdnn_dim,
            "dilations": self.tdnn_dilations,
            "bins": self.tdnn_bins,
        }
        return [cnn] * bool(self.cnn_filters) + [tdnn] * bool(self.tdnn_dilations)


@dataclass(frozen=True)
class NetworkConfig(LayersConfig):
    bn_dim: int | None = define_option(None, "add a linear bottleneck, and one more layer", least=1)
    sparsity: float = define_option(0, "fraction of --nnet-init's weights to prune", below=1)
    nnet_init: Path | None = define_option(None, "a whole network to start from")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dbn and self.nnet_init:
            raise SenoneError("--dbn and --nnet-init both give the initial network; choose one")
        if self.sparsity and not self.nnet_init:
            raise SenoneError("--sparsity prunes a trained network; give it by --nnet-init")


@dataclass(frozen=True)
class ForwardConfig:
    output: Output = define_option(
        "loglike", "loglike is the log-posterior minus the scaled log prior"
    )
    prior_scale: float | None = define_option(
        None, "factor on the log priors (default: the model's)"
    )


@dataclass(frozen=True)
class ExtractionConfig:
    remove_last_components: int = define_option(
        4, "as nnet1 counts them; 4 reach --bn-dim's bottleneck"
    )
