"""Settings of the CRF."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from steps_py.core.config import define_option
from steps_py.criteria.lattice.config import LearningConfig
from steps_py.models.config import LayersConfig
from steps_py.train.config import BatchConfig, OptimiserConfig


@dataclass(frozen=True)
class CrfConfig(LearningConfig):
    states: Literal["senone", "phone"] = define_option(
        "senone", "whether a phone's outputs depend on the phone before it"
    )
    leaves: int = define_option(
        1000, "senone: the most outputs; each phone has at least two", least=2
    )
    frame_subsampling: int = define_option(
        3, "input frames for each output frame", least=1, below=9
    )
    tolerance: float = define_option(
        5, "input frames by which a boundary may differ from the alignment"
    )
    ce_weight: float = define_option(
        0.1, "weight of a second output's cross-entropy on the aligned pdfs"
    )
    output_penalty: float = define_option(5e-5, "L2 penalty on the outputs")
    top_rbm_iters: int = define_option(
        0, "epochs of an RBM over the top hidden units and the labels"
    )
    frozen_iters: int = define_option(0, "initial epochs with frozen hidden layers")
    num_iters: int = define_option(10, "epochs that train all parameters", least=1)
    data_cv: Path | None = define_option(None, "validation data, whose loss is logged")


@dataclass(frozen=True)
class CrfNetworkConfig(LayersConfig):
    hid_layers: int = define_option(
        0, "hidden layers on top of --dbn, a TDNN or a CNN; with none of these, 0 means 4"
    )
    hid_dim: int = define_option(512, "units in each hidden layer", least=1)
    activation: Literal["sigmoid", "tanh", "relu"] = define_option(
        "relu", "activation function of the hidden layers"
    )


@dataclass(frozen=True)
class CrfBatchConfig(BatchConfig):
    minibatch_size: int = define_option(2048, "output frames in each update", least=1)


@dataclass(frozen=True)
class CrfOptimiserConfig(OptimiserConfig):
    optimiser: Literal["sgd", "adamw", "muon"] = define_option("muon", "the optimiser")
    learn_rate: float = define_option(1e-5, "sgd: learning rate on the gradient summed over frames")
    step_size: float = define_option(0.002, "adamw, muon: peak learning rate")
