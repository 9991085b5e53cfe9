"""How a seed picks tokens, and how near a given token came to being picked.

Token ids are the leaves of a tree. At each level the branch with the largest log-probability plus
Gumbel noise wins, which samples the distribution exactly. Numerical drift can only change a close
race, so a validator that allows for drift still refuses nearly every other token. A draw against
summed probabilities would admit a whole band of ids, and one race of all ids would need far more
noise.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BRANCHES = 64


def rollout_seed(group_seed: bytes, index: int) -> bytes:
    return group_seed + index.to_bytes(4, "little")


def pick(probabilities: Tensor, rows: list[int], seeds: Sequence[bytes], position: int) -> Tensor:
    """The token that each seed picks from its row of [rows, vocabulary] probabilities."""
    return _pick(probabilities, rows, [(seed, position) for seed in seeds])


def pick_each(probabilities: Tensor, places: Sequence[tuple[bytes, int]]) -> Tensor:
    """The same, where each row has one seed and its own position."""
    return _pick(probabilities, list(range(len(places))), places)


def _pick(probabilities: Tensor, rows: list[int], places: Sequence[tuple[bytes, int]]) -> Tensor:
    levels = _tree(probabilities)
    noise = torch.from_numpy(_noise(places, len(levels)))
    noise = noise.to(probabilities.device)
    nodes = torch.zeros(len(rows), dtype=torch.int64, device=probabilities.device)
    for depth, level in enumerate(levels):
        nodes = nodes * _BRANCHES + (level[rows, nodes].log() + noise[:, depth]).argmax(-1)
    return nodes


def races(probabilities: Tensor, tokens: Tensor) -> Tensor:
    """[tokens, levels, branches]: the log-probabilities of the branches on each token's path."""
    levels = _tree(probabilities)
    rows = torch.arange(len(tokens), device=tokens.device)
    on_path = [
        level[rows, tokens // _BRANCHES ** (len(levels) - depth)]
        for depth, level in enumerate(levels)
    ]
    return torch.stack(on_path, dim=1).clamp(min=torch.finfo(torch.float32).tiny).log()


def misses(
    races: NDArray[np.float32], tokens: Sequence[int], seed: bytes, first: int = 0
) -> NDArray[np.float64]:
    """The nats by which each token, from position `first`, lost its races: 0 if `seed` picks it."""
    levels = races.shape[1]
    scores = races + _noise(((seed, first + offset) for offset in range(len(tokens))), levels)
    path = np.array(tokens)[:, None] // _BRANCHES ** np.arange(levels)[::-1] % _BRANCHES
    own = np.take_along_axis(scores, path[..., None], axis=2)[..., 0]
    return np.asarray((scores.max(2) - own).sum(1), np.float64)


def _tree(probabilities: Tensor) -> list[Tensor]:
    """The probability of each branch, as [rows, nodes, branches] for each level from the root."""
    if spare := -probabilities.shape[1] % _BRANCHES:
        probabilities = torch.nn.functional.pad(probabilities, (0, spare))
    level = probabilities.unflatten(1, (-1, _BRANCHES))
    return [level] if level.shape[1] == 1 else [*_tree(level.sum(2)), level]


def _noise(places: Iterable[tuple[bytes, int]], levels: int) -> NDArray[np.float32]:
    """[places, levels, branches] of Gumbel noise, for each seed and position."""
    words = b"".join(
        hashlib.shake_128(seed + position.to_bytes(4, "little")).digest(4 * levels * _BRANCHES)
        for seed, position in places
    )
    uniform = (np.frombuffer(words, "<u4") + 0.5) / 2**32
    return np.asarray(-np.log(-np.log(uniform)), np.float32).reshape(-1, levels, _BRANCHES)
