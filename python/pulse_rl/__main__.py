"""The `pulse-rl` program."""

import argparse
import sys
from collections.abc import Sequence

from pulse_rl import __version__
from pulse_rl.integrations import follow_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pulse-rl", description="PULSE's commands for RL runs.")
    parser.add_argument("--version", action="version", version=f"pulse-rl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = follow_command.DESCRIPTION
    follow = commands.add_parser("follow", help=summary, description=summary)
    follow_command.add_arguments(follow)
    follow.set_defaults(run=follow_command.run)
    args = parser.parse_args(argv)
    return int(args.run(args))


if __name__ == "__main__":
    sys.exit(main())
