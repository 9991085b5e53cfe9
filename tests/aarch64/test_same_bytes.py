"""The Arm program, $PULSE_BIN, writes what the release preset's program writes here."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from golden.make_golden import CODECS
from harness import Program, files_of, find_program, write_safetensors

NATIVE = Path(__file__).parents[2] / "build/release/bin/pulse"
DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}
LEARNING_RATES = [1e-8, 1e-6, 1e-5, 1e-2]  # From hardly a change to all changed.


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    random = np.random.default_rng(0)
    shape = (301, 1023)
    masters, moves = random.standard_normal((2, *shape), np.float32)
    for step in (0, 1):
        tensors = {
            f"{name}.{rate}": (name, shape, (masters / 50 + step * rate * moves).astype(dtype))
            for name, dtype in DTYPES.items()
            for rate in LEARNING_RATES
        }
        raw = {key: (name, shape, array.tobytes()) for key, (name, _, array) in tensors.items()}
        write_safetensors(folder / str(step) / "model.safetensors", raw)
    return folder / "0", folder / "1"


@pytest.mark.parametrize("target", ["NEON", "SCALAR"])
@pytest.mark.parametrize("codec", CODECS)
def test_patches_are_the_same(checkpoints, codec, target, tmp_path):
    arm, native = (Program(path, tmp_path, tmp_path) for path in (find_program(), NATIVE))
    capped = {"env": {"PULSE_SIMD": target}}
    assert target in arm("--version", **capped).stdout

    native("diff", *checkpoints, "--codec", codec, "-o", "patches/native")
    arm("diff", *checkpoints, "--codec", codec, "-o", "patches/arm", **capped)
    digests = files_of(tmp_path / "patches")
    assert digests["arm"] == digests["native"]
    arm("apply", checkpoints[0], "patches/native", "-o", "applied", **capped)
    assert files_of(tmp_path / "applied") == files_of(checkpoints[1])
