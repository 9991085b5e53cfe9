"""Checkpoints as state dicts in memory."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

State = dict[str, torch.Tensor]


def mapped(folder: Path) -> State:
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        sys.exit(f"{folder} holds no safetensors file")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def load(folder: Path) -> State:
    return {name: tensor.clone() for name, tensor in mapped(folder).items()}


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())
