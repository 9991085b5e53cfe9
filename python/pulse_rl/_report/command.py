"""The command's arguments, and the writing of its page."""

import argparse
import sys
from pathlib import Path

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError, LocalIOError
from pulse_rl._options import check_counts
from pulse_rl._report.inputs import PIPE, file_of, logs_of_replicas, read_datasets
from pulse_rl._report.plans import plan_section
from pulse_rl._report.runs import run_section
from pulse_rl._report.stream_history import DEFAULT_VERSIONS, is_stream, read_history
from pulse_rl._report.streams import stream_section
from pulse_rl._report.training import training_section
from pulse_rl._report.weights import weights_section

DESCRIPTION = "Plot streams, training logs, and the JSON of `pulse analyze` and `pulse plan`."
EXAMPLES = {
    "Draw a stream's history, and where its model changes": "pulse-rl report s3://runs/math",
    "Plot a run's sparsity": "pulse analyze checkpoints --json | pulse-rl report -o run.html",
    "Compare two training runs": "pulse-rl report first-run second-run --title 'Two rates'",
}

_SECTIONS = {
    "train": training_section,
    "run": run_section,
    "weights": weights_section,
    "plan": plan_section,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="a stream, a JSON file, a training log or its folder, or - for a pipe (the default)",
    )
    add(
        "-o",
        "--output",
        default="report.html",
        metavar="FILE",
        help="the page (default: report.html; - prints)",
    )
    add("--label", action="append", metavar="NAME", help="name each input, in order")
    add("--title", default="PULSE report", metavar="TEXT", help="the page's heading")
    add(
        "--changes",
        type=int,
        metavar="N",
        help="count each tensor's changes in a stream's last N versions, which downloads the "
        f"weights (default: {DEFAULT_VERSIONS}, or 0 for over 4 GB)",
    )
    add("--seed", metavar="CHECKPOINT", help="for that, start from this copy of some version")


def run(args: argparse.Namespace) -> int:
    from pulse_rl._report.page import render_page

    if not args.inputs and sys.stdin.isatty():
        raise InvalidArgumentError("give an INPUT, or pipe in `pulse analyze ... --json`")
    inputs = [log for name in args.inputs for log in logs_of_replicas(name)] or [PIPE]
    out = None if args.output == PIPE else Path(args.output)
    if out:
        _check_target(out, inputs)
    if args.label and len(args.label) != len(inputs):
        raise InvalidArgumentError(
            f"give one --label an input: {len(inputs)}, not {len(args.label)}"
        )
    check_counts(changes=args.changes)
    labelled = list(zip(inputs, args.label or inputs, strict=True))
    files = [(name, label) for name, label in labelled if not is_stream(name)]
    datasets = read_datasets(
        [name for name, _ in files], args.label and [text for _, text in files]
    )
    streams = [
        read_history(name, label, args.changes, args.seed)
        for name, label in labelled
        if is_stream(name)
    ]
    sections = [stream_section(streams)] if streams else []
    sections += [
        section(of_kind)
        for kind, section in _SECTIONS.items()
        if (of_kind := [dataset for dataset in datasets if dataset.kind == kind])
    ]
    page = render_page(args.title, sections).encode()
    if out:
        _write(out, page)
        print(f"wrote {out}", file=sys.stderr)
    else:
        sys.stdout.buffer.write(page)
    return 0


def _check_target(out: Path, inputs: list[str]) -> None:
    if out.is_dir():
        raise InvalidArgumentError(f"--output {out} is a folder; name a file, as {out}/report.html")
    if not out.is_file():
        return
    if any((file := file_of(name)) and file.exists() and file.samefile(out) for name in inputs):
        raise InvalidArgumentError(f"--output {out} is also an input; name another file")
    # This also spares a log that arrives through a pipe, or that was meant as an input.
    with out.open("rb") as old:
        start = old.read(256).decode("utf-8-sig", errors="replace").lstrip()
    if start and not start.startswith("<"):
        raise InvalidArgumentError(
            f"--output {out} exists and is not a web page; name another file"
        )


def _write(out: Path, page: bytes) -> None:
    """A browser that reloads meanwhile sees a whole page."""
    if not out.exists() or out.is_file():
        _core.replace_file(out.resolve(), page)
        return
    try:
        out.write_bytes(page)
    except OSError as error:
        raise LocalIOError(f"cannot write {out}: {error.strerror}") from None
