"""Measures one replica's own work in a round of two, beside the same steps in PyTorch.

The other replica's message is made beforehand, so no network is timed. Weights, moves and error
buffers are those of a small synthetic run after 20 rounds, repeated to the size asked for. With one
thread the times are CPU times. It needs 18 bytes a weight, or 24 in dense mode.
"""

import ctypes
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from benchmarks.common.measuring import MB, MemoryWatch
from benchmarks.common.report import Figure, new_parser, positive, report
from pulse_rl import _core
from pulse_rl._arrays import wrap
from pulse_rl._arrays.array import HostBytes
from pulse_rl._arrays.bound import BoundArrays
from pulse_rl._arrays.devices import Gpus
from pulse_rl._loco.group_rounds import GroupRounds
from pulse_rl._loco.peers import Peers
from pulse_rl._loco.rounds import Trainer
from pulse_rl._loco.settings import Settings, choose_settings, new_replica
from pulse_rl._ranks.vote import Ballot, Outcome, Tally

TILE = 8192
SAMPLE = 1 << 20
COPIES = 4  # How many times a tensor repeats the sample.
MOVE = 4e-6  # The paper's gate then sends about an eighth of the weights.

Entries = tuple[Tensor | None, Tensor]  # Positions, unless dense, and values.


@dataclass
class Start:
    """The state of one tensor before a round. The lists have an entry for each replica."""

    theta: Tensor
    momentum: Tensor
    errors: list[Tensor]
    weights: list[Tensor]


def as_replica(
    tensors: Sequence[Tensor], settings: Settings, rank: int
) -> tuple[_core.LocoReplica, BoundArrays]:
    bound = BoundArrays((wrap(str(i), tensor) for i, tensor in enumerate(tensors)), Gpus())
    return new_replica([array.info for array in bound.arrays], settings, rank, 2, 0), bound


def steady_start(settings: Settings) -> Start:
    torch.manual_seed(0)
    weights = list((0.02 * torch.randn(SAMPLE)).repeat(2, 1))
    replicas = [as_replica([own], settings, rank) for rank, own in enumerate(weights)]
    for core, _ in replicas:
        core.state(0)[0][:] = weights[0].numpy()
    for done in range(21):
        if done:
            messages = [core.encode(done, 0, own.native, False)[0] for core, own in replicas]
            for core, bound in replicas:
                core.apply(done, 0, messages, bound.native, False)
        for own in weights:
            own.add_(MOVE * torch.randn(SAMPLE))
    states = [[torch.tensor(a).repeat(COPIES) for a in core.state(0)] for core, _ in replicas]
    moved = [own.repeat(COPIES) for own in weights]
    return Start(states[0][0], states[0][1], [state[2] for state in states], moved)


class RecordedPeer(Peers):
    """Rank 0 of two, whose peer has always sent `message`, and votes as it does."""

    def __init__(self, message: list[HostBytes]) -> None:
        super().__init__(None, [], 1)
        self._message = message

    def cast(self, ballot: Ballot, tally: Tally) -> Outcome:
        return tally({0: ballot, 1: ballot})

    def exchange(self, parts: Sequence[HostBytes]) -> list[list[HostBytes]]:
        return [list(parts), self._message]


def peer_message(start: Start, settings: Settings, tensors: int) -> list[HostBytes]:
    peer, bound = as_replica([start.weights[1]] * tensors, settings, 1)
    for index in range(tensors):
        theta, _, error = peer.state(index)
        theta[:], error[:] = start.theta.numpy(), start.errors[1].numpy()
    return [peer.encode(2, segment, bound.native, False)[0] for segment in range(peer.segments())]


