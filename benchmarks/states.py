"""Checkpoints as state dicts in memory."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

State = dict[str, torch.Tensor]


def mapped(checkpoint: Path) -> State:
    files = [checkpoint] if checkpoint.is_file() else sorted(checkpoint.glob("*.safetensors"))
    if not files:
        sys.exit(f"there is no safetensors file at {checkpoint}")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def tensors_of(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Reads one tensor at a time into memory."""
    state = mapped(folder)
    for name in list(state):
        yield name, state.pop(name).clone()


def load(folder: Path) -> State:
    return dict(tensors_of(folder))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())
