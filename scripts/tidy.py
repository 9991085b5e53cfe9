"""Runs clang-tidy on C++ files.

Most of its time goes on headers, so a folder's files are first checked joined into one.
Unless that is clean they are checked one by one, and only this second pass reports or fails.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from batches import BUILD, Batch, parse_command_line, run

TIDY = ["clang-tidy", "--quiet", "--extra-arg=-fno-caret-diagnostics"]
# After a macro directive, readability-duplicate-include forgets the includes that it has seen.
SEPARATOR = b"\n#define PULSE_NEXT_FILE\n#undef PULSE_NEXT_FILE\n"


def is_clean_when_joined(batch: Batch) -> bool:
    """Pastes the files: `#include` would hide them from checks that look only at the main file."""
    if len(batch.files) == 1:
        return False
    # Inside the checkout, so that the same .clang-tidy applies.
    with tempfile.NamedTemporaryFile(dir=BUILD, suffix=".cpp") as joined:
        joined.write(SEPARATOR.join(file.read_bytes() for file in batch.files))
        joined.flush()
        done = run(*TIDY, joined.name, "--", *batch.flags, "-iquote", batch.files[0].parent)
    return done.returncode == 0


def main() -> int:
    planned, jobs = parse_command_line(__doc__)
    failed = set()
    with ThreadPoolExecutor(jobs) as pool:
        verdicts = zip(planned, pool.map(is_clean_when_joined, planned), strict=True)
        unsettled = [batch for batch, clean in verdicts if not clean]
        files = [file for batch in unsettled for file in batch.files]
        results = pool.map(lambda file: run(*TIDY, "-p", BUILD, file), files)
        for file, done in zip(files, results, strict=True):
            print(done.stdout, end="", flush=True)
            if done.returncode != 0:
                failed.add(file)
    for batch in unsettled:
        if len(batch.files) > 1 and failed.isdisjoint(batch.files):
            folder = batch.files[0].parent
            print(f"The files in {folder} are clean only one by one: do two share a name?")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
