"""Counts the bytes that cross the process group under LoCo, DiLoCo and DDP, in real GRPO.

    python benchmarks/loco_traffic.py [--replicas N...] [--rounds N] [--work DIR]

The counts are the kernel's, of all that the ranks' TCP sockets received, and so include sizes,
votes, padding and gloo's own headers. LoCo's are of the second half of the rounds, since the first
send little. The exit status is 1 if a run in real processes ends with other weights than
loco_quality.py's run in one.
"""

import argparse
import multiprocessing
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from loco_grpo import HELD_OUT, SYNC_EVERY, Recipe, Trainer, small_model
from loco_quality import Experiment, train
from torch.nn.parallel import DistributedDataParallel

import pulse_rl
from pulse_rl._loco.settings import Mode
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.settings import ModelSettings
from pulse_rl._rl.tasks.arithmetic import Arithmetic

SEED = 1
BYTES_RECEIVED_OFFSET = 128  # In Linux's struct tcp_info.
MODES: tuple[Mode, ...] = ("dense", "paper", "tuned")


def bytes_received() -> int:
    total = 0
    for entry in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            if str(entry.readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += struct.unpack_from("Q", info, BYTES_RECEIVED_OFFSET)[0]
    return total


def traffic(step: Callable[[], object], steps: int) -> float:
    """The bytes of the mean rank."""
    before = bytes_received()
    dist.barrier()
    for _ in range(steps):
        step()
    received = torch.tensor(bytes_received() - before)
    dist.all_reduce(received)
    return int(received) / dist.get_world_size()


def run_rank(rank: int, experiment: Experiment, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=experiment.replicas)
    task = Arithmetic(experiment.held_out)
    model = Policy(experiment.model, ModelSettings(device="cpu")).stored
    flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    ddp, tokens = DistributedDataParallel(model), torch.zeros(1, 4, dtype=torch.int64)
    # Neither baseline's traffic depends on the data.
    rows = {
        "DDP": traffic(lambda: ddp(tokens, labels=tokens).loss.backward(), SYNC_EVERY),
        "DiLoCo, by all-reduce": traffic(lambda: dist.all_reduce(flat), 1),
    }
    for mode in MODES:
        policy = Policy(experiment.model, ModelSettings(device="cpu"))
        trainer = Trainer(policy, task, experiment.recipe, SEED, rank)
        rounds = 1 if mode == "dense" else experiment.rounds
        with pulse_rl.LoCo(
            policy.stored, trainer.learner.optimizer, sync_every=SYNC_EVERY, mode=mode
        ) as loco:
            traffic(trainer.step, rounds // 2 * SYNC_EVERY)
            late = rounds - rounds // 2
            rows[f"LoCo, {mode}"] = traffic(trainer.step, late * SYNC_EVERY) / late
    dist.destroy_process_group()
    if rank != 0:
        return
    print(f"{experiment.replicas} replicas of {len(flat)} weights; a rank receives, in a round:")
    ddp_bytes, diloco_bytes, *_ = rows.values()
    for label, size in rows.items():
        print(
            f"  {label:<24}{size:>12,.0f} bytes {diloco_bytes / size:>7.2f}x less than DiLoCo "
            f"{ddp_bytes / size:>7.1f}x less than DDP"
        )
    if experiment.replicas == 2:
        assert loco.last_round is not None
        if train(experiment, MODES[-1], SEED).digest != loco.last_round.digest:
            sys.exit("the run in one process ended with other weights")
        print("  The run in one process ends with the same digest.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--lr", type=float, default=3e-6)
    parser.add_argument("--work", type=Path, help="where the small model is kept")
    args = parser.parse_args()

    multiprocessing.set_forkserver_preload(["loco_quality"])
    with tempfile.TemporaryDirectory() as temporary:
        model = small_model(args.work or Path(temporary))
        experiment = Experiment(model, "fp32", Recipe(args.lr, 8, 8), HELD_OUT, 0, args.rounds)
        for replicas in args.replicas:
            arguments = (replace(experiment, replicas=replicas), f"{temporary}/store{replicas}")
            torch.multiprocessing.start_processes(  # type: ignore[attr-defined, no-untyped-call]
                run_rank, arguments, replicas, start_method="forkserver"
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
