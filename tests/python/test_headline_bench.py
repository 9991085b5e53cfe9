"""benchmarks/headline.py on tiny checkpoints."""

import os
import subprocess
import sys

from harness import write_run


def test_both_parts_end_with_the_last_checkpoint(tmp_path, pytestconfig, monkeypatch):
    root = pytestconfig.rootpath
    monkeypatch.setenv("PYTHONPATH", str(root / "tests"), prepend=os.pathsep)
    run = write_run(tmp_path, 2)
    command = [sys.executable, root / "benchmarks/headline.py", *run, "--scratch", tmp_path]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "bit for bit" in printed
    assert "byte for byte" in printed
