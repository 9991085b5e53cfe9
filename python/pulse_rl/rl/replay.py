"""What a model says of responses that someone else claims to have sampled from it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pulse_rl.rl.decoding import Tokens, predict_responses
from pulse_rl.rl.policy import Model

Values: TypeAlias = NDArray[np.float64]

# A pass holds the logits of all its tokens: 1.2 GB in FP32, for a vocabulary of 150,000.
BATCH_TOKENS = 2048
_POSITIONS_AT_ONCE = 256


class Replay(NamedTuple):
    """Each has an entry for each token of a response."""

    hidden: Tensor
    logprobs: Values
    below: Values  # The summed probability of all lower ids: where the token's draws begin.


def replay(
    model: Model,
    prompt: Tokens,
    responses: Sequence[Tokens],
    temperature: float,
    batch_tokens: int = BATCH_TOKENS,
) -> Iterator[Replay]:
    """Reads each response once, and the prompt once for each batch of them."""
    for batch in _batches(responses, batch_tokens):
        yield from _replay_batch(model, prompt, batch, temperature)


def _batches(responses: Sequence[Tokens], batch_tokens: int) -> Iterator[list[Tokens]]:
    batch: list[Tokens] = []
    for response in responses:
        if batch and (len(batch) + 1) * max(len(response), *map(len, batch)) > batch_tokens:
            yield batch
            batch = []
        batch.append(response)
    if batch:
        yield batch


@torch.no_grad()
def _replay_batch(
    model: Model, prompt: Tokens, responses: list[Tokens], temperature: float
) -> list[Replay]:
    predictions = predict_responses(model, [prompt] * len(responses), responses)
    replays = []
    for response, logits, hidden in zip(responses, *predictions, strict=True):
        tokens = torch.tensor(response, device=logits.device).split(_POSITIONS_AT_ONCE)
        pieces = zip(logits[: len(response)].split(_POSITIONS_AT_ONCE), tokens, strict=True)
        places = torch.cat([_locate(*piece, temperature) for piece in pieces])
        logprobs, below = places.cpu().double().numpy().T
        replays.append(Replay(hidden[: len(response)].to("cpu", copy=True), logprobs, below))
    return replays


def _locate(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """[positions, 2]: each token's log-probability, and the summed probability of lower ids."""
    logprobs = (logits.float() / temperature).log_softmax(-1)
    column = tokens.unsqueeze(1)
    own = logprobs.gather(1, column).squeeze(1)
    probabilities = logprobs.exp_()
    total = probabilities.sum(1)
    ids = torch.arange(logits.shape[1], device=logits.device)
    return torch.stack([own, probabilities.masked_fill_(ids >= column, 0).sum(1) / total], dim=1)
