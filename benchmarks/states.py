"""Checkpoints as state dicts in memory."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

State = dict[str, torch.Tensor]


def mapped(checkpoint: Path) -> State:
    files = [checkpoint] if checkpoint.is_file() else sorted(checkpoint.glob("*.safetensors"))
    if not files:
        sys.exit(f"there is no safetensors file at {checkpoint}")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def load(folder: Path) -> State:
    return {name: tensor.clone() for name, tensor in mapped(folder).items()}


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())
