"""What a model says of responses that someone else claims to have sampled from it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pulse_rl._draws import races
from pulse_rl._rl.decoding import Predictions, Tokens, padded, start_decoder
from pulse_rl._rl.policy import Model

Values: TypeAlias = NDArray[np.float64]

# A call of the model returns the logits of all its tokens: 1.2 GB in FP32, with 150,000 ids.
BATCH_TOKENS = 2048
_POSITIONS_AT_ONCE = 64


class Replay(NamedTuple):
    """Each has an entry for each token of a response."""

    hidden: Tensor
    logprobs: Values
    races: NDArray[np.float32]


def replay(
    model: Model,
    prompt: Tokens,
    responses: Sequence[Tokens],
    temperature: float,
    batch_tokens: int = BATCH_TOKENS,
) -> Iterator[Replay]:
    """Reads each distinct response of a batch once, and the prompt once for the batch."""
    for batch in _batches(responses, batch_tokens):
        distinct = list(dict.fromkeys(batch))
        replays = _replay_batch(model, prompt, distinct, temperature, batch_tokens)
        yield from (replays[distinct.index(response)] for response in batch)


def _batches(responses: Sequence[Tokens], batch_tokens: int) -> Iterator[list[tuple[int, ...]]]:
    batch: list[tuple[int, ...]] = []
    for response in responses:
        if batch and (len(batch) + 1) * max(len(response), *map(len, batch)) > batch_tokens:
            yield batch
            batch = []
        batch.append(tuple(response))
    if batch:
        yield batch


@torch.no_grad()
def _replay_batch(
    model: Model, prompt: Tokens, responses: Sequence[Tokens], temperature: float, batch_tokens: int
) -> list[Replay]:
    tokens = padded(responses, model.device)
    decoder = start_decoder(model, [prompt], one_token_at_a_time=False)
    rows = [0] * len(responses)
    first = Predictions(*(part[rows] for part in decoder.first))
    pieces = [_summarise(first, tokens[:, :1], temperature)]
    decoder.select(rows)
    # Only a response that is longer than a whole batch takes more than one pass.
    for start in range(1, tokens.shape[1], batch_tokens):
        predicted = tokens[:, start : start + batch_tokens]
        inputs = tokens[:, start - 1 : start - 1 + predicted.shape[1]]
        pieces.append(_summarise(decoder.extend(inputs), predicted, temperature))
    hidden, logprobs, paths = (torch.cat(parts, dim=1) for parts in zip(*pieces, strict=True))
    return [
        Replay(hidden[row, :end], logprobs[row, :end].double().numpy(), paths[row, :end].numpy())
        for row, end in enumerate(map(len, responses))
    ]


def _summarise(predictions: Predictions, tokens: Tensor, temperature: float) -> list[Tensor]:
    """The fields of a Replay as [rows, positions, ...], so that the logits can be freed."""
    own, paths = [], []
    all_logits = predictions.logits.flatten(0, 1).split(_POSITIONS_AT_ONCE)
    for logits, ids in zip(all_logits, tokens.flatten().split(_POSITIONS_AT_ONCE), strict=True):
        logprobs = (logits.float() / temperature).log_softmax(-1)
        own.append(logprobs.gather(1, ids.unsqueeze(1)).squeeze(1))
        paths.append(races(logprobs.exp_(), ids))
    by_row = (torch.cat(parts).unflatten(0, tokens.shape) for parts in (own, paths))
    return [part.cpu() for part in (predictions.hidden, *by_row)]
