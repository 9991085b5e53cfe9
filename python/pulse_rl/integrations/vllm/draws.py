"""A logits processor with which vLLM samples what a worker's assigned seeds pick.

Start vLLM with `--logits-processors pulse_rl.integrations.vllm.draws:AssignedDraws`. It leaves
alone any request that does not come from `pulse-rl worker`.
"""

import math
from typing import Any, NamedTuple

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from pulse_rl._draws import pick_each
from pulse_rl.integrations.vllm import DRAWS_ARGUMENT

__all__ = ["AssignedDraws"]


class _Draws(NamedTuple):
    seed: bytes
    prompt_tokens: int
    temperature: float


class AssignedDraws(LogitsProcessor):  # type: ignore[misc]
    """Leaves one token possible, so that no sampling setting of the server can change the choice.

    The choice depends only on the seed and the position, so a request may be computed again.
    """

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._by_slot: dict[int, _Draws | None] = {}

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        _draws_of(sampling_params)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        draws = self._by_slot[req_idx] = _draws_of(sampling_params)
        return draws is not None

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        by_row = map(self._by_slot.get, ctx.expanded_idx_mapping.tolist())
        own = {row: draws for row, draws in enumerate(by_row) if draws is not None}
        if not own:
            return logits
        rows, last_read = list(own), ctx.pos.tolist()
        # vLLM also samples after each piece of a long prompt, and drops the result.
        places = [(d.seed, max(last_read[row] + 1 - d.prompt_tokens, 0)) for row, d in own.items()]
        temperatures = logits.new_tensor([[draws.temperature] for draws in own.values()])
        tokens = pick_each((logits[rows] / temperatures).softmax(-1), places)
        logits[rows] = -math.inf
        logits[rows, tokens] = 0
        return logits


def _draws_of(sampling_params: Any) -> _Draws | None:
    """An exception in the sampler would end the server, so this refuses all that it cannot use."""
    match (sampling_params.extra_args or {}).get(DRAWS_ARGUMENT):
        case None:
            return None
        case [str(seed), int(tokens), float(temperature) | int(temperature)] if (
            tokens > 0 and 0 < temperature < 1e30
        ):
            return _Draws(bytes.fromhex(seed), tokens, float(temperature))
        case _:
            raise ValueError(
                f"{DRAWS_ARGUMENT} must be a seed, a prompt's length and a temperature"
            )
