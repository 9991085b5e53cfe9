"""`pulse-rl train`."""

import argparse
import logging
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from pulse_rl._errors import InvalidArgumentError, PulseError
from pulse_rl._rl.settings import SettingError
from pulse_rl._rl.tasks import load_task
from pulse_rl._rl.train.flags import add_flags, flag
from pulse_rl._rl.train.replicas import Replicas
from pulse_rl._rl.train.reporter import Reporter
from pulse_rl._rl.train.run_folder import claim_run_folder
from pulse_rl._rl.train.settings import LoCoSettings, TrainSettings

DESCRIPTION = "Train a causal language model by GRPO, and log how sparse its updates are."
EXAMPLES = {
    "Train on arithmetic, and publish each step": "pulse-rl train --steps 50 --publish stream",
    "Train on your own problems": "pulse-rl train -o math-run --task math --data problems.jsonl",
    "Resume that run, for more steps": "pulse-rl train -o math-run --steps 800",
    "Train two replicas with LoCo": "torchrun --nproc-per-node 2 -m pulse_rl train --sync-every 8",
    "Be one site of a run": "pulse-rl train --store s3://runs/loco --key site.key --trust keys",
}

_TITLES = {
    "grpo": "loss and optimizer",
    "model": "precision",
    "stream": "publishing",
    "loco": "LoCo, for sites or for the replicas that torchrun starts",
    "site": "sites, which meet only in a store",
}
_logger = logging.getLogger("pulse_rl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "If --output holds a run, it is resumed, with its own values for flags not given."
    )
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("pulse-run"),
        metavar="DIR",
        help="for the log and the checkpoints (default: pulse-run)",
    )
    add("--threads", type=int, default=0, metavar="N", help="for PyTorch (default: its own choice)")
    add("--json", action="store_true", help="print each step as a line of JSON")
    for name, section in TrainSettings.sections().items():
        add_flags(parser, _TITLES.get(name, name), section)


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s")
    _logger.setLevel(logging.INFO)
    if args.threads < 0:
        raise InvalidArgumentError(f"--threads must be at least 0, not {args.threads}")
    try:
        return _train(args)
    except SettingError as error:
        raise InvalidArgumentError(f"{flag(error.name)} {error.problem}") from None


def _train(args: argparse.Namespace) -> int:
    names = TrainSettings.from_values({}).values()
    given = {name: value for name, value in vars(args).items() if name in names}
    replicas = Replicas()
    with ExitStack() as stack:
        folder = stack.enter_context(claim_run_folder(args.output, replicas))
        settings = folder.settings(given)
        _check_replicas(settings, given, replicas)
        task = load_task(settings.task)
        header = folder.header(settings, task)

        import torch

        from pulse_rl._rl.train.loop import Loop

        stack.enter_context(_explain_out_of_memory(torch.OutOfMemoryError))
        if args.threads:
            torch.set_num_threads(args.threads)
        stack.enter_context(replicas.connected(settings.loco.loco_timeout))
        reporter = Reporter(folder.log, prints=replicas.rank == 0, as_json=args.json)
        stack.callback(reporter.close)
        loop = Loop(settings, task, folder, replicas, stack)
        if loop.step >= settings.run.steps:
            _logger.info("the run is already at step %d; to go on, raise --steps", loop.step)
            return 0
        folder.log.restart(header, loop.step)
        stopping = threading.Event()
        # Replicas could not agree on a step to stop at, and resume from their last checkpoint.
        if replicas.count == 1 and settings.run.save_every:
            stack.enter_context(_stop_on_signal(stopping))
        loop.run(reporter, stopping)
    if loop.step < settings.run.steps:
        _logger.info("stopped and saved at step %d; run the same command to go on", loop.step)
        return 1
    return 0


def _check_replicas(settings: TrainSettings, given: Mapping[str, Any], replicas: Replicas) -> None:
    if settings.site.store is not None and replicas.count > 1:
        raise SettingError("store", "makes one process a site; start each without torchrun")
    if settings.site.store is None and replicas.count == 1:
        for spec in fields(LoCoSettings):
            if spec.name in given:
                launch = "torchrun --nproc-per-node 2 -m pulse_rl train ..."
                raise SettingError(spec.name, f"needs --store, or two or more replicas: {launch}")
    elif settings.stream.sample_from_stream:
        raise SettingError("sample_from_stream", "cannot be used with several replicas")


@contextmanager
def _explain_out_of_memory(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise PulseError(
            "the device ran out of memory; lower --batch-tokens and --sampling-batch, or try "
            f"--weights bf16. PyTorch says: {error}"
        ) from None


@contextmanager
def _stop_on_signal(stopping: threading.Event) -> Iterator[None]:
    def stop(*_: object) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt
        stopping.set()
        _logger.info(
            "stopping after this step, or with --store this round; press Ctrl-C again to stop now"
        )

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
