"""Checks that each C++ file compiles by itself.

The builds and clang-tidy join a folder's files, where one may lean on the includes of another.
"""

import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batches import Batch, parse_command_line, run

INCLUDE = re.compile(r'^#include (?:<(.+?)>|"(.+?)")', re.MULTILINE)
PRECOMPILE = ["-x", "c++-header", "-fpch-instantiate-templates"]


def system_headers(source: Path, flags: tuple[str, ...]) -> set[str]:
    """Those that the file names, itself or through the project's headers."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    found, seen, pending = set(), {source}, [source]
    while pending:
        file = pending.pop()
        for system, own in INCLUDE.findall(file.read_text(errors="replace")):
            if system:
                found.add(system)
                continue
            places = (folder / own for folder in [file.parent, *folders])
            header = next((place.resolve() for place in places if place.is_file()), None)
            if header and header not in seen:
                seen.add(header)
                pending.append(header)
    return found


def errors_in(batch: Batch) -> str:
    """The headers that most files include are precompiled, for just the files that include all."""
    if len(batch.files) == 1:
        return ""  # clang-tidy compiles it alone.
    compiler = ["clang++", *batch.flags]
    headers = {file: system_headers(file, batch.flags) for file in batch.files}
    uses = Counter(name for names in headers.values() for name in names)
    common = {name for name, count in uses.items() if count >= 0.9 * len(batch.files)}
    errors = ""
    with tempfile.TemporaryDirectory() as folder:
        text, compiled = Path(folder, "common.h"), Path(folder, "common.pch")
        text.write_text("".join(f"#include <{name}>\n" for name in sorted(common)))
        run(*compiler, *PRECOMPILE, text, "-o", compiled)
        for file in batch.files:
            check = [*compiler, "-fsyntax-only", str(file)]
            if common <= headers[file] and run(*check, "-include-pch", compiled).returncode == 0:
                continue
            if (done := run(*check)).returncode != 0:
                errors += f"{done.stdout}{file} does not compile by itself.\n"
    return errors


def main() -> int:
    planned, jobs = parse_command_line(__doc__)
    with ThreadPoolExecutor(jobs) as pool:
        errors = "".join(pool.map(errors_in, planned))
    print(errors, end="")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
