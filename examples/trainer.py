"""Trains a model and publishes every step: python examples/trainer.py STREAM"""

import argparse

import torch
from toy_task import new_model, train_step

import pulse_rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stream", help="a folder or s3://bucket/prefix")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--key", help="a signing key from `pulse keygen`")
args = parser.parse_args()

model = new_model()  # F32 master weights, which are published as BF16.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

with pulse_rl.Publisher(args.stream, key=args.key) as publisher:
    for step in range(1, args.steps + 1):
        train_step(model, optimizer, seed=step)
        sent = publisher.publish(model, step=step)  # The upload goes on behind the next step.
        print(f"step {step}: {sent.info.share_changed:.2%} changed, digest {sent.digest}")
