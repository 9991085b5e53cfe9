"""The help, the suggestions and the completions of `pulse-rl`."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from pulse_rl.__main__ import _parser, main

COMMANDS = list(_parser().commands)


def exit_of(capsys, *words):
    with pytest.raises(SystemExit) as ending:
        main(words)
    printed = capsys.readouterr()
    return ending.value.code, printed.out + printed.err


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_the_help_has_examples_that_parse(capsys, command):
    status, text = exit_of(capsys, *command.split(), "--help")
    lines = [line for line in text.partition("\nexamples:\n")[2].splitlines() if "# " not in line]
    assert status == 0 and lines
    for line in lines:
        words = shlex.split(re.search(r"pulse[-_]rl ([^>)]*)", line)[1])
        assert command in ("", words[0])
        _parser().check_spelling(words)
        _parser().parse_args(words)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "unknown command 'trian'; did you mean train?"),
        ("val run.toml", "unknown command 'val'; did you mean validator?"),
        ("xyzzy", "unknown command 'xyzzy'"),
        ("--verison", "unknown flag --verison; did you mean --version?"),
        ("worker run.toml --kye k", "unknown flag --kye; did you mean --key?"),
        ("train --save_every=3", "unknown flag --save_every; did you mean --save-every?"),
        ("train --temp 1", "unknown flag --temp; did you mean --temperature?"),
        ("train -steps 1", "unknown flag -steps; did you mean --steps?"),
        ("worker run.toml --key k --die", "unknown flag --die"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion_if_one_is_close(capsys, line, message):
    status, text = exit_of(capsys, *line.split())
    assert status == 2 and text.endswith(f"error: {message}\n")


@pytest.mark.parametrize(
    "line", ["train -orun --kl -1", "report - --title '--a b'", "report -- --odd-name.json -x"]
)
def test_values_that_look_like_flags_are_left_alone(line):
    _parser().check_spelling(words := shlex.split(line))
    assert _parser().parse_args(words).run


def test_the_help_needs_no_extra():
    command = [sys.executable, "-X", "importtime", "-m", "pulse_rl", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    assert "pulse_rl._rl.roles.settings" in done.stderr
    assert not re.search(r"\| +(torch|msgspec|matplotlib)$", done.stderr, re.MULTILINE)


BASH = """
source "$1"; shift
COMP_WORDS=(pulse-rl "$@"); COMP_CWORD=$#
$(complete -p pulse-rl | sed -E 's/.*-F (\\S+).*/\\1/')
echo "${COMPREPLY[@]}"
"""
# Zsh completes only at a prompt, so this types into one, and has it print the completed line.
ZSH = r"""
zmodload zsh/zpty
zpty shell zsh -fi
zpty -w shell "fpath=(${1:h} \$fpath); autoload compinit; compinit -uD"
zpty -w shell 'pulse-rl() { print -r -- "<$@[-1]>" }'
shift
zpty -w shell "pulse-rl $*"$'\t'
zpty -r shell seen '*<[a-z-]*>*'
print -r -- ${${seen##*<}%%>*}
"""


@pytest.mark.parametrize("shell", ["bash", "zsh"])
@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("val", "validator"),
        ("train --sync", "--sync-every"),
        ("train --weights ma", "master"),
        ("worker my", "my-run.toml"),
        ("worker my-run.toml --key my", "my-run.toml"),
    ],
)
def test_a_shell_completes_commands_flags_choices_and_files(
    capsys, tmp_path, shell, typed, completed
):
    if shutil.which(shell) is None:
        pytest.skip(f"{shell} is not installed")
    assert main(["completion", shell]) == 0
    (script := tmp_path / "_pulse-rl").write_text(capsys.readouterr().out)
    (tmp_path / "my-run.toml").touch()
    command = [shell, "-c", {"bash": BASH, "zsh": ZSH}[shell], shell, script, *typed.split()]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60).split() == [
        completed
    ]
