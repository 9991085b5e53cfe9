"""Each rank publishes its shard: torchrun --nproc-per-node 2 examples/fsdp2_trainer.py STREAM"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from toy_task import new_model, train_step

import pulse_rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stream", help="s3://bucket/prefix, or a folder that every rank can reach")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")

model = new_model()
for layer in model.get_submodule("model.layers").children():
    fully_shard(layer)
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

with pulse_rl.Publisher(args.stream, group=dist.group.WORLD) as publisher:
    for step in range(1, args.steps + 1):
        train_step(model, optimizer, seed=step * dist.get_world_size() + dist.get_rank())
        sent = publisher.publish(model, step=step)
        if dist.get_rank() == 0:
            print(f"step {step}: {sent.info.share_changed:.2%} changed, digest {sent.digest}")

dist.destroy_process_group()
