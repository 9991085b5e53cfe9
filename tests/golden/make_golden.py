"""Writes one of everything that the core stores: python tests/golden/make_golden.py PROGRAM FOLDER

It also needs `pulse_rl`, of the same build, on the path. Run it once for each new format, into a
new folder. The folders of a release never change.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import pulse_rl
from golden.checkpoints import STEPS, small_tensors, write_checkpoints, write_large_pair
from golden.two_ranks import publish_from_two_ranks

CODECS = ("context", "values", "values-lz4", "dense")
SPARSE_CODECS = CODECS[:-1]


def make_golden(program, folder):
    def pulse(*arguments):
        subprocess.run([program, *map(str, arguments)], cwd=folder, check=True, capture_output=True)

    write_checkpoints(folder / "checkpoints")
    for codec in CODECS:
        for step in (1, 2):
            pair = f"checkpoints/{step - 1}", f"checkpoints/{step}"
            options = "--codec", codec, *["--sha256"] * (step - 1)
            pulse("diff", *pair, "-o", f"patches/{codec}-{step}.patch", *options)
    with tempfile.TemporaryDirectory() as scratch:
        pair = write_large_pair(Path(scratch))
        for codec in SPARSE_CODECS:
            pulse("diff", *pair, "-o", f"patches/{codec}-large.patch", "--codec", codec)

    pulse("keygen", "key")
    for step in range(STEPS):
        options = "--step", 10 * step, "--key", "key", "--anchor-every", 3, "--state", "state"
        pulse("publish", f"checkpoints/{step}", "stream", *options, "--metadata", f"note=é{step}")
    pulse("pin", "stream", 2, "best", "--key", "key")

    pulse("pull", "stream", "pulled", "--version", 1, "--trust", "key.pub")
    with pulse_rl.Subscriber(folder / "stream", mirror=folder / "mirror") as subscriber:
        subscriber.stage(version=1).commit()
    shutil.rmtree(folder / "mirror/mirror-download", ignore_errors=True)

    # Garbage collection retires version 0, which leaves the anchor of version 1 as the only way in.
    versions = [small_tensors(step) for step in range(3)]
    publish_from_two_ranks(folder / "sharded", folder / "key", versions, anchor_at=1)
    pulse("gc", "sharded", "--keep-versions", 2, "--keep-anchors", 1)


if __name__ == "__main__":
    make_golden(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).absolute())