def torch_split(theta: Tensor, w: Tensor, error: Tensor, settings: Settings) -> Entries:
    """Chooses what to send. Unlike LoCo it codes nothing and takes no checksum."""
    move = theta - w
    if not move.sum().isfinite():
        raise ValueError("training has diverged")
    if settings.mode == "dense":
        return None, move
    s = error.add_(move)
    gate = theta.bfloat16() != torch.sub(theta, s, alpha=settings.gain).bfloat16()
    if settings.floor:
        scale = torch.linalg.vector_norm(move.view(-1, TILE), dim=1) * (settings.floor / TILE**0.5)
        thresholds = (scale.view(torch.int32) & -65536).view(torch.float32)
        gate &= (s.view(-1, TILE).abs() >= thresholds[:, None] / 2).view(-1)
    positions = gate.nonzero().squeeze(1)
    values = s[positions]
    if not settings.floor:
        error.index_fill_(0, positions, 0)
        return positions, values
    least, spacing = thresholds.view(torch.int32)[positions // TILE], 1 << 24 - settings.value_bits
    above = (values.abs().view(torch.int32) - least).clamp_(min=0).add_(spacing // 2) & -spacing
    values = above.add_(least).view(torch.float32).copysign_(values)
    error.index_add_(0, positions, values, alpha=-1)
    return positions, values


def torch_step(
    theta: Tensor, momentum: Tensor, w: Tensor, messages: list[Entries], settings: Settings
) -> None:
    total = torch.zeros_like(theta)
    for positions, values in messages:
        total.add_(values) if positions is None else total.index_add_(0, positions, values)
    total /= len(messages)
    torch.add(total, momentum, alpha=settings.outer_momentum, out=momentum)
    theta.sub_(total.add_(momentum, alpha=settings.outer_momentum), alpha=settings.outer_lr)
    w.copy_(theta)


def measure(mode: str, tensors: int, threads: int, repeats: int) -> Iterator[Figure]:
    clock = time.process_time if threads == 1 else time.perf_counter
    settings = choose_settings(mode, 8, None, None, None, 0.7, 0.9)
    start = steady_start(settings)
    message = peer_message(start, settings, tensors)
    theirs = torch_split(start.theta, start.weights[1], start.errors[1].clone(), settings)
    model = torch.nn.ParameterList(start.theta.clone() for _ in range(tensors))
    optimizer = torch.optim.SGD(model.parameters())

    ctypes.CDLL(None).malloc_trim(0)
    memory = MemoryWatch()
    trainer = Trainer(model, optimizer, threads, state_on_gpu=False)
    rounds = GroupRounds(RecordedPeer(message), trainer, lambda: settings)
    rounds.done = 1  # Only a first round compares the replicas' steps.
    rounds.start()
    rounds.release_weights()
    state = rounds.state_dict()
    held = [
        (state["theta"][name], state["momentum"][name], state["error"][name], w.detach())
        for name, w in model.named_parameters()
    ]

    def timed(one_round: Callable[[], object]) -> float:
        rounds.done, rounds.local_steps = 1, settings.sync_every
        saved = (start.theta, start.momentum, start.errors[0], start.weights[0])
        for four in held:
            for tensor, values in zip(four, saved, strict=True):
                tensor.copy_(values)
        began = clock()
        one_round()
        return clock() - began

    def torch_round() -> None:
        for theta, momentum, error, w in held:
            own = torch_split(theta, w, error, settings)
            torch_step(theta, momentum, w, [own, theirs], settings)

    ours = min(timed(rounds.run) for _ in range(repeats))
    weights, message_bytes = tensors * len(start.theta), sum(map(len, message))
    added = memory.stop() / MB
    our_theta = held[-1][0].clone()
    plain = min(timed(torch_round) for _ in range(repeats))
    if np.mean(~np.isclose(held[-1][0], our_theta, rtol=0, atol=MOVE / 100)) > 1e-3:
        sys.exit(f"{mode}: PyTorch's steps gave another theta")

    yield Figure(f"{mode}: PyTorch", plain, "s", detail=f"{weights / 1e6:.0f}M weights")
    yield Figure(f"{mode}: LoCo", ours, "s", at_most=None if mode == "dense" else plain / 3)
    # Theta, the momentum and the error buffer take 12 bytes for each weight.
    needed = (12 * weights + message_bytes) / MB
    yield Figure(f"{mode}: memory that LoCo adds", added, "MB", at_most=needed + 128)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--weights", type=float, default=250e6)
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--modes", nargs="+", default=["tuned", "paper"])
    parser.add_argument("--repeats", type=positive, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    tensors = max(1, round(args.weights / (SAMPLE * COPIES)))
    figures = (
        figure
        for mode in args.modes
        for figure in measure(mode, tensors, args.threads, args.repeats)
    )
    return report(args, figures)


if __name__ == "__main__":
    sys.exit(main())
