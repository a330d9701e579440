"""The device and the precision of matrix products."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from steps_py.core.errors import SenoneError
from steps_py.core.machine import disable_heap_trimming
from steps_py.core.progress import log_message
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.linear import TRAINS_IN_INT8

_INT8_LAYER_WEIGHTS = 2**17
"""In a layer with fewer weights, quantisation takes as long as it saves."""
_INT8_EPOCH_WORK = 5e11
"""The minimum of weights times frames: several seconds, to amortise loading the kernels."""
_INT8_MINIBATCHES = range(64, 2**17)
"""All weights are quantised for each batch, and sums over a batch must fit in 32 bits."""
_INT8_THREADS = 4
"""The maximum thread count: quantisation is single-threaded."""


@dataclass(frozen=True)
class DeviceContext:
    """Parameters and their updates are always fp32; `dtype` is that of products."""

    device: torch.device
    dtype: torch.dtype
    int8: bool = False
    """Whether layers multiply in 8 bits instead. Convolutions and Muon keep to `dtype`."""
    allows_int8: bool = False
    """Whether the precision is `auto`, on a CPU where int8 can be faster than bf16."""

    @classmethod
    def from_config(cls, config: ComputeConfig) -> Self:
        """Select the device and the precision, and change no setting of the process."""
        kaldi_devices = {"yes": "cuda", "wait": "cuda", "no": "cpu"}
        requested_device = kaldi_devices.get(config.use_gpu or "", config.device)
        if requested_device == "cuda" and not torch.cuda.is_available():
            raise SenoneError("a GPU was requested, but torch finds no CUDA device")
        on_gpu = requested_device != "cpu" and torch.cuda.is_available()
        if on_gpu and (problem := find_gpu_incompatibility()):
            if requested_device == "cuda":
                raise SenoneError(f"{problem}; use --device cpu, or a torch built for this GPU")
            log_message(f"{problem}; using the CPU")
            on_gpu = False
        if on_gpu and config.precision == "int8":
            raise SenoneError("--precision int8 requires a CPU; omit it, or add --device cpu")
        bf16 = config.precision == "bf16" or (config.precision != "fp32" and _has_fast_bf16(on_gpu))
        dtype = torch.bfloat16 if bf16 else torch.float32
        allows_int8 = config.precision == "auto" and not on_gpu and _is_int8_faster_than_bf16()
        device = torch.device("cuda" if on_gpu else "cpu")
        return cls(device, dtype, config.precision == "int8", allows_int8)

    def choose_training_precision(
        self, weights: Sequence[int], frames: int, minibatch: int
    ) -> Self:
        """Select int8 if it is allowed and faster.

        `weights` has each layer's weight count. `frames` and `minibatch` are the frame counts of
        an epoch and a batch.
        """
        is_large = sum(weights) >= max(
            _INT8_LAYER_WEIGHTS * len(weights), _INT8_EPOCH_WORK / frames
        )
        is_faster = self.allows_int8 and is_large and minibatch in _INT8_MINIBATCHES
        return replace(self, int8=True) if is_faster else self

    @contextmanager
    def enable_autocast(self) -> Iterator[None]:
        token = TRAINS_IN_INT8.set(self.int8)
        try:
            with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
                yield
        finally:
            TRAINS_IN_INT8.reset(token)

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else "bf16" if self.dtype == torch.bfloat16 else "fp32"

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name()}, {self.precision}"
        return f"{torch.get_num_threads()} CPU threads, {self.precision}"


def configure_process(config: ComputeConfig) -> DeviceContext:
    """Set this process's thread count, denormal mode and allocator, and return the context.

    Only commands call this. Library code uses `DeviceContext.from_config`.
    """
    if config.threads:
        torch.set_num_threads(config.threads)
    disable_heap_trimming()
    # Saturated sigmoids produce denormal gradients, on which CPU arithmetic is slow.
    torch.set_flush_denormal(True)
    context = DeviceContext.from_config(config)
    if context.device.type == "cuda":
        # Backward passes then run on this thread, which has the CUDA context that cuBLAS needs.
        torch.autograd.set_multithreading_enabled(False)
    return context


def copy_to_device(values: np.ndarray | Tensor, device: torch.device | str) -> Tensor:
    """Return `values` on `device`, without waiting for a GPU's queued kernels.

    If `device` is the CPU, the result shares the memory of `values`.
    """
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def find_gpu_incompatibility() -> str | None:
    """Return a message if torch has no kernels for the current CUDA device, and else None."""
    if torch.version.cuda is None:  # ROCm names its architectures differently.
        return None
    # CUDA's initialisation would print torch's own multi-line warning about the same problem.
    with warnings.catch_warnings(action="ignore"):
        major, minor = torch.cuda.get_device_capability()
    architectures = torch.cuda.get_arch_list()
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures)):
        # A binary (sm) runs within its major version; PTX (compute) runs on all later devices.
        built = divmod(int(number), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return None
    return (
        f"{torch.cuda.get_device_name()} has compute capability {major}.{minor}, but torch "
        f"{torch.__version__} is built for {', '.join(architectures)}"
    )


def _has_fast_bf16(on_gpu: bool) -> bool:
    """Return whether bf16 is native. torch's emulation is many times slower than fp32."""
    if on_gpu:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _is_int8_faster_than_bf16() -> bool:
    """Return False with AMX, whose bf16 products are too fast for int8 to give a speed-up."""
    has_capability = torch.cpu.get_capabilities().get
    is_supported = (
        has_capability("avx512_bf16")
        and has_capability("avx512_vnni")
        and not has_capability("amx_tile")
    )
    return bool(is_supported) and torch.get_num_threads() <= _INT8_THREADS
