"""`pulse-rl calibrate`: measures honest drift, and prints tolerances that allow for it."""

import argparse
import logging
import sys
from dataclasses import asdict
from pathlib import Path

from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.roles.commands import positive

DESCRIPTION = "Measure the tolerances that a run's model, task and machines need."
EXAMPLES = {
    "If all the roles' machines are like this one": "pulse-rl calibrate run.toml",
    "On each kind of worker's machine": "pulse-rl calibrate run.toml --save h100.json",
    "Then on a validator's": "pulse-rl calibrate run.toml --check h100.json a10.json",
}

_FEWEST_BLOCKS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, halves = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("file", type=Path, metavar="FILE", help="the run's TOML file")
    add("--blocks", type=positive, default=32, metavar="N", help="of 1,024 tokens (default: 32)")
    add("--model", metavar="MODEL", help="a checkpoint, in place of model.name")
    add("--worker-compute", choices=("bf16", "fp32"), help="sample in this, not in model.compute")
    add("--vllm", metavar="URL", help="sample on this vLLM server, which serves the same model")
    halves("--save", type=Path, metavar="FILE", help="only sample, for another machine to check")
    halves("--check", type=Path, nargs="+", metavar="FILE", help="check what other machines saved")


def run(args: argparse.Namespace) -> int:
    from pulse_rl._rl.roles.config import load_config

    config = load_config(args.file)
    if args.blocks < _FEWEST_BLOCKS:
        raise InvalidArgumentError(f"--blocks must be at least {_FEWEST_BLOCKS}")
    if args.check and (args.worker_compute or args.vllm):
        flag = "--vllm" if args.vllm else "--worker-compute"
        raise InvalidArgumentError(f"{flag} is for sampling, so give it with --save")
    if args.save and args.save.exists():
        raise InvalidArgumentError(f"{args.save} exists; give --save a new file")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pulse_rl").setLevel(logging.INFO)

    from pulse_rl._rl.calibration import fit_tolerances
    from pulse_rl._rl.roles.honest_sample import Machine, read_sample, write_sample

    model, task = args.model or config.model_name_or_path(), config.load_task(scoring=False)
    if args.check:
        samples = {str(file): read_sample(file) for file in args.check}
    else:
        worker = Machine(config, task, model, args.worker_compute)
        samples = {"the sample": worker.sample(args.blocks, args.vllm)}
        del worker  # The validator's model needs its memory.
    if args.save:
        write_sample(args.save, *samples.values())
        print(f"wrote {args.save}", file=sys.stderr)
        return 0
    validator = Machine(config, task, model)
    errors = [validator.measure(sample, name) for name, sample in samples.items()]
    workers = ", ".join(sorted({sample.machine for sample in samples.values()}))
    print(f"# For workers in {workers}, and validators in {validator.name}.\n[tolerances]")
    for name, value in asdict(fit_tolerances(errors, config.settings.sampling.temperature)).items():
        print(f"{name} = {value}")
    return 0
