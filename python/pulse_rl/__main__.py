"""The `pulse-rl` program."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from pulse_rl import __version__
from pulse_rl._errors import InvalidArgumentError, PulseError
from pulse_rl._report import command as report_command
from pulse_rl._rl.nodes import commands as role_commands
from pulse_rl._rl.nodes import local as local_command
from pulse_rl._rl.train import command as train_command
from pulse_rl.integrations import _follow_command as follow_command

# Each has DESCRIPTION, add_arguments and run, and imports PyTorch only inside run.
_COMMANDS: dict[str, Any] = {
    "follow": follow_command,
    "report": report_command,
    "train": train_command,
    "local": local_command,
    "trainer": role_commands.TRAINER,
    "worker": role_commands.WORKER,
    "validator": role_commands.VALIDATOR,
}
_EXTRAS = {
    "torch": "rl",
    "transformers": "rl",
    "datasets": "rl",
    "math_verify": "rl",
    "matplotlib": "plots",
}


def _parser() -> argparse.ArgumentParser:
    # A shortened flag that works today would become ambiguous when a flag is added.
    parser = argparse.ArgumentParser(
        prog="pulse-rl", description="PULSE's commands for RL runs.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"pulse-rl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.DESCRIPTION, description=module.DESCRIPTION, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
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
