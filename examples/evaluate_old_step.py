"""Keeps every step, then evaluates an old one: python examples/evaluate_old_step.py STREAM"""

import argparse
import tempfile
from pathlib import Path

import torch
from toy_task import loss_of, new_model, train_step
from transformers import AutoModelForCausalLM

import pulse_rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stream", help="a folder or s3://bucket/prefix")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--evaluate", type=int, default=7, metavar="STEP")
args = parser.parse_args()

model = new_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

with pulse_rl.Publisher(args.stream, retention=pulse_rl.Retention(versions=None)) as publisher:
    for step in range(1, args.steps + 1):
        train_step(model, optimizer, seed=step)
        publisher.publish(model, step=step)

versions = pulse_rl.log(args.stream)
stored = sum(version.bytes for version in versions)
print(f"{len(versions)} steps take {stored / versions[0].dense_bytes:.2f} times one checkpoint")

with tempfile.TemporaryDirectory() as parent, torch.no_grad():
    folder = Path(parent) / "model"
    pulse_rl.pull(args.stream, folder, step=args.evaluate)
    old = AutoModelForCausalLM.from_pretrained(folder)
    print(f"step {args.evaluate}: loss {loss_of(old, seed=0):.4f}, digest {pulse_rl.digest(old)}")
