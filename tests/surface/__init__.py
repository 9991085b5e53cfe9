"""Lists what is public, one fact a line, for comparison with the `.txt` files here.

A line that goes or changes breaks somebody's program. `python -m surface` adds new lines.
"""

from pathlib import Path

from . import headers, programs, python_names

PARTS = {
    "cpp": headers.facts,
    "python": python_names.facts,
    "pulse": programs.pulse_facts,
    "pulse-rl": programs.pulse_rl_facts,
    "environment": programs.environment_facts,
}


def listing(part):
    return Path(__file__).with_name(f"{part}.txt")


def promised(part):
    return set(listing(part).read_text().splitlines())


def found(part):
    return set(PARTS[part]())
