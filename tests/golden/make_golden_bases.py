"""Writes streams of format 2: python tests/golden/make_golden_bases.py PROGRAM FOLDER

It also needs `pulse_rl`, of the same build, on the path. The folders of a release never change.
"""

import math
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from golden.checkpoints import small_tensors, weights_at
from golden.two_ranks import publish_from_two_ranks
from harness import write_safetensors
from servers.model_hub import ContentServer, ModelHub

STEPS = 4
# For each stream, the checkpoint that each of its versions has.
VERSIONS = {"on-checkpoint": [1, 2, 3, 2], "on-hub": [1], "detached": [1, 2], "fork": [2, 3]}


def tensors_at(step):
    """The base, at step 0, has a tensor that no version has, and lacks one. Step 3 has a NaN."""
    tensors = small_tensors(step) | {"large": weights_at(step, "BF16", (32, 64), one_in=60)}
    tensors["added" if step else "dropped"] = weights_at(step, "F16", (2, 8), one_in=9)
    scale = math.nan if step == 3 else 1.0
    return tensors | {"scale": ("F32", (2, 1), struct.pack("<2f", 1, scale))}


def make_golden_bases(program, folder):
    with (
        tempfile.TemporaryDirectory() as home,
        ContentServer() as content,
        ModelHub(content) as hub,
    ):

        def pulse(*arguments):
            command = [program, *map(str, arguments)]
            environment = {"HOME": home, "HF_ENDPOINT": hub.url}
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)

        def publish(stream, steps, base):
            for step in steps:
                options = "--base", base, "--key", "key", "--anchor-every", 2, "--step", step
                pulse("publish", f"checkpoints/{step}", stream, *options)

        for step in range(STEPS):
            write_safetensors(folder / f"checkpoints/{step}/model.safetensors", tensors_at(step))
            (folder / f"checkpoints/{step}/config.json").write_text("{}\n")
        pulse("keygen", "key")
        publish("on-checkpoint", (1, 2, 3), "checkpoints/0")
        pulse("revert", "on-checkpoint", 1, "--key", "key", "--seed", "checkpoints/0")
        hub.push("org/model", folder / "checkpoints/0")
        publish("on-hub", (1,), "hf://org/model")
        publish("detached", (1, 2), "checkpoints/0")
        pulse("detach", "detached", "--seed", "checkpoints/0")
        publish("fork", (2, 3), "detached@0")

    versions, bases = [tensors_at(step) for step in (1, 2)], [folder / "checkpoints/0"] * 2
    publish_from_two_ranks(folder / "sharded", folder / "key", versions, anchor_at=1, bases=bases)
    for lease in folder.glob("*/lease"):
        shutil.rmtree(lease)


if __name__ == "__main__":
    make_golden_bases(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).absolute())
