"""Settings of pre-training. Options named as in nnet1 have the same meaning."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError
from steps_py.models.config import Activation
from steps_py.train.config import BatchConfig


@dataclass(frozen=True)
class AdamConfig:
    num_iters: int = define_option(1, "autoencoders, growing: epochs for each layer", least=1)
    step_size: float = define_option(0.001, "autoencoders, growing: Adam's peak learning rate")


@dataclass(frozen=True)
class DbnConfig(AdamConfig):
    method: Literal["rbm", "denoising", "contractive", "sparse", "growing", "none"] = define_option(
        "rbm", "RBMs; one of three autoencoders; discriminative growing; or scaled random weights"
    )
    extra_data: Path | None = define_option(
        None, "more features to learn from, without transcripts"
    )
    ali: Path | None = define_option(None, "growing: the alignments of DATA")
    activation: Activation = define_option(
        "sigmoid", "the activation function; an RBM's is sigmoid"
    )
    corruption: float = define_option(
        0.25, "denoising: fraction of the inputs that is zeroed", below=1
    )
    contraction: float = define_option(1.0, "contractive: weight of the Jacobian's squared norm")
    sparsity_target: float = define_option(
        0.1, "sparse: target mean activation", positive=True, below=1
    )
    sparsity_weight: float = define_option(0.5, "sparse: weight of the KL divergence penalty")
    nn_depth: int = define_option(6, "layers in the stack", least=1)
    hid_dim: int = define_option(2048, "units in each hidden layer", least=1)
    rbm_iter: int = define_option(
        1, "epochs for each RBM; a Gaussian RBM gets twice as many", least=1
    )
    rbm_lrate: float = define_option(0.4, "learning rate of binary RBMs, on the averaged gradient")
    rbm_lrate_low: float = define_option(0.01, "learning rate of a Gaussian RBM")
    rbm_l2penalty: float = define_option(0.0002, "weight decay")
    param_stddev_first: float = define_option(
        0.1, "standard deviation of the first RBM's initial weights"
    )
    param_stddev: float = define_option(
        0.1, "standard deviation of the other RBMs' initial weights"
    )
    input_vis_type: Literal["gauss", "bern"] = define_option(
        "gauss", "the first RBM's visible units"
    )
    rbm_frames: int | None = define_option(None, "end each epoch after this many frames", least=1)

    def __post_init__(self) -> None:
        if self.method == "growing" and not self.ali:
            raise SenoneError("--method growing learns from alignments; give --ali")
        if self.extra_data and self.method in ("growing", "none"):
            raise SenoneError(f"--method {self.method} does not support --extra-data")
        if self.method == "rbm" and self.activation != "sigmoid":
            raise SenoneError("an RBM's units are sigmoids; see --rectify-dbn of `senone train`")

    def limit_epoch_frames(self, available: int) -> int:
        return min(self.rbm_frames or available, available)


@dataclass(frozen=True)
class BottleneckConfig(AdamConfig):
    num_iters: int = define_option(1, "epochs", least=1)
    step_size: float = define_option(0.003, "Adam's peak learning rate")
    hid_dim: int = define_option(128, "units on each side of the bottleneck", least=1)
    bn_dim: int = define_option(40, "units in the bottleneck", least=1)


@dataclass(frozen=True)
class RbmBatchConfig(BatchConfig):
    minibatch_size: int = define_option(100, "frames in each update", least=1)
