"""Settings of the device and the precision."""

from dataclasses import dataclass
from typing import Literal

from steps_py.core.config import define_option

Precision = Literal["auto", "int8", "bf16", "fp32"]


@dataclass(frozen=True)
class ComputeConfig:
    """The device, precision and thread count. Changing them does not rerun a finished step."""

    device: Literal["auto", "cpu", "cuda"] = define_option(
        "auto", "auto selects a GPU if one is available"
    )
    precision: Precision = define_option("auto", "of matrix products; auto selects the fastest")
    use_gpu: Literal["yes", "no", "optional", "wait"] | None = define_option(
        None, "Kaldi's --device"
    )
    threads: int | None = define_option(None, "CPU threads (default: one per core)", least=1)
