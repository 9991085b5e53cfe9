"""The checkpoints that `make bench` measures by default: real steps of GRPO, made once."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from sparsity_runs import Recipe, Run

MODEL = "HuggingFaceTB/SmolLM2-135M"
FIRST_STEP = 15  # Adam's first steps are larger than the rest.


@dataclass(frozen=True)
class Training:
    weights: str
    lr: str
    distances: tuple[int, ...] = (1,)

    def pair(self, cache: Path, distance: int) -> tuple[Path, Path]:
        """Trains, unless `cache` holds the run."""
        folder = cache / f"{self.weights}-lr{self.lr}"
        steps = [FIRST_STEP + offset for offset in (0, *self.distances)]
        if not all((folder / str(step)).is_dir() for step in steps):
            self._train(folder, steps)
        return folder / str(FIRST_STEP), folder / str(FIRST_STEP + distance)

    def describe(self, distance: int) -> str:
        weights = "master weights" if self.weights == "master" else "BF16 weights"
        return f"GRPO with {weights} at lr {self.lr}, step {FIRST_STEP} to {FIRST_STEP + distance}"

    def _train(self, folder: Path, steps: list[int]) -> None:
        # Another machine or thread count trains to other bits, so a run is never topped up.
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        compute = "bf16" if "bf16" in Path("/proc/cpuinfo").read_text() else "auto"
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            run = Run(
                Recipe(MODEL, max(steps), self.weights, float(self.lr)), Path(scratch), compute
            )
            for step in steps:
                run.pull(step, Path(scratch, "steps", str(step)))
            Path(scratch, "steps").rename(folder)
