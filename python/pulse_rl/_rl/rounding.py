"""A model as it would run on weights that were rounded to 8 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn import Linear, functional

from pulse_rl._rl.policy import Model

_LARGEST_LEVEL = 127


def rounded(weight: Tensor, per_scale: int | None) -> Tensor:
    """To signed 8-bit integers, with a scale for each `per_scale` weights of a row, or each row."""
    width = weight.shape[1]
    blocks = functional.pad(weight.float(), (0, -width % (per_scale or width)))
    blocks = blocks.unflatten(1, (-1, per_scale or width))
    scale = blocks.abs().amax(2, keepdim=True).clamp_(min=1e-12) / _LARGEST_LEVEL
    levels: Tensor = (blocks / scale).round_()
    return levels.mul_(scale).flatten(1)[:, :width].to(weight.dtype)


def rounded_layers(model: Model) -> list[Linear]:
    """Quantisers usually leave the output layer alone."""
    output = model.get_output_embeddings()
    return [layer for layer in model.modules() if type(layer) is Linear and layer is not output]


@contextmanager
def running_rounded(model: Model, per_scale: int | None) -> Iterator[None]:
    """Each layer is rounded as it runs, so the weights are neither written nor all copied."""
    layers = rounded_layers(model)
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer, per_scale)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


@torch.no_grad()
def _forward(layer: Linear, per_scale: int | None, inputs: Tensor) -> Tensor:
    return functional.linear(inputs, rounded(layer.weight, per_scale), layer.bias)
