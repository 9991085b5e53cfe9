"""A peer to measure against: top-k with 2-bit values and error feedback, after SparseLoCo.

It is this project's own version of the published outline, and its sizes are computed, not measured.
"""

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from .grpo import Trainer
from .sites import Run

CHUNK = 4096
BITS_AN_ENTRY = 12 + 2  # Its place in the chunk, and its value.


def _two_bits(values: torch.Tensor) -> torch.Tensor:
    """A sign, and the mean size of the larger or the smaller entries of the chunk."""
    sizes = values.abs()
    is_large = sizes > sizes.mean(-1, keepdim=True)
    large, small = (
        (sizes * half).sum(-1, keepdim=True) / half.sum(-1, keepdim=True).clamp(min=1)
        for half in (is_large, ~is_large)
    )
    return values.sign() * torch.where(is_large, large, small)


def train_top_k(
    trainers: list[Trainer],
    steps: int,
    sync_every: int,
    k: int = 64,
    outer_lr: float = 1,
    decay: float = 0.95,
) -> Run:
    """There is no outer momentum. Each site receives every other site's message."""
    theta = parameters_to_vector(trainers[0].model.parameters()).detach()
    chunks = -(-len(theta) // CHUNK)
    errors = torch.zeros(len(trainers), chunks, CHUNK)
    rewards = [trainers[0].held_out_reward()]
    for _ in range(steps // sync_every):
        total = torch.zeros(chunks, CHUNK)
        for trainer, error in zip(trainers, errors, strict=True):
            for _ in range(sync_every):
                trainer.find_gradient()
                trainer.apply_gradient()
            moved = theta - parameters_to_vector(trainer.model.parameters()).detach()
            error.mul_(decay).view(-1)[: len(theta)] += moved
            places = error.abs().topk(k).indices
            sent = torch.zeros_like(error).scatter_(-1, places, _two_bits(error.gather(-1, places)))
            error -= sent
            total += sent
        theta -= outer_lr * total.view(-1)[: len(theta)] / len(trainers)
        for trainer in trainers:
            vector_to_parameters(theta.clone(), trainer.model.parameters())
        rewards.append(trainers[0].held_out_reward())
    sent_bytes = steps // sync_every * len(theta) / CHUNK * k * BITS_AN_ENTRY / 8
    return Run(len(theta), rewards, sent_bytes, sent_bytes * (len(trainers) - 1))
