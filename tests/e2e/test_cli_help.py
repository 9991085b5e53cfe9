"""Help pages and their examples, suggestions for mistyped words, and completion in real shells."""

import os
import re
import select
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import servers
from harness import find_program, write_run
from harness.program import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]
COMMANDS = [
    *(
        "diff",
        "apply",
        "info",
        "publish",
        "pull",
        "copy",
        "status",
        "log",
        "verify",
        "gc",
        "pin",
        "unpin",
    ),
    *("revert", "detach", "keygen", "doctor", "analyze", "plan", "bench", "completion"),
]


def flags_in(help_page):
    return set(re.findall(r"^  (?:-\w,)?(--[a-z0-9-]+)", help_page, re.MULTILINE))


def examples_in(help_page):
    return re.findall(r"^  \$ (.+)", help_page, re.MULTILINE)


def test_help_lists_every_command(pulse):
    listed = re.findall(r"^  ([a-z]+) {2,}\w", pulse("--help").stdout, re.MULTILINE)
    assert listed == COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_each_option_is_in_the_manual(pulse, command):
    page = pulse(command, "--help").stdout
    assert page == pulse("help", command).stdout
    assert ("--json" in flags_in(page)) == (command != "completion")
    manual = (ROOT / "docs/reference/cli.md").read_text()
    assert flags_in(page) <= set(re.findall(r"--[a-z0-9-]+", manual))


def test_every_example_works(pulse, tmp_path):
    """A folder stands in for the bucket, and a loopback server for the CDN."""
    pulse("keygen", "trainer.key")
    for step, checkpoint in enumerate(write_run(tmp_path / "run", 3, rows=16), 1):
        checkpoint.rename(tmp_path / f"run/checkpoint-{step}")
        pulse("publish", f"run/checkpoint-{step}", "signed", "--key", "trainer.key")
    pulse("pin", "signed", 0, "best", "--key", "trainer.key")
    pulse("diff", "run/checkpoint-2", "run/checkpoint-3", "-o", "3.patch")
    (tmp_path / "reload.sh").write_text("#!/bin/sh\n")
    (tmp_path / "reload.sh").chmod(0o755)

    with servers.StaticServer(tmp_path) as cdn:
        for command in ("", *COMMANDS[:-1]):
            examples = examples_in(pulse(*command.split(), "--help").stdout)
            assert any(line.startswith(f"pulse {command}") for line in examples)
            for line in examples:
                unsigned = "publish" in line and "--key" not in line
                stream = "unsigned" if unsigned else "signed"
                line = line.replace("s3://my-bucket/run", stream).replace("s3://my-bucket", ".")
                line = line.replace("https://cdn.example.com/run", f"{cdn.url}/{stream}")
                assert "://" not in line.replace(cdn.url, "")
                arguments = shlex.split(line)[1:]
                if {"--follow", "--watch"} & set(arguments):
                    follower = pulse.start(*arguments)
                    follower.wait_for(lambda follower=follower: "version" in follower.stdout)
                    assert follower.stop() == 0
                else:
                    pulse(*arguments)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pul s out", "unknown command 'pul' (did you mean 'pull'?); see `pulse --help`"),
        ("pubilsh a s", "(did you mean 'publish'?)"),
        ("analyse run", "(did you mean 'analyze'?)"),
        ("ver s", "(did you mean 'verify'?)"),
        ("help pul", "(did you mean 'pull'?)"),
        ("frobnicate", "unknown command 'frobnicate'; see"),
        ("--verison", "(did you mean '--version'?)"),
        ("diff a b --outptu p", "(did you mean '--output'?); see `pulse diff --help`"),
        ("diff a b --out=p", "unknown option '--out' (did you mean '--output'?)"),
        ("publish a s --anchor_every 5", "(did you mean '--anchor-every'?)"),
        ("pull s out -follow", "(did you mean '--follow'?)"),
        ("pull s out --banana", "unknown option '--banana'; see"),
        ("info p --follow", "unknown option '--follow'; see"),
        ("--quiet log s", "'--quiet' must come after 'log'"),
        ("diff -o p -- a", "NEW is required"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion_if_one_is_close(pulse, line, message):
    assert message in pulse(*line.split(), status=2).stderr


# How to start each shell, and bind Ctrl-T in it.
SHELLS = {
    "bash": (
        ["bash", "--norc", "--noprofile"],
        r"""bind -x '"\C-t": printf "<%s>%s\n" "$READLINE_LINE" END; READLINE_LINE='""",
    ),
    "zsh": (
        ["zsh", "--no-rcs"],
        "bindkey -e; autoload -U compinit; compinit -u -D; "
        r"""show() { printf "<%s>%s\n" "$BUFFER" END; BUFFER= }; zle -N show; bindkey ^T show""",
    ),
}


class Shell:
    """An interactive shell on a terminal. Ctrl-T prints the line being edited, and clears it."""

    def __init__(self, name, folder, before="true", after="true"):
        command, setup = SHELLS[name]
        (folder / ".bin").mkdir()
        (folder / ".bin/pulse").symlink_to(find_program())
        self._screen, terminal = os.openpty()
        self._process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            cwd=folder,
            env={"PATH": f"{folder}/.bin:{os.defpath}", "HOME": str(folder), "TERM": "xterm"},
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
        )
        os.close(terminal)
        self._type(f"{before}; {setup}; {after}; PS1='<''>END'\n")

    def complete(self, line):
        return self._type(f"{line}\t\x14", r"<(pulse .*?)>END")

    def _type(self, keys, answer="<()>END"):
        os.write(self._screen, keys.encode())
        seen = ""
        while not (found := re.search(answer, seen)):
            assert select.select([self._screen], [], [], PATIENCE_SECONDS)[0], seen
            seen += os.read(self._screen, 4096).decode()
        return found[1].rstrip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._screen)


