"""Forward passes that continue prompts, reading each prompt once however many rows share it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from pulse_rl._rl.policy import Model

Tokens: TypeAlias = Sequence[int]


class Predictions(NamedTuple):
    """What the model says of the token after each position, as [rows, positions, ...]."""

    logits: Tensor
    hidden: Tensor  # The last hidden state, which the output layer turned into the logits.


class Decoder(ABC):
    """Rows of tokens that grow. It starts with a row for each prompt."""

    first: Predictions  # After each prompt's last token.

    @abstractmethod
    def select(self, rows: Sequence[int]) -> None:
        """Keeps these rows, in this order, with any repeats."""

    @abstractmethod
    def extend(self, tokens: Tensor) -> Predictions:
        """Adds [rows, positions] tokens."""


def start_decoder(model: Model, prompts: Sequence[Tokens], one_token_at_a_time: bool) -> Decoder:
    if _cache_argument(model) and (one_token_at_a_time or _caches_only_attention(model)):
        return _CachedDecoder(model, prompts)
    return _PlainDecoder(model, prompts)


def predict_responses(
    model: Model, prompts: Sequence[Tokens], responses: Sequence[Tokens]
) -> Predictions:
    """The predictions of each response's own tokens. Those past a response's end mean nothing."""
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    rows = [distinct[tuple(prompt)] for prompt in prompts]
    decoder = start_decoder(model, list(distinct), one_token_at_a_time=False)
    first = Predictions(*(part[rows] for part in decoder.first))
    inputs = padded(responses, model.device)[:, :-1]
    if inputs.shape[1] == 0:
        return first
    decoder.select(rows)
    rest = decoder.extend(inputs)
    return Predictions(*(torch.cat(parts, dim=1) for parts in zip(first, rest, strict=True)))


def logits_in_one_pass(
    model: Model, prompts: Sequence[Tokens], responses: Sequence[Tokens]
) -> Tensor:
    """The logits of `predict_responses`, from one call that reads a prompt again for each row."""
    rows = [[*prompt, *response[:-1]] for prompt, response in zip(prompts, responses, strict=True)]
    tokens = padded(rows, model.device)
    # Counted from the end, which is right however many positions the model keeps.
    starts = torch.tensor([len(p) - 1 for p in prompts], device=model.device) - tokens.shape[1]
    offsets = torch.arange(max(map(len, responses)), device=model.device)
    kept = {"logits_to_keep": -int(starts.min())} if "logits_to_keep" in _arguments(model) else {}
    logits: Tensor = model(input_ids=tokens, use_cache=False, **kept).logits
    each_row = torch.arange(len(rows), device=model.device).unsqueeze(1)
    return logits[each_row, (starts.unsqueeze(1) + offsets).clamp(max=-1)]


def log_probabilities(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    return scaled.log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def padded(rows: Sequence[Sequence[float]], device: torch.device, left: bool = False) -> Tensor:
    width = max(map(len, rows))
    filled = [
        [*[0] * (width - len(row)), *row] if left else [*row, *[0] * (width - len(row))]
        for row in rows
    ]
    return torch.tensor(filled, device=device)


class _CachedDecoder(Decoder):
    def __init__(self, model: Model, prompts: Sequence[Tokens]) -> None:
        self._model = model
        self._cache = None
        self._cache_argument = _cache_argument(model)
        self._arguments = _arguments(model)
        self._mask = padded([[1] * len(prompt) for prompt in prompts], model.device, left=True)
        self.first = self._run(padded(prompts, model.device, left=True), keep=1)

    def select(self, rows: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._mask))):
            index = torch.tensor(rows, device=self._model.device)
            self._mask = self._mask[index]
            assert self._cache is not None
            self._cache.reorder_cache(index)

    def extend(self, tokens: Tensor) -> Predictions:
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        return self._run(tokens, keep=tokens.shape[1])

    def _run(self, tokens: Tensor, keep: int) -> Predictions:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": keep}
        # A model with no attention masks its input, so it takes no mask for what it has read.
        masked = self._cache is None or any(isinstance(x, DynamicLayer) for x in self._cache.layers)
        output, hidden = _forward(
            self._model,
            input_ids=tokens,
            attention_mask=self._mask if masked else None,
            use_cache=True,
            **{self._cache_argument: self._cache},
            **{name: value for name, value in optional.items() if name in self._arguments},
        )
        self._cache = output[self._cache_argument]
        return Predictions(output.logits[:, -keep:], hidden[:, -keep:])


class _PlainDecoder(Decoder):
    """Reads every row again at each call. Padding on the right is safe in any causal model."""

    def __init__(self, model: Model, prompts: Sequence[Tokens]) -> None:
        self._model = model
        self._rows = [list(prompt) for prompt in prompts]
        self.first = self._run(keep=1)

    def select(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]

    def extend(self, tokens: Tensor) -> Predictions:
        self._rows = [row + more for row, more in zip(self._rows, tokens.tolist(), strict=True)]
        return self._run(keep=tokens.shape[1])

    def _run(self, keep: int) -> Predictions:
        device = self._model.device
        output, hidden = _forward(
            self._model, input_ids=padded(self._rows, device), use_cache=False
        )
        rows = torch.arange(len(self._rows), device=device).unsqueeze(1)
        last = padded([range(len(row) - keep, len(row)) for row in self._rows], device)
        return Predictions(output.logits[rows, last], hidden[rows, last])


def _forward(model: Model, **arguments: Any) -> tuple[Any, Tensor]:
    """Catches the output layer's input, where `output_hidden_states` would keep every layer's."""
    seen: list[Tensor] = []
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        output = model(**arguments)
    return output, seen[-1]


def _arguments(model: Model) -> Any:
    return inspect.signature(model.forward).parameters


def _cache_argument(model: Model) -> str:
    """Its name depends on the version of transformers. Empty if there is no ordinary cache."""
    if not model._supports_default_dynamic_cache():
        return ""
    return next((name for name in ("cache", "past_key_values") if name in _arguments(model)), "")


def _caches_only_attention(model: Model) -> bool:
    """A recurrent state takes only single tokens, and no gradient."""
    if getattr(model, "_is_stateful", False):
        return False
    layers = DynamicCache(config=model.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
