"""The GRPO runs behind docs/benchmarks.md, and measures of the steps that they published."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from statistics import fmean
from typing import Any

import pulse_rl

PROMPTS, ROLLOUTS = 4, 8
DISTANCES = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Recipe:
    model: str
    steps: int
    weights: str = "bf16"
    lr: float = 3e-6
    reuse: int = 1
    eval_every: int = 0

    @property
    def name(self) -> str:
        return (
            f"{Path(self.model).name}-{self.weights}-lr{self.lr:g}-reuse{self.reuse}-{self.steps}"
        )


class Run:
    """Trains, unless `work` already holds the finished run."""

    def __init__(self, recipe: Recipe, work: Path, compute: str) -> None:
        self.recipe = recipe
        self._folder = work / recipe.name
        self._stream = self._folder / "stream"
        self.lines = self._read_log()
        if not self.lines or self.lines[-1]["step"] != recipe.steps:
            self._train(compute)
            self.lines = self._read_log()

    def series(self, key: str) -> dict[int, float]:
        return {line["step"]: line[key] for line in self.lines if key in line}

    def over(self, key: str, first: int, last: int) -> list[float]:
        return [value for step, value in self.series(key).items() if first <= step <= last]

    def pull(self, step: int, folder: Path) -> None:
        """The weights as a worker had them after `step`."""
        pulse_rl.pull(self._stream, folder, step=step)

    def compare(self, start: int, distances: Iterable[int]) -> dict[int, dict[str, Any]]:
        """`pulse analyze` of step `start` against each step that lies one of `distances` on."""
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            before, after = Path(scratch, "before"), Path(scratch, "after")
            self.pull(start, before)
            found = {}
            for distance in distances:
                self.pull(start + distance, after)
                found[distance] = _analyze(before, after)
            return found

    def first_weights(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            self.pull(0, Path(scratch, "first"))
            return _analyze(Path(scratch, "first"), "--lr", self.recipe.lr, "--betas", "0.9,0.99")

    def _read_log(self) -> list[dict[str, Any]]:
        log = self._folder / "log.jsonl"
        whole = log.read_text().split("\n")[1:-1] if log.exists() else []
        return [json.loads(line) for line in whole]

    def _train(self, compute: str) -> None:
        recipe = self.recipe
        print(f"training {recipe.name}", file=sys.stderr)
        shutil.rmtree(self._folder, ignore_errors=True)
        flags = vars(recipe) | {"output": self._folder, "prompts": PROMPTS, "rollouts": ROLLOUTS}
        flags["save_every"] = 0
        if recipe.weights != "fp32":
            flags |= {"compute": compute, "publish": self._stream}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = [sys.executable, "-m", "pulse_rl", "train", *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


class Study:
    """Every run. A comparison takes the same steps of each, after Adam's first large ones."""

    def __init__(self, model: str, work: Path, compute: str) -> None:
        def run(steps: int, **options: Any) -> Run:
            return Run(Recipe(model, steps, **options), work, compute)

        self.main = run(400, eval_every=50)
        self.master = run(128, weights="master", eval_every=32)
        # SmolLM2's weights are nine times the size of those in the paper's models.
        self.scaled = run(64, lr=3e-5)
        self._rates = [run(32, lr=lr) for lr in (5e-7, 1e-6, 2e-6, 5e-6)]
        self._reused = [run(64, reuse=reuse) for reuse in (8, 32)]
        self._fp32 = run(32, weights="fp32")
        self.runs = {
            "BF16, lr 3e-6": self.main,
            "master, lr 3e-6": self.master,
            "BF16, lr 3e-5": self.scaled,
        }
        starts = {self.main: (32, 200, 368), self.master: (32, 96), self.scaled: (32,)}
        self.pairs = {
            label: [run.compare(start, DISTANCES) for start in starts[run]]
            for label, run in self.runs.items()
        }

    def mean(self, label: str, distance: int, *keys: str | int) -> float:
        """Of one value in the analyses of a run's pairs of steps."""
        analyses: list[Any] = [pairs[distance] for pairs in self.pairs[label]]
        return fmean(reduce(getitem, keys, analysis) for analysis in analyses)

    def by_lr(self) -> dict[float, float]:
        runs = sorted([*self._rates, self.main, self.scaled], key=lambda run: run.recipe.lr)
        return {run.recipe.lr: _sparsity(run, 17, 32) for run in runs}

    def by_reuse(self) -> dict[int, float]:
        return {run.recipe.reuse: _sparsity(run, 33, 64) for run in (self.main, *self._reused)}

    def by_weights(self) -> dict[str, float]:
        runs = self.main, self.master, self._fp32
        return {run.recipe.weights: _sparsity(run, 17, 32) for run in runs}


def _sparsity(run: Run, first: int, last: int) -> float:
    return fmean(run.over("weight_sparsity", first, last))


def _analyze(*arguments: object) -> dict[str, Any]:
    command = ["pulse", "analyze", "--json", *map(str, arguments)]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
