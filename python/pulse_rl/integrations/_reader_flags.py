"""The flags of every command that reads a stream."""

import argparse
from typing import Any

READER_FLAGS = ("trust", "stream_id", "accept_new_stream", "seed")


def add_reader_flags(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--trust", action="append", metavar="FILE", help="accept only what this public key signed")
    add("--stream-id", metavar="ID", help="accept only this stream")
    add("--accept-new-stream", action="store_true", help="follow a stream that was recreated")
    add("--seed", metavar="CHECKPOINT", help="start from this copy of some version")


def reader_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in READER_FLAGS}
