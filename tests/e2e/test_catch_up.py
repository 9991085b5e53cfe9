"""Fifty patches cost one pass over the checkpoint, by the kernel's count of the bytes moved."""

import pytest

from harness import Program, files_of, find_program, write_run

PATCHES = 50
# A shell's counts take in those of the children that it has waited for.
COUNTED = ["sh", "-c", '"$@" && cat /proc/$$/io >&2', "sh"]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A folder with a run's checkpoints, the patch to each, and its stream."""
    folder = tmp_path_factory.mktemp("history")
    pulse = Program(find_program(), folder, folder)
    run = write_run(folder, PATCHES + 1, rows=384)
    for step, checkpoint in enumerate(run):
        pulse("publish", checkpoint, "stream", "--state", "state", "--anchor-every", 1000)
        if step:
            pulse("diff", run[step - 1], checkpoint, "-o", f"{step}.patch")
    return folder


def bytes_moved(pulse, *arguments):
    lines = pulse(*arguments, wrapper=COUNTED).stderr.splitlines()
    counts = dict(line.split(": ") for line in lines if line.startswith(("rchar", "wchar")))
    return int(counts["rchar"]), int(counts["wchar"])


def copies_moved(pulse, history, patch_reads, *arguments):
    """Checkpoints read and written, besides what the patches and starting the program take."""
    size = (history / "0" / "model.safetensors").stat().st_size
    patches = sum(patch.stat().st_size for patch in history.glob("*.patch"))
    at_start, _ = bytes_moved(pulse, "--version")
    read, written = bytes_moved(pulse, *arguments)
    return (read - at_start - patch_reads * patches) / size, written / size


@pytest.mark.parametrize("threads", [1, 3])
def test_apply_reads_and_writes_the_checkpoint_once(pulse, history, tmp_path, threads):
    patches = [history / f"{step + 1}.patch" for step in range(PATCHES)]
    arguments = "apply", history / "0", *patches, "-o", "out", "--threads", threads
    # Each patch is read for its checksum, and then to decode it.
    assert copies_moved(pulse, history, 2, *arguments) == pytest.approx((1, 1), abs=0.1)
    assert files_of(tmp_path / "out") == files_of(history / str(PATCHES))


def test_pull_reads_and_writes_the_checkpoint_once(pulse, history, tmp_path):
    pulse("pull", history / "stream", "out", "--version", 0)
    arguments = "pull", history / "stream", "out"
    assert copies_moved(pulse, history, 1, *arguments) == pytest.approx((1, 1), abs=0.1)
    assert files_of(tmp_path / "out") == files_of(history / str(PATCHES))
