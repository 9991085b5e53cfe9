"""The commands, flags and JSON keys of both programs, the roles' settings, and the variables."""

import argparse
import dataclasses
import json
import re
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from rl.nodes.cluster import Cluster

from harness import Program, find_program, write_run
from pulse_rl.__main__ import _parser, main
from pulse_rl._rl.nodes.settings import RunSettings

ROOT = Path(__file__).parents[2]
_MODEL = ROOT / "tests/golden/v1-rl/model"
# Between them they print every kind of result.
_COMMANDS = """
diff 0 1 -o patch
apply 0 patch -o applied
info patch
keygen key
publish 0 stream --key key
pull stream pulled --status-file status.json
log stream
verify stream
verify pulled
pin stream 0 best
unpin stream best
gc stream
doctor stream
analyze 0 1 2
analyze 0 --lr 3e-6
plan 0 1 --step-time 50s --bandwidth 400Mbit/s
bench 0 1 --rounds 1
"""


def pulse_facts():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pulse = Program(find_program(), folder, folder)
        commands = re.findall(r"^  (\w+)", pulse("--help").stdout.split("Commands:")[1], re.M)
        for command in ("", *commands):
            text = pulse(*command.split(), "--help").stdout
            name = f"pulse {command}".strip()
            yield re.search(r"Usage: (.*)", text)[1]
            for flags, value in re.findall(r"^  (-[-\w,]+)( [A-Z]\S*)?", text, re.M):
                yield from (f"{name} {flag}{value}" for flag in flags.split(","))

        write_run(folder, 3, rows=16, layers=1)
        for command in _COMMANDS.strip().splitlines():
            result = pulse.json(*command.split())
            name = f"pulse {command.split()[0]} prints {result.get('kind', '')}".strip()
            yield from _keys(name, result)
        yield from _keys("the status file has", json.loads((folder / "status.json").read_text()))
        error = json.loads(pulse("info", "absent", "--json", status=1).stderr)
        yield from _keys("an error has", error)


def pulse_rl_facts():
    yield from _flags("pulse-rl", _parser())
    yield from _settings("TOML ", RunSettings)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(StringIO()):
        folder = Path(scratch)
        flags = ["--steps=1", "--prompts=2", "--rollouts=2", "--validation-size=2", "--device=cpu"]
        places = f"--model={_MODEL}", f"--output={folder}/run", f"--publish={folder}/stream"
        assert main(["train", *flags, *places]) == 0
        for line in (folder / "run/log.jsonl").read_text().splitlines():
            yield from (f"a training log has .{key}" for key in json.loads(line))

        with Cluster(folder, _MODEL) as cluster:
            cluster.start("worker", "validator", "trainer")
            cluster.run_windows(1)
            cluster.run_until(lambda: cluster.events["validator"])
        for role, events in cluster.events.items():
            for event in events:
                yield from _keys(f"pulse-rl {role} prints {event['event']}", event)


def environment_facts():
    """With the other names that programs outside PULSE spell out."""
    pattern = r'"(PULSE_[A-Z0-9_]+|pulse:[a-z-]+|pulse_stage|pulse_status)"'
    for folder in ("src", "cli", "python"):
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".cpp", ".h", ".py"):
                yield from re.findall(pattern, file.read_text())


def _keys(prefix, value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(prefix, item, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{prefix} {path}.{key}"
            yield from _keys(prefix, inner, f"{path}.{key}")


def _flags(name, parser):
    if not parser.allow_abbrev:
        yield f"{name} takes no shortened flag"
    operands = [action.metavar for action in parser._actions if not action.option_strings]
    needed = [a.option_strings[-1] for a in parser._actions if a.option_strings and a.required]
    yield " ".join([name, "[OPTIONS]", *operands, *needed])
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _flags(f"{name} {command}", inner)
        elif action.help is not argparse.SUPPRESS:
            default = re.search(r" \(default: \S+\)", action.help)
            for flag in action.option_strings:
                value = "" if action.nargs == 0 else " VALUE"
                yield f"{name} {flag}{value}{default[0] if default else ''}"
                yield from (f"{name} {flag} {choice}" for choice in action.choices or ())


def _settings(prefix, kind):
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from _settings(f"{prefix}{field.name}.", field.type)
        else:
            default = "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
            yield f"{prefix}{field.name}{default}"
