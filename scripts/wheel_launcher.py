"""Becomes the `pulse` program, which lies beside the wheel's libraries.

auditwheel's own launcher does not find it after `pip install --user` or `--target`.
"""

# Importing pathlib would slow every start.
# ruff: noqa: PTH110, PTH118
import os
import sys

if __name__ == "__main__":
    for folder in sys.path:
        program = os.path.join(folder, "pulse_rl.scripts", "pulse")
        if os.path.exists(program):
            os.execv(program, sys.argv)
    sys.exit("pulse: the pulse-rl package is not on Python's path")
