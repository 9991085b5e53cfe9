"""Writes one of everything that PULSE stores: python tests/golden/make_golden.py PROGRAM FOLDER

Run it once for each new format, into a new folder. The old folders never change.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import write_safetensors

CODECS = ("context", "values", "values-lz4", "dense")
STEPS = 4


def write_checkpoints(folder):
    """Step 2 changes a side file, the shards and the tensors."""
    random = np.random.default_rng(1)
    weights = ((random.standard_normal(600, np.float32) * 0.02).view(np.uint32) >> 16).astype("<u2")
    for step in range(STEPS):
        weights[random.choice(weights.size, 12)] += 1
        first = {
            "layer.weight": ("BF16", (20, 30), weights.tobytes()),
            "empty": ("F32", (3, 0), b""),
        }
        second = {"count": ("I64", (), bytes([step] * 8)), "flags": ("U8", (3,), b"abc")}
        checkpoint = folder / str(step)
        if step < 2:
            write_safetensors(checkpoint / "model.safetensors", second | first, {"format": "pt"})
            (checkpoint / "notes.txt").write_text("Removed at step 2.\n")
        else:
            write_safetensors(checkpoint / "model.safetensors", first)
            write_safetensors(checkpoint / "head/model.safetensors", second)
        (checkpoint / "config.json").write_text(
            f'{{"model_type": "golden", "stage": {step // 2}}}\n'
        )


def make_golden(program, folder):
    def pulse(*arguments):
        subprocess.run([program, *map(str, arguments)], cwd=folder, check=True, capture_output=True)

    write_checkpoints(folder / "checkpoints")
    for codec in CODECS:
        for step in (1, 2):
            pair = f"checkpoints/{step - 1}", f"checkpoints/{step}"
            pulse(
                "diff",
                *pair,
                "-o",
                f"patches/{codec}-{step}.patch",
                "--codec",
                codec,
                *["--sha256"] * (step - 1),
            )
    with tempfile.TemporaryDirectory() as private:
        key = Path(private, "key")
        pulse("keygen", key)
        (folder / "key.pub").write_bytes(Path(private, "key.pub").read_bytes())
        for step in range(STEPS):
            options = "--step", 10 * step, "--key", key, "--anchor-every", 3, "--state", "state"
            pulse("publish", f"checkpoints/{step}", "stream", *options)
        pulse("pin", "stream", 2, "best", "--key", key)


if __name__ == "__main__":
    make_golden(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
