"""Runs `pulse bench` on one thread, on 0.5 GB of sync.py's weights. The program must be on PATH.

    python benchmarks/gpu/against_memcmp.py

The exit status is 1 if a target is missed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from backend import Backend
from figures import Figure, report
from safetensors.torch import save_file
from sync import Run, first_weights, train


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        old, new = (Path(folder) / f"{name}.safetensors" for name in ("old", "new"))
        state = first_weights(Backend.best(), Run(matrices=15, steps=1, stream=Path(folder)))
        save_file(state, old)
        train(state, 1)
        save_file(state, new)
        codecs = ["--codec", "context", "--codec", "values"]
        command = ["pulse", "bench", str(old), str(new), "--threads", "1", "--json", *codecs]
        found = json.loads(subprocess.check_output(command))
    context, values = found["codecs"]
    detail = f"{found['simd']}, memcmp {found['memcmp_seconds'] * 1e3:.0f} ms"
    return report(
        Figure(f"{row['codec']} {call} / memcmp", row[f"{call}_over_memcmp"], "x", 2, detail)
        for row, call in ((context, "diff"), (context, "apply"), (values, "diff"))
    )


if __name__ == "__main__":
    sys.exit(main())