# What is typed before Tab, and what Tab adds.
COMPLETIONS = [
    ("pulse pub", "lish"),
    ("pulse help doc", "tor"),
    ("pulse --vers", "ion"),
    ("pulse completion z", "sh"),
    ("pulse pull s out --fol", "low"),
    ("pulse info --fol", ""),
    ("pulse diff a b --codec d", "ense"),
    ("pulse diff a b --codec=values-", "lz4"),
    ("pulse bench a b --codec dense --codec c", "ontext"),
    ("pulse gc s --keep-versions a", "ll"),
    ("pulse info we", "ights.patch"),
    ("pulse info my", r"\ file"),
    ("pulse diff a b -o we", "ights.patch"),
    ("pulse apply a b c we", "ights.patch"),
    ("pulse pull s out --trust=we", "ights.patch"),
    ("pulse pull s3://bucket/run w", "orker"),
    ("pulse pull --step 5 --follow s w", "orker"),
    ("pulse publish a s --state w", "orker"),
    ("pulse publish a s --step we", ""),
    ("pulse pin s 1 we", ""),
]


@pytest.mark.parametrize("name", ["bash", "zsh"])
def test_tab_completes_commands_flags_choices_and_paths(pulse, tmp_path, name):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    (tmp_path / "worker").mkdir()
    (tmp_path / "weights.patch").touch()
    (tmp_path / "my file").touch()
    (load,) = (line for line in examples_in(pulse("completion", "--help").stdout) if name in line)
    with Shell(name, tmp_path, after=load) as shell:
        completed = [shell.complete(typed).rstrip("/") for typed, _ in COMPLETIONS]
    assert completed == [typed + added for typed, added in COMPLETIONS]


@pytest.mark.parametrize(
    ("name", "setup"),
    [("bash", "source {}/pulse.bash"), ("zsh", "fpath=({} $fpath)")],
)
def test_the_installed_files_complete_from_the_first_tab(tmp_path, name, setup):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    with Shell(name, tmp_path, before=setup.format(shlex.quote(f"{ROOT}/cli/shell"))) as shell:
        assert shell.complete("pulse pub") == "pulse publish"
        assert shell.complete("pulse gc s --dry") == "pulse gc s --dry-run"
