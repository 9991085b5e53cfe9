"""The kernels, compiled by the NVRTC that PyTorch brings, as at their first use on a GPU."""

import re

import pytest
import torch

import pulse_rl
from pulse_rl import _core
from pulse_rl._arrays import devices

KERNELS = {
    "scan_chunks",
    "count_members",
    "take_steps",
    "copy_bytes",
    "scatter_changes",
    "take_crc",
    "loco_tiles",
    "loco_write",
    "loco_read",
}


@pytest.fixture
def nvrtc():
    if torch.version.cuda is None:
        pytest.skip("needs a PyTorch that is built for CUDA")
    return devices.cuda_libraries()[1]


@pytest.mark.parametrize(
    "architecture", [90, *(pytest.param(other, marks=pytest.mark.slow) for other in (80, 100))]
)
def test_every_kernel_compiles_with_no_spill(architecture, nvrtc):
    code, log = _core.compile_kernels(nvrtc, architecture)
    assert code.startswith(b"\x7fELF")
    assert set(re.findall(rf"entry function '(\w+)' for 'sm_{architecture}'", log)) == KERNELS
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)) == {"0"}
    assert max(map(int, re.findall(r"(\d+) bytes smem", log))) <= 16 << 10
    assert "warning" not in log


def test_a_gpu_that_nvrtc_does_not_know_is_refused_with_its_reason(nvrtc):
    with pytest.raises(pulse_rl.UnsupportedError, match="gpu-architecture"):
        _core.compile_kernels(nvrtc, 11)
