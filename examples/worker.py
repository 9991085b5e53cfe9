"""Keeps a live model at the trainer's newest step: python examples/worker.py STREAM"""

import argparse

import torch
from toy_task import loss_of, new_model

import pulse_rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stream", help="a folder, s3://bucket/prefix or https://...")
parser.add_argument("--steps", type=int, default=10, help="stop at this step")
parser.add_argument("--trust", help="the trainer's public key")
args = parser.parse_args()

model = new_model().to(torch.bfloat16)

# With the model as its target, the subscriber keeps no copy of the weights.
with pulse_rl.Subscriber(args.stream, target=model, trust=args.trust) as subscriber:
    step = 0
    while step < args.steps:
        with subscriber.stage() as update:  # Slow. An engine keeps serving.
            update.apply_to(model)  # Short. An engine pauses around this line.
        step = update.step
        with torch.no_grad():
            loss = loss_of(model, seed=0)
        print(f"step {step}: loss {loss:.4f}, digest {pulse_rl.digest(model)}")
