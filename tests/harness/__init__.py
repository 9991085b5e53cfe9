"""Helpers for testing the `pulse` program as a user runs it. tests/e2e/conftest.py has fixtures.

def test_example(pulse, run, tmp_path):
    pulse("publish", run[0], "stream")                  # In tmp_path; must exit with 0
    assert pulse.json("pull", "stream", "out")["version"] == 0
    assert files_of(tmp_path / "out") == files_of(run[0])
    assert "no such" in pulse.fails("pull", "stream", "out", "--pin", "x", code="not_found")

    follower = pulse.start("pull", "stream", "out", "--follow", "--json")
    follower.wait_for_version(0)
    assert follower.stop() == 0
"""

from .checkpoints import files_of, flip_bit, write_run, write_safetensors
from .program import Process, Program, find_program, wait_until
from .remote import Remote, ServiceRemote

__all__ = [
    "Process",
    "Program",
    "Remote",
    "ServiceRemote",
    "files_of",
    "find_program",
    "flip_bit",
    "wait_until",
    "write_run",
    "write_safetensors",
]
