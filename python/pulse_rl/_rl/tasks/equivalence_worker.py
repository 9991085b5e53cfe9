"""A script: answers each line of [gold, answer] with 1 or 0, or dies of its limits."""

import json
import logging
import os
import resource
import signal
import sys
import warnings
from pathlib import Path


def agrees(gold: str, answer: str) -> bool:
    import math_verify

    latex = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    expected, given = (
        math_verify.parse(
            f"\\boxed{{{text}}}", latex, extraction_mode="first_match", parsing_timeout=None
        )
        for text in (gold, answer)
    )
    return bool(math_verify.verify(expected, given, timeout_seconds=None))


def limit_memory(megabytes: int) -> None:
    """On top of what the libraries have taken."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + (megabytes << 20)
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    if most == resource.RLIM_INFINITY or limit < most:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def main(seconds: int, megabytes: int) -> None:
    replies = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    logging.disable()
    warnings.simplefilter("ignore")
    try:
        # math-verify hides its own failures, as under the wrong ANTLR, as answers that differ.
        if not agrees(r"\frac{1}{2}", "0.5"):
            raise RuntimeError("it finds that 1/2 is not 0.5; install it again")
    except Exception as error:
        os.write(replies, f"{error!r}\n".encode())
        return
    os.dup2(1, 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit_memory(megabytes)
    # With no handler the kernel ends the process, even in the middle of one huge multiplication.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    os.write(replies, b"ready\n")
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        os.write(replies, b"1\n" if agrees(*json.loads(line)) else b"0\n")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
