"""The `pulse-rl` program: its commands, its help and its completions."""

import argparse
import difflib
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

from pulse_rl import __version__
from pulse_rl._errors import InvalidArgumentError, PulseError

_EXTRAS = {
    "torch": "rl",
    "transformers": "rl",
    "datasets": "rl",
    "math_verify": "rl",
    "msgspec": "rl",
    "matplotlib": "plots",
}
_PATH_METAVARS = {"CHECKPOINT", "FILE", "INPUT", "MODEL", "SOURCE", "STREAM"}


class _Parser(argparse.ArgumentParser):
    """Ends its help with examples, and suggests what a mistyped command or flag should be."""

    def __init__(self, examples: Mapping[str, str], **options: Any) -> None:
        # A shortened flag that works today would become ambiguous when a flag is added.
        super().__init__(allow_abbrev=False, **options)
        self._examples = examples
        self.commands: Mapping[str, _Parser] = {}

    def format_help(self) -> str:
        examples = "".join(f"# {purpose}\n{line}\n" for purpose, line in self._examples.items())
        return f"{super().format_help()}\nexamples:\n{textwrap.indent(examples, '  ')}"

    def check_spelling(self, words: Sequence[str]) -> None:
        """Call it first: argparse would report only what a mistyped flag leaves missing."""
        if self.commands and words and not words[0].startswith("-"):
            if words[0] not in self.commands:
                self.error(f"unknown command {words[0]!r}{_suggestion(words[0], self.commands)}")
            self.commands[words[0]].check_spelling(words[1:])
            return
        flags = self._option_string_actions
        for word in takewhile(lambda word: word != "--", words):
            name = word.partition("=")[0]
            looks_like_flag = re.fullmatch(r"--?[A-Za-z][\w-]*", name) and " " not in word
            if looks_like_flag and name not in flags and name[:2] not in flags:  # As in -oFILE.
                shown = [flag for flag, action in flags.items() if action.help != argparse.SUPPRESS]
                self.error(f"unknown flag {name}{_suggestion(name, shown)}")


def _suggestion(word: str, known: Iterable[str]) -> str:
    names, typed = {name.lstrip("-"): name for name in known}, word.lstrip("-").lower()
    longer = sorted((name for name in names if name.startswith(typed)), key=len)
    close = longer or difflib.get_close_matches(typed, names, 1)
    return f"; did you mean {names[close[0]]}?" if close else ""


def _print_completion(args: argparse.Namespace) -> int:
    import shtab

    parser = _parser()
    actions: list[Any] = [a for command in parser.commands.values() for a in command._actions]
    for action in actions:
        if action.metavar == "DIR" or action.metavar in _PATH_METAVARS:
            action.complete = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE
    print(shtab.complete(parser, args.shell))
    return 0


# Each has DESCRIPTION, EXAMPLES, add_arguments and run, and imports an extra only inside run.
_COMMANDS: dict[str, Any] = {
    "follow": "pulse_rl.integrations._follow_command",
    "relay": "pulse_rl.integrations._relay.command",
    "report": "pulse_rl._report.command",
    "train": "pulse_rl._rl.train.command",
    "local": "pulse_rl._rl.roles.local",
    "trainer": "pulse_rl._rl.roles.commands:TRAINER",
    "worker": "pulse_rl._rl.roles.commands:WORKER",
    "validator": "pulse_rl._rl.roles.commands:VALIDATOR",
    "rollouts": "pulse_rl._rl.roles.rollouts_command",
    "workers": "pulse_rl._rl.roles.workers_command",
    "calibrate": "pulse_rl._rl.roles.calibrate_command",
    "completion": SimpleNamespace(
        DESCRIPTION="Print a completion script for bash or zsh.",
        EXAMPLES={
            "Turn it on in this bash": 'eval "$(pulse-rl completion bash)"',
            "Install it in a folder of zsh's fpath": "pulse-rl completion zsh > ~/.zfunc/_pulse-rl",
        },
        add_arguments=lambda parser: parser.add_argument(
            "shell", choices=("bash", "zsh"), metavar="SHELL", help="bash or zsh"
        ),
        run=_print_completion,
    ),
}


def _parser(first_word: str = "") -> _Parser:
    """If the word is a command, only that one is imported, which halves a follower's memory."""
    modules = {
        name: resolve_name(module) if isinstance(module, str) else module
        for name, module in _COMMANDS.items()
        if name == first_word or first_word not in _COMMANDS
    }
    shown = [modules[name] for name in ("follow", "train", "local") if name in modules]
    firsts = [next(iter(module.EXAMPLES.items())) for module in shown]
    parser = _Parser(dict(firsts), prog="pulse-rl", description="PULSE's commands for RL runs.")
    parser.add_argument("--version", action="version", version=f"pulse-rl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in modules.items():
        command = commands.add_parser(
            name, examples=module.EXAMPLES, help=module.DESCRIPTION, description=module.DESCRIPTION
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    parser.commands = commands.choices
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    parser = _parser(*words[:1])
    parser.check_spelling(words)
    args = parser.parse_args(words)
    try:
        return int(args.run(args))
    except (PulseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgumentError) else 1
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        advice = f"pip install 'pulse-rl[{_EXTRAS[error.name]}]'"
        print(f"error: this command needs {error.name}: {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1


if __name__ == "__main__":
    sys.exit(main())
