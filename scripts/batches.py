"""Groups C++ files that can be checked together, by the compile commands of the lint preset."""

import argparse
import json
import shlex
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

BUILD = Path(__file__).resolve().parents[1] / "build" / "lint"
# Highway's files include themselves, and each fuzzer is a program of its own.
MARKS_OF_A_LONE_FILE = (b"HWY_TARGET_INCLUDE", b"LLVMFuzzerTestOneInput")


@dataclass(frozen=True)
class Batch:
    files: list[Path]
    flags: tuple[str, ...] = ()


def compile_flags() -> dict[Path, tuple[str, ...]]:
    flags = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags[Path(entry["file"]).resolve()] = tuple(words[1 : words.index("-o")])
    return flags


def batches(files: list[Path]) -> list[Batch]:
    """Files that share a folder and their flags go together. The largest batch comes first."""
    flags = compile_flags()
    together = defaultdict(list)
    found = []
    for file in sorted(set(files)):
        text = file.read_bytes()
        if file in flags and not any(mark in text for mark in MARKS_OF_A_LONE_FILE):
            together[file.parent, flags[file]].append(file)
        else:
            found.append(Batch([file]))
    found += [Batch(members, shared) for (_, shared), members in together.items()]
    return sorted(found, key=lambda batch: -sum(file.stat().st_size for file in batch.files))


def parse_command_line(description: str | None) -> tuple[list[Batch], int]:
    """The batches of the files named, and the number of jobs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", nargs="*", type=lambda name: Path(name).resolve())
    args = parser.parse_args()
    if missing := [file for file in args.files if not file.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    return batches(args.files), args.jobs


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
