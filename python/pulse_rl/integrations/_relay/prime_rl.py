"""What the relay knows of prime-rl."""

from importlib.util import find_spec
from pathlib import Path

from pulse_rl._errors import UnsupportedError
from pulse_rl._releases import check_release

MARKER = "STABLE"
# What its main branch calls itself, before and after the commits that work.
RELEASES = ("0.8.0",)


def check_installed() -> None:
    """Reads its source, because importing it would load PyTorch and vLLM into the relay.

    The tag 0.8.0 lacks this file, and needs one folder for both sites. Later commits have dropped
    the marker for a handshake in which the trainer waits for a file from the orchestrator.
    """
    if (package := find_spec("prime_rl")) is None:
        raise UnsupportedError(
            "prime-rl is not installed here, so its release cannot be checked; start the relay in "
            "its environment, as with `uv run pulse-rl relay`"
        )
    check_release("prime-rl", RELEASES)
    folders = package.submodule_search_locations or ()
    files = (Path(folder, "transports/weights/filesystem.py") for folder in folders)
    if not any(file.is_file() and f'"{MARKER}"'.encode() in file.read_bytes() for file in files):
        raise UnsupportedError(
            "PULSE works with prime-rl at v0.8.1.dev67 (commit 559b44772), and this checkout "
            "passes its weights in another way"
        )
