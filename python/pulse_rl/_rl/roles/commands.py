"""`pulse-rl trainer`, `pulse-rl worker` and `pulse-rl validator`."""

import argparse
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_rl import _core
from pulse_rl._rl.roles.events import Event, OnEvent, describe

if TYPE_CHECKING:
    from pulse_rl._rl.roles.config import Config

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_printing = threading.Lock()


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


@dataclass(frozen=True)
class RoleCommand:
    role: str
    DESCRIPTION: str
    EXAMPLES: dict[str, str]
    serve: Callable[["Config", argparse.Namespace, ExitStack], None]

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("file", type=Path, metavar="FILE", help="the run's TOML file")
        add(
            "--key",
            type=Path,
            required=True,
            metavar="FILE",
            help="this role's private key, from `pulse keygen`",
        )
        if self.role == "trainer":
            add("--windows", type=positive, metavar="N", help="stop after this many more")
        if self.role == "worker":
            add("--vllm", metavar="URL", help="sample on this vLLM server, and keep it current")
        add("--json", action="store_true", help="print each event as a line of JSON")
        add(
            "--log-level",
            choices=("debug", "info", "warning"),
            default="info",
            help="the least that goes to stderr (default: info)",
        )
        add("--die-with-stdin", action="store_true", help=argparse.SUPPRESS)

    def run(self, args: argparse.Namespace) -> int:
        from pulse_rl._rl.roles.config import load_config

        config = load_config(args.file)
        _core.SigningKey.load(args.key)  # Fails before the seconds that PyTorch takes to load.
        if args.die_with_stdin:
            threading.Thread(target=_die_with_stdin, daemon=True).start()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"%(asctime)s {self.role}: %(message)s", "%X"))
        logging.getLogger("pulse_rl").addHandler(handler)
        logging.getLogger("pulse_rl").setLevel(args.log_level.upper())
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            self.serve(config, args, stack)
        return 0


def _die_with_stdin() -> None:
    """Ends this role when `pulse-rl local`, which holds its stdin open, ends in any way."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


def _printer(args: argparse.Namespace) -> OnEvent:
    def show(event: Event) -> None:
        with _printing:
            print(json.dumps(event) if args.json else describe(event), flush=True)

    return show


def _train(config: "Config", args: argparse.Namespace, stack: ExitStack) -> None:
    from pulse_rl._rl.roles.training.rank_model import RankModel
    from pulse_rl._rl.roles.training.ranks import Ranks
    from pulse_rl._rl.roles.training.trainer import Trainer

    with config.naming_keys():
        ranks = Ranks(config.settings.model.device, stack)
    if ranks.shards.rank:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # Rank 0 needs this rank to save the last step.
        logging.getLogger("pulse_rl").setLevel(logging.WARNING)
        ranks.follow(stack.enter_context(closing(RankModel(config, args.key, ranks))))
        return
    show, shown = _printer(args), 0

    def report(event: Event) -> None:
        nonlocal shown
        show(event)
        shown += 1
        if shown == args.windows:
            trainer.stopping.set()

    def stop_after_this_step(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # A second one does not wait.
        trainer.stopping.set()

    trainer = Trainer(config, args.key, report, stack, ranks)
    for number in _STOP_SIGNALS:
        signal.signal(number, stop_after_this_step)
    trainer.run()
    if args.windows and shown >= args.windows:
        trainer.evaluate()


def _generate(config: "Config", args: argparse.Namespace, stack: ExitStack) -> None:
    from pulse_rl._rl.roles.worker import Worker

    Worker(config, args.key, _printer(args), stack, args.vllm).run()


def _validate(config: "Config", args: argparse.Namespace, stack: ExitStack) -> None:
    from pulse_rl._rl.roles.validating.validator import Validator

    Validator(config, args.key, _printer(args), stack).run()


TRAINER = RoleCommand(
    "trainer",
    "Train on the rollouts that validators have accepted.",
    {
        "Start a run, or resume it": "pulse-rl trainer run.toml --key trainer.key",
        "Shard the model": "torchrun --nproc-per-node 8 -m pulse_rl trainer run.toml --key t.key",
        "Stop after 100 windows": "pulse-rl trainer run.toml --key trainer.key --windows 100",
    },
    _train,
)
WORKER = RoleCommand(
    "worker",
    "Generate rollouts for a trainer, through its bucket.",
    {
        "Join the run that run.toml describes": "pulse-rl worker run.toml --key worker.key",
        "Sample on vLLM": "pulse-rl worker run.toml --key worker.key --vllm http://127.0.0.1:8000",
    },
    _generate,
)
VALIDATOR = RoleCommand(
    "validator",
    "Check workers' rollouts, and sign verdicts.",
    {"Print each verdict as JSON": "pulse-rl validator run.toml --key validator.key --json"},
    _validate,
)
