"""The commands, flags and JSON keys of both programs, the roles' settings, and the variables."""

import argparse
import dataclasses
import json
import re
import tempfile
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path

from rl.roles.cluster import Cluster

from harness import Program, find_program, write_run
from pulse_rl.__main__ import _parser, main
from pulse_rl._rl.roles.settings import RunSettings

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
copy stream replica
unpin stream best
status stream
publish 1 stream --key key
revert stream 0 --key key
publish 1 based --base 0
detach based --seed 0
gc stream
doctor stream
analyze 0 1 2
analyze 0 --lr 3e-6
plan 0 1 --step-time 50s --bandwidth 400Mbit/s
plan 0 1 --step-time 50s --bandwidth 400Mbit/s --loco
bench 0 1 --rounds 1
"""


def pulse_facts():
    with _pulse() as (pulse, _):
        overview = pulse("--help").stdout
        yield from (f"pulse {flag}" for flag in flags_in_help(overview))
        for command in re.findall(r"^ +([a-z]+) {2,}\S", overview, re.MULTILINE):
            yield f"pulse {command}"
            text = pulse(command, "--help").stdout
            yield from (f"pulse {command} {flag}" for flag in flags_in_help(text))


def flags_in_help(text):
    """Those that open a line. A description or an example may mention another command's."""
    openings = re.findall(r"^ {1,12}(-[-\w]+(?:, *-[-\w]+)*)", text, re.MULTILINE)
    return re.findall(r"-[-\w]+", " ".join(openings))


def pulse_json_facts():
    with _pulse() as (pulse, folder):
        write_run(folder, 3, rows=16, layers=1)
        for command in _COMMANDS.strip().splitlines():
            result = pulse.json(*command.split())
            kind = f": of kind {result['kind']}" if "kind" in result else ""
            yield from (f"pulse {command.split()[0]} --json {key}{kind}" for key in _keys(result))
        status = json.loads((folder / "status.json").read_text())
        yield from (f"pulse pull --status-file {key}" for key in _keys(status))
        error = json.loads(pulse("info", "absent", "--json", status=1).stderr)
        yield from (f"pulse --json {key}: of an error" for key in _keys(error))


def pulse_rl_facts():
    yield from _flags("pulse-rl", _parser())
    yield from _settings("run.toml ", RunSettings)


def pulse_rl_json_facts():
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(StringIO()):
        folder = Path(scratch)
        flags = ["--steps=1", "--prompts=2", "--rollouts=2", "--validation-size=2", "--device=cpu"]
        places = f"--model={_MODEL}", f"--output={folder}/run", f"--publish={folder}/stream"
        assert main(["train", *flags, *places]) == 0
        for line in (folder / "run/log.jsonl").read_text().splitlines():
            yield from (f"log.jsonl .{key}" for key in json.loads(line))

        with Cluster(folder, _MODEL) as cluster:
            cluster.start("worker", "validator", "trainer")
            cluster.run_windows(1)
            cluster.run_until(lambda: cluster.events["validator"])
            for command, *options in (["workers"], ["rollouts", "--all"]):
                with redirect_stdout(StringIO()) as printed:
                    assert main([command, str(cluster.config().file), "--json", *options]) == 0
                lines = list(map(json.loads, printed.getvalue().splitlines()))
                yield from (
                    f"pulse-rl {command} --json {key}" for one in lines for key in _keys(one)
                )
        for role, events in cluster.events.items():
            for event in events:
                for key in _keys(event):
                    yield f"pulse-rl {role} --json {key}: of the event {event['event']}"


def environment_facts():
    """With the other names that programs outside PULSE spell out."""
    pattern = r'(?<=")(?:PULSE_[A-Z0-9_]+|pulse:[a-z-]+)(?=")|(?<=WorkerBase\.)pulse_st\w+'
    for folder in ("src", "cli", "python"):
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".cpp", ".h", ".py"):
                yield from re.findall(pattern, file.read_text())


@contextmanager
def _pulse():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        yield Program(find_program(), folder, folder), folder


def _keys(value, path=""):
    """Each as jq would name it."""
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _keys(inner, f"{path}.{key}")


def _flags(name, parser):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _flags(f"{name} {command}", inner)
        elif action.help is not argparse.SUPPRESS:
            default = re.search(r"\(default: (\S+)\)", action.help or "")
            for flag in action.option_strings:
                yield f"{name} {flag}"
                yield from (f"{name} {flag}: takes {choice}" for choice in action.choices or ())
                if default:
                    yield f"{name} {flag}: defaults to {default[1]}"


def _settings(prefix, kind):
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from _settings(f"{prefix}{field.name}.", field.type)
        elif field.default is dataclasses.MISSING:
            yield f"{prefix}{field.name}"
        else:
            yield f"{prefix}{field.name}: defaults to {field.default!r}"
