"""Runs the paper's deployment on arithmetic, beside one machine and beside a run with no checks.

A trainer, two validators and three workers, of which one cheats, each reach a loopback MinIO over
a limited link of their own. An honest worker is killed after a third of the steps, and a new one
joins at half. The run with no checks is the control: there the cheat must lower pass@1. The roles
draw their own random seeds. With the default model, they need about 12 GB of memory.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pulse_rl
import servers
from benchmarks.common.folders import WORK, scratch_folder
from benchmarks.common.report import Figure, Raw, Result, new_parser, positive, report
from pulse_rl import _core
from pulse_rl._rl.roles.local_folder import CONFIG, prepare_folder
from pulse_rl._rl.roles.settings import DEFAULT_MODEL
from pulse_rl._rl.roles.training.standings import Standing, read_standings
from pulse_rl._rl.tolerances import Tolerances

from .curves import PANELS, Curves, draw_curves

ALONE, CHECKED, UNCHECKED = "One machine", "The roles", "The roles, with no checks"
_PULSE_RL = [sys.executable, "-m", "pulse_rl"]
_CHEAT = [sys.executable, "-c", "from benchmarks.roles.cheat import main; main()"]
NO_CHECKS = {f"tolerances.{name}": 1e9 for name in vars(Tolerances())}
_EVALUATIONS = 8  # After the one at step 0.
_HONEST, _KILLED, _CHEATING, _ADDED = (f"workers/{number}" for number in range(1, 5))


def read_curves(log: Path, steps: int) -> Curves:
    lines = map(json.loads, log.read_text().split("\n")[1:-1] if log.exists() else [])
    wanted = sorted((line for line in lines if line["step"] <= steps), key=lambda one: one["step"])
    return {key: {line["step"]: line[key] for line in wanted if key in line} for key in PANELS}


def train_alone(args: argparse.Namespace, seed: int) -> Curves:
    flags = {name: getattr(args, name) for name in ("model", "steps", "lr", "prompts", "rollouts")}
    flags |= {"compute": args.compute, "seed": seed, "eval-every": args.steps // _EVALUATIONS}
    with scratch_folder() as folder:
        flags |= {"output": folder / "run", "publish": folder / "stream", "save-every": 0}
        command = [*_PULSE_RL, "train", *(f"--{name}={value}" for name, value in flags.items())]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return read_curves(folder / "run/log.jsonl", args.steps)


class Deployment:
    def __init__(
        self, args: argparse.Namespace, s3: servers.S3Server, checks: bool, stack: ExitStack
    ) -> None:
        self._args, self._s3, self._stack = args, s3, stack
        self._folder = folder = stack.enter_context(scratch_folder())
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        settings: dict[str, Any] = {
            "bucket": f"s3://{s3.create_bucket()}/run",
            "poll": 0.5,
            "keys.validators": ["keys/validator.key.pub", "keys/second.key.pub"],
            "model.name": str(args.model),
            "model.compute": args.compute,
            "grpo.lr": args.lr,
            "sampling.prompts": args.prompts,
            "sampling.rollouts": args.rollouts,
            "windows.groups": -(-args.prompts // 2),  # The honest workers give a batch a window.
            "windows.patience": 30,
            # An unchecked cheat adds groups, and a backlog would make that run stale as well.
            "buffer.groups": 3 * -(-args.prompts // 2),
            "trainer.eval_every": args.steps // _EVALUATIONS,
            "worker.audit": True,  # A worker exits if its live model ever has another digest.
        }
        prepare_folder(folder, 3, settings | ({} if checks else NO_CHECKS), kept=False)
        pulse_rl.keygen(folder / "keys/second.key")
        self._start("trainer", "trainer")
        for role, names in {
            "validator": ("validator", "second"),
            "worker": (_HONEST, _KILLED),
            "cheat": (_CHEATING,),
        }.items():
            for name in names:
                self._start(role, name)

    def run(self) -> Curves:
        steps = self._args.steps
        self._wait_for("weight_sparsity", steps // 3)
        self._running.pop(_KILLED).kill()
        self._wait_for("weight_sparsity", steps // 2)
        pulse_rl.keygen(self._folder / f"keys/{_ADDED}.key")
        self._start("worker", _ADDED)
        return self._wait_for("pass_at_1", steps)

    def standing(self, name: str) -> Standing:
        key = _core.SigningKey.load(self._folder / f"keys/{name}.key").public_key()
        return read_standings(self._folder / "state/trainer").get(key, Standing())

    def _start(self, role: str, name: str) -> None:
        file, key = str(self._folder / CONFIG), str(self._folder / f"keys/{name}.key")
        command = (
            [*_CHEAT, file, key] if role == "cheat" else [*_PULSE_RL, role, file, "--key", key]
        )
        link = self._stack.enter_context(servers.Link(self._s3.port, self._args.megabits))
        out = sys.stderr if role == "trainer" else subprocess.DEVNULL
        process = subprocess.Popen(command, stdout=out, env=servers.aws_environment(link.url))
        self._running[name] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _wait_for(self, key: str, step: int) -> Curves:
        log = self._folder / "state/trainer/log.jsonl"
        while step not in (curves := read_curves(log, self._args.steps))[key]:
            time.sleep(0.2)
            for name, process in self._running.items():
                if process.poll() is not None:
                    sys.exit(
                        f"the role with the key {name} exited with status {process.returncode}"
                    )
        return curves


def workers_figures(label: str, deployment: Deployment, checks: bool) -> Iterator[Figure]:
    cheat = deployment.standing(_CHEATING)
    honest = [deployment.standing(name) for name in (_HONEST, _KILLED, _ADDED)]
    found = int(bool(cheat.suspended))
    yield Figure(f"{label}: cheats suspended", found, "", at_least=int(checks), at_most=int(checks))
    yield Figure(f"{label}: the cheat's uploads", cheat.uploads, "", at_least=1)
    wronged = sum(bool(standing.suspended) for standing in honest)
    yield Figure(f"{label}: honest workers suspended", wronged, "", at_most=0)
    yield Figure(f"{label}: the added worker's uploads", honest[-1].uploads, "", at_least=1)


def compare(runs: dict[str, list[Curves]], steps: int) -> Iterator[Figure]:
    finals = {name: [one["pass_at_1"][steps] for one in seeds] for name, seeds in runs.items()}
    mean = {name: statistics.fmean(values) for name, values in finals.items()}
    for name, values in finals.items():
        yield Figure(f"{name}: pass@1 at the end", mean[name], "", samples=values)
    spread = max(max(finals[name]) - min(finals[name]) for name in (ALONE, CHECKED))
    beyond = spread + 1e-9
    rise = mean[CHECKED] - statistics.fmean(one["pass_at_1"][0] for one in runs[CHECKED])
    yield Figure("rise in the roles' pass@1", rise, "", at_least=beyond)
    gap = abs(mean[CHECKED] - mean[ALONE])
    yield Figure("its distance from one machine's", gap, "", at_most=spread)
    yield Figure("its lead over no checks", mean[CHECKED] - mean[UNCHECKED], "", at_least=beyond)


def measure(args: argparse.Namespace, s3: servers.S3Server) -> Iterator[Result]:
    runs: dict[str, list[Curves]] = {ALONE: [], CHECKED: [], UNCHECKED: []}
    for seed in range(args.seeds):
        runs[ALONE].append(train_alone(args, seed))
        for name, checks in ((CHECKED, True), (UNCHECKED, False)):
            with ExitStack() as stack:
                deployment = Deployment(args, s3, checks, stack)
                runs[name].append(deployment.run())
                yield from workers_figures(f"{name}, seed {seed}", deployment, checks)
            yield Raw("curves", runs)
    draw_curves(runs, args.plot)
    yield from compare(runs, args.steps)


def main() -> int:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--compute", choices=("auto", "bf16", "fp32"), default="auto")
    add("--lr", type=float, default=1e-5)
    add("--steps", type=positive, default=32, help=f"a multiple of {_EVALUATIONS}")
    add("--prompts", type=positive, default=8, help="in a step")
    add("--rollouts", type=positive, default=8, help="for each prompt")
    add("--seeds", type=positive, default=3)
    add("--megabits", type=positive, default=400, help="a second, on each role's link")
    add("--plot", type=Path, default=WORK / "roles.deployment.svg")
    args = parser.parse_args()
    if args.steps % _EVALUATIONS:
        parser.error(f"--steps must be a multiple of {_EVALUATIONS}")
    if Path(args.model).exists():
        args.model = Path(args.model).absolute()
    with servers.S3Server() as s3:
        return report(args, measure(args, s3))


if __name__ == "__main__":
    sys.exit(main())
