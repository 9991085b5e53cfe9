"""Runs `pulse-rl train` on the tiny model, and reads what it leaves."""

import json

from safetensors.torch import load_file

from pulse_rl.__main__ import main

SMALL = ["--prompts=4", "--rollouts=6", "--lr=1e-3", "--validation-size=10", "--device=cpu"]
# These depend on the clock, or on what a stream held before.
UNREPEATABLE = {"seconds", "version", "patch_bytes"}


def arguments(model, out, *flags):
    return ["train", f"--model={model}", f"--output={out}", *SMALL, *map(str, flags)]


def train(model, out, *flags):
    assert main(arguments(model, out, *flags)) == 0
    return logged(out)


def logged(out):
    lines = map(json.loads, (out / "log.jsonl").read_text().splitlines()[1:])
    return [{key: line[key] for key in line.keys() - UNREPEATABLE} for line in lines]


def weights(out, step):
    tensors = load_file(out / f"checkpoint-{step}" / "model.safetensors")
    return {name: tensor.float().numpy().tobytes() for name, tensor in tensors.items()}


def checkpoints(out):
    return sorted(int(path.name.split("-")[1]) for path in out.glob("checkpoint-*"))
