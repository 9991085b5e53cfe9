"""Compares LoCo's methods by what real GRPO gains under each, and by the size of their messages.

    python benchmarks/loco_quality.py [--model NAME] [--methods M...] [--seeds N...] [--plot SVG]

With no model, it pretrains a small one. A method is dense, paper, tuned, or the tuned mode's
GAIN,VALUE_BITS,FLOOR. The exit status is 1 if the tuned mode misses a target.
"""

import argparse
import hashlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from figures import Figure, report
from loco_grpo import HELD_OUT, SYNC_EVERY, Examiner, Recipe, Trainer, small_model
from loco_replicas import Replicas, method_settings

from pulse_rl import _core
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.settings import ModelSettings
from pulse_rl._rl.tasks.arithmetic import Arithmetic


@dataclass(frozen=True)
class Experiment:
    model: str
    compute: str
    recipe: Recipe
    held_out: int
    replicas: int
    rounds: int


@dataclass
class Run:
    chances: list[float]  # At the start, and after each round.
    entries: list[float] = field(default_factory=list)
    sizes: list[float] = field(default_factory=list)
    digest: str = ""

    @property
    def gain(self) -> float:
        return self.chances[-1] - self.chances[0]


Runs = dict[str, list[Run]]  # By method, and then in the order of the seeds.


def train(experiment: Experiment, method: str, seed: int) -> Run:
    """The replicas take turns in one model, each with its own weights and Adam state."""
    policy = Policy(experiment.model, ModelSettings(compute=experiment.compute))  # type: ignore[arg-type]
    task = Arithmetic(experiment.held_out)
    trainers = [
        Trainer(policy, task, experiment.recipe, seed, r) for r in range(experiment.replicas)
    ]
    parameters = dict(policy.stored.named_parameters())
    start = {name: parameter.detach() for name, parameter in parameters.items()}
    replicas = Replicas(start, method_settings(method, SYNC_EVERY), experiment.replicas)
    examiner = Examiner(trainers[0].sampler, policy.tokenizer)
    run = Run([examiner.chance()])
    for _ in range(experiment.rounds):
        for trainer, weights in zip(trainers, replicas.weights, strict=True):
            for parameter, own in zip(parameters.values(), weights, strict=True):
                parameter.data = own
            policy.refresh()
            for _ in range(SYNC_EVERY):
                trainer.step()
        sent = replicas.round()
        policy.refresh()
        run.chances.append(examiner.chance())
        run.entries.append(sent.entries)
        run.sizes.append(sent.size)
        print(
            f"{method}, seed {seed}, round {len(run.sizes)}: chance {run.chances[-1]:.4f}, "
            f"{sent.entries:.1%} sent, {1 / sent.size:.1f}x, {time.process_time():.0f} CPU s",
            file=sys.stderr,
        )
    run.digest = replicas.cores[0].digest()
    return run


def train_once(experiment: Experiment, method: str, seed: int, work: Path) -> Run:
    build = hashlib.sha256(Path(_core.__file__).read_bytes()).hexdigest()
    key = repr((build, experiment, method_settings(method, SYNC_EVERY), seed))
    path = work / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        path.write_text(json.dumps(asdict(train(experiment, method, seed))))
    return Run(**json.loads(path.read_text()))


def shrinkage(runs: list[Run], first_round: int = 1) -> float:
    return 1 / statistics.fmean(size for run in runs for size in run.sizes[first_round - 1 :])


def late_shrinkage(runs: list[Run]) -> float:
    """Over the second half of the rounds. The first send little, while error buffers fill."""
    return shrinkage(runs, len(runs[0].sizes) // 2 + 1)


def kept_percent(runs: list[Run], dense: list[Run]) -> float:
    return 100 * sum(run.gain for run in runs) / sum(run.gain for run in dense)


def print_table(runs: Runs) -> None:
    columns = "".join(f"{name:>8}" for name in ("start", "end", "kept", "sent", "size", "late"))
    print(f"{'method':<12}{columns}  end less dense's, by seed")
    for method, own in runs.items():
        start, end = (statistics.fmean(run.chances[i] for run in own) for i in (0, -1))
        entries = statistics.fmean(share for run in own for share in run.entries)
        kept, paired = "", ""
        if method != "dense" and "dense" in runs:
            kept = f"{kept_percent(own, runs['dense']):.1f}%"
            gaps = [run.gain - dense.gain for run, dense in zip(own, runs["dense"], strict=True)]
            paired = " ".join(f"{gap:+.4f}" for gap in gaps)
            if len(gaps) > 1:
                paired += f", mean {statistics.fmean(gaps):+.4f}, sd {statistics.stdev(gaps):.4f}"
        size = f"{shrinkage(own):>7.1f}x{late_shrinkage(own):>7.1f}x"
        print(f"{method:<12}{start:>8.4f}{end:>8.4f}{kept:>8}{entries:>8.1%}{size}  {paired}")


def targets(runs: Runs) -> Iterator[Figure]:
    if not {"dense", "paper", "tuned"} <= runs.keys():
        return
    kept, smaller = kept_percent(runs["tuned"], runs["dense"]), late_shrinkage(runs["tuned"])
    yield Figure("tuned: share of dense DiLoCo's gain", kept, "%", 95, at_least=True)
    yield Figure("tuned, late: smaller than dense FP32", smaller, "x", 30, at_least=True)
    than_paper = smaller / late_shrinkage(runs["paper"])
    yield Figure("tuned, late: smaller than the paper's message", than_paper, "x", 1, at_least=True)


def plot(runs: Runs, title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure as Canvas

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    canvas = Canvas(figsize=(8.5, 3.2), layout="constrained")
    quality, size = canvas.subplots(1, 2)
    for index, (method, own) in enumerate(runs.items()):
        style = {"color": f"C{index}", "linewidth": 1, "dashes": (4, 2 if method == "dense" else 0)}
        for run in own:
            quality.plot(run.chances, label=method if run is own[0] else None, **style)
            size.plot(range(1, len(run.sizes) + 1), [32 * share for share in run.sizes], **style)
    quality.set(xlabel="round", ylabel="chance of a right answer, held out")
    size.set(xlabel="round", ylabel="message, in bits a weight", yscale="log")
    size.yaxis.set_major_formatter("{x:g}")
    quality.legend(frameon=False)
    canvas.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a pretrained model's name or folder")
    parser.add_argument("--methods", nargs="+", default=["dense", "paper", "tuned"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-6)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--rollouts", type=int, default=8)
    parser.add_argument("--held-out", type=int, default=HELD_OUT)
    parser.add_argument("--compute", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--work", type=Path, help="keeps finished runs, and uses them again")
    parser.add_argument("--plot", type=Path, help="an SVG file for the curves")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        work = args.work or Path(temporary)
        work.mkdir(parents=True, exist_ok=True)
        model = args.model or small_model(work)
        recipe = Recipe(args.lr, args.prompts, args.rollouts)
        experiment = Experiment(
            model, args.compute, recipe, args.held_out, args.replicas, args.rounds
        )
        runs = {
            method: [train_once(experiment, method, seed, work) for seed in args.seeds]
            for method in args.methods
        }
    print_table(runs)
    if args.plot:
        name = args.model or "The small model"
        plot(runs, f"{name}: {args.replicas} replicas, lr {args.lr:g}, a line a seed", args.plot)
    return report(targets(runs))


if __name__ == "__main__":
    sys.exit(main())
