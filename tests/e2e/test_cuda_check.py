"""The program behind `make cuda-check`."""

import os
import subprocess
from pathlib import Path

import numpy as np

from harness import write_safetensors

PROGRAM = Path(__file__).parents[2] / "build/release/bin/cuda_check"


def cuda_check(tmp_path, old, new):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [PROGRAM, old, new, tmp_path / "from-gpu"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_its_patch_is_the_programs(pulse, run, tmp_path):
    done = cuda_check(tmp_path, run[0], run[1])
    assert done.returncode == 0, done.stderr
    assert "stand-in" in done.stdout
    pulse("diff", run[0], run[1], "-o", "from-cpu")
    assert (tmp_path / "from-gpu").read_bytes() == (tmp_path / "from-cpu").read_bytes()


def test_tensors_may_come_go_and_be_of_any_dtype(tmp_path):
    data = np.random.default_rng(0).bytes(6000)
    moved = data[:100] + b"\x07" + data[101:]
    kept = {"packed": ("F6_E2M3", [8000]), "wide": ("C64", [750]), "half": ("F16", [3000])}
    for name, content, other in (("old", data, "gone"), ("new", moved, "added")):
        tensors = {key: (*form, content) for key, form in kept.items()}
        tensors |= {other: ("U8", [6000], data), "empty": ("F32", [0], b"")}
        write_safetensors(tmp_path / f"{name}.safetensors", tensors)
    done = cuda_check(tmp_path, tmp_path / "old.safetensors", tmp_path / "new.safetensors")
    assert done.returncode == 0, done.stderr
    assert "it gives NEW" in done.stdout


def test_a_missing_checkpoint_is_named(run, tmp_path):
    done = cuda_check(tmp_path, run[0], tmp_path / "absent")
    assert done.returncode == 1
    assert "absent" in done.stderr
