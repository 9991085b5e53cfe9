"""Real GRPO runs by `pulse-rl train`, and the steps of them that benchmarks take as their data."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pulse_rl

from .folders import WORK, scratch_folder

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS, ROLLOUTS = 4, 8
FIRST_STEP = 15  # Adam's first steps are larger than the rest.


def fastest_compute() -> str:
    return "bf16" if "bf16" in Path("/proc/cpuinfo").read_text() else "auto"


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
        self.stream = self._folder / "stream"
        self._lines = self._read_log()
        if not self._lines or self._lines[-1]["step"] != recipe.steps:
            self._train(compute)
            self._lines = self._read_log()

    def series(self, key: str) -> dict[int, float]:
        """One value of the training log, by step."""
        return {line["step"]: line[key] for line in self._lines if key in line}

    def between(self, key: str, first: int, last: int) -> list[float]:
        return [value for step, value in self.series(key).items() if first <= step <= last]

    def pull(self, step: int, folder: Path) -> Path:
        """Writes the weights as a worker had them after `step`."""
        pulse_rl.pull(self.stream, folder, step=step)
        return folder

    def _read_log(self) -> list[dict[str, Any]]:
        log = self._folder / "log.jsonl"
        # The first line holds the settings, and an unfinished last line has no newline.
        whole = log.read_text().split("\n")[1:-1] if log.exists() else []
        return [json.loads(line) for line in whole]

    def _train(self, compute: str) -> None:
        recipe = self.recipe
        print(f"training {recipe.name}", file=sys.stderr)
        shutil.rmtree(self._folder, ignore_errors=True)
        flags = vars(recipe) | {"output": self._folder, "prompts": PROMPTS, "rollouts": ROLLOUTS}
        flags["save_every"] = 0
        if recipe.weights != "fp32":
            flags |= {"compute": compute, "publish": self.stream}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = [sys.executable, "-m", "pulse_rl", "train", *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@dataclass(frozen=True)
class TrainedStep:
    """The move from FIRST_STEP to `distance` steps later, in a run of MODEL."""

    weights: str
    lr: str
    distance: int = 1

    def __str__(self) -> str:
        weights = "master" if self.weights == "master" else "BF16"
        return f"{weights} weights at {self.lr}, step {FIRST_STEP} to {FIRST_STEP + self.distance}"

    def checkpoints(self) -> tuple[Path, Path]:
        """Trains the run the first time, and keeps all its checkpoints that REAL_STEPS needs."""
        folder = WORK / f"{self.weights}-lr{self.lr}"
        if not folder.is_dir():
            self._train(folder)
        return folder / str(FIRST_STEP), folder / str(FIRST_STEP + self.distance)

    def _train(self, folder: Path) -> None:
        same_run = [one for one in REAL_STEPS if (one.weights, one.lr) == (self.weights, self.lr)]
        steps = [FIRST_STEP, *(FIRST_STEP + one.distance for one in same_run)]
        compute = fastest_compute()
        with scratch_folder() as scratch:
            run = Run(Recipe(MODEL, max(steps), self.weights, float(self.lr)), scratch, compute)
            for step in steps:
                run.pull(step, scratch / "steps" / str(step))
            (scratch / "steps").rename(folder)


STANDARD_STEP = TrainedStep("master", "8e-6")
# From about 0.1% of the weights changed to about 10%.
REAL_STEPS = (
    TrainedStep("bf16", "2e-6"),
    STANDARD_STEP,
    TrainedStep("bf16", "3e-5"),
    TrainedStep("master", "8e-6", 4),
    TrainedStep("master", "8e-6", 24),
)
