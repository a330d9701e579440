"""Device selection, and that each fast kernel is really dispatched. These tests need no Kaldi."""

import platform
import re
from pathlib import Path

import pytest
import torch

from steps_py.core.errors import SenoneError
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext, find_gpu_incompatibility
from steps_py.kernels.linear import apply_affine

CPUINFO = Path("/proc/cpuinfo")
# Read independently of torch, whose capability names could change between releases.
CPU_FLAGS = set(CPUINFO.read_text().split()) if CPUINFO.exists() else set()
CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def require_cpu_flags(*flags):
    return pytest.mark.skipif(not CPU_FLAGS.issuperset(flags), reason=f"the CPU lacks {flags}")


@pytest.mark.parametrize(
    ("precision", "source_type"),
    [
        pytest.param("fp32", "f32", marks=require_cpu_flags("avx2")),
        pytest.param("bf16", "bf16", marks=require_cpu_flags("avx512_bf16")),
        pytest.param("int8", "s8", marks=require_cpu_flags("avx512_vnni")),
    ],
)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fast paths are for x86-64")
def test_all_three_products_of_a_layer_use_optimised_onednn_kernels(capfd, precision, source_type):
    compute = DeviceContext.from_config(ComputeConfig("cpu", precision))
    inputs, weight, bias = (
        torch.randn(shape, requires_grad=True) for shape in [(256, 512), (384, 512), (384,)]
    )
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON), compute.enable_autocast():
        outputs = apply_affine(inputs, weight, bias)
        outputs.backward(torch.randn_like(outputs))
    products = [
        line
        for line in capfd.readouterr().out.splitlines()
        if re.search(",exec,cpu,(matmul|inner_product|gemm_api),", line)
    ]
    assert len(products) == 3, products
    for line in products:
        assert f"src:{source_type}" in line.replace("src_", "src:")
        assert ",ref" not in line


@require_cpu_flags("avx512_bf16", "avx512_vnni")
def test_auto_precision_selects_bf16_and_int8_where_the_cpu_has_them(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    compute = DeviceContext.from_config(ComputeConfig("cpu"))
    assert compute.precision == "bf16"
    expected = "bf16" if "amx_tile" in CPU_FLAGS else "int8"
    assert compute.choose_training_precision([1024**2] * 6, 10**6, 256).precision == expected


def test_from_config_leaves_thread_count_and_denormal_mode_unchanged():
    thread_count = torch.get_num_threads()
    torch.set_flush_denormal(False)
    DeviceContext.from_config(ComputeConfig("cpu", threads=thread_count + 1))
    assert torch.get_num_threads() == thread_count
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


def simulate_gpu(monkeypatch, capability, architectures):
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Simulated GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)


@pytest.mark.parametrize(
    ("capability", "architectures", "is_supported"),
    [
        ((6, 1), CUDA_13_ARCHITECTURES, False),
        ((7, 0), CUDA_13_ARCHITECTURES, False),
        ((7, 5), CUDA_13_ARCHITECTURES, True),
        ((8, 9), CUDA_13_ARCHITECTURES, True),
        ((13, 0), CUDA_13_ARCHITECTURES, False),
        ((13, 0), ["sm_90a", "compute_120"], True),
    ],
)
def test_gpu_support_follows_the_architecture_list(
    monkeypatch, capability, architectures, is_supported
):
    simulate_gpu(monkeypatch, capability, architectures)
    assert (find_gpu_incompatibility() is None) == is_supported


def test_unsupported_gpu_falls_back_to_the_cpu_unless_cuda_was_requested(monkeypatch, capsys):
    simulate_gpu(monkeypatch, (6, 1), CUDA_13_ARCHITECTURES)
    assert DeviceContext.from_config(ComputeConfig()).device.type == "cpu"
    (message,) = capsys.readouterr().err.splitlines()
    assert "compute capability 6.1" in message
    assert message.endswith("using the CPU")
    with pytest.raises(SenoneError, match="use --device cpu"):
        DeviceContext.from_config(ComputeConfig("cuda"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_real_gpu_is_selected_exactly_when_torch_has_kernels_for_it():
    compute = DeviceContext.from_config(ComputeConfig())
    assert (compute.device.type == "cuda") == (find_gpu_incompatibility() is None)
    assert torch.ones(3, device=compute.device).sum().item() == 3
