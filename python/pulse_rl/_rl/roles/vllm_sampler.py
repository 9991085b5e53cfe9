"""Samples a worker's groups on a vLLM server, and proves them with the worker's own model.

The server returns only tokens. One pass over them gives the hidden states and log-probabilities,
and shows whether they are the assigned draws, so a wrongly set up server never costs the key.
"""

import logging
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from multiprocessing.pool import ThreadPool

import numpy as np

from pulse_rl._draws import misses, rollout_seed
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.decoding import Tokens
from pulse_rl._rl.proof import Errors, drift_of, find_rejections, make_proof, tokens_problem
from pulse_rl._rl.replay import replay
from pulse_rl._rl.roles.uploads import Response, sample_with_proofs
from pulse_rl._rl.roles.windows import Assignment
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.tolerances import Tolerances
from pulse_rl.integrations import EngineError
from pulse_rl.integrations._servers import Client
from pulse_rl.integrations.vllm import DRAWS_ARGUMENT

PROCESSOR = "pulse_rl.integrations.vllm.draws:AssignedDraws"
_REQUEST_SECONDS = 3600
# vLLM takes 128 by default. A response that ends at another is cut here instead.
_MOST_STOP_TOKENS = 100
_logger = logging.getLogger("pulse_rl")


def api_key() -> str:
    return os.environ.get("PULSE_SERVER_API_KEY", "").strip()


class VllmSampler:
    """It serves one task and one tokenizer. `pooled` is whether the trainer pools errors."""

    def __init__(self, url: str, tolerances: Tolerances, pooled: bool = True) -> None:
        self._client = Client(url, _REQUEST_SECONDS, api_key())
        self.url, self._tolerances, self._pooled = self._client.url, tolerances, pooled
        self._stop_tokens: list[int] | None = None

    def sample(
        self, sampler: Sampler, assignments: Sequence[Assignment], version: int | None = None
    ) -> list[list[Response]]:
        """The server must hold `sampler`'s weights. With `version`, it must also say so."""
        with closing(self.generate(sampler, assignments, version)) as generated:
            groups = [
                self.prove(sampler, *pair) for pair in zip(assignments, generated, strict=True)
            ]
        failed = sum(group.count(None) for group in groups)
        total = len(groups) * sampler.settings.rollouts
        if 2 * failed > total:
            raise InvalidArgumentError(
                f"{failed} of {total} responses from {self.url} are not the assigned "
                f"draws. Start it with --logits-processors {PROCESSOR}, on this run's model, and "
                "with no quantisation"
            )
        if failed:
            _logger.warning(
                "%d of %d responses from %s are not the assigned draws; sampling their groups here",
                *(failed, total, self.url),
            )
        again = [one for one, group in zip(assignments, groups, strict=True) if None in group]
        fresh = iter(sample_with_proofs(sampler, again))
        return [next(fresh) if None in group else list(filter(None, group)) for group in groups]

    def generate(
        self, sampler: Sampler, assignments: Sequence[Assignment], version: int | None
    ) -> Generator[list[Tokens], None, None]:
        """Yields each group's responses, while the server goes on with the later ones."""
        if self._stop_tokens is None:
            self._stop_tokens = list(islice(sampler.ending_tokens(), _MOST_STOP_TOKENS))
        size = sampler.settings.rollouts
        requests = [
            (prompt, rollout_seed(assignment.seed, index))
            for assignment in assignments
            for prompt in [sampler.prompt_tokens(sampler.task.train[assignment.problem])]
            for index in range(size)
        ]
        # Unlike an executor's, its threads do not hold up an exit.
        with ThreadPool(min(sampler.settings.sampling_batch, len(requests))) as pool:
            replies = pool.imap(lambda one: self._complete(sampler, *one, version), requests)
            for _ in assignments:
                yield [_up_to_its_end(sampler, tokens) for tokens in islice(replies, size)]

    def prove(
        self, sampler: Sampler, assignment: Assignment, responses: Sequence[Tokens]
    ) -> list[Response | None]:
        """None for each that a validator would reject, or that could lead to a suspension."""
        proved: list[Response | None] = [None] * len(responses)
        temperature = sampler.settings.temperature
        prompt = sampler.prompt_tokens(sampler.task.train[assignment.problem])
        readable = [i for i, one in enumerate(responses) if not tokens_problem(sampler, one)]
        readable.sort(key=lambda i: len(responses[i]))
        replays = replay(sampler.model, prompt, [responses[i] for i in readable], temperature)
        passed: dict[int, Errors] = {}
        for index, replayed in zip(readable, replays, strict=True):
            tokens = tuple(responses[index])
            lost = misses(replayed.races, tokens, rollout_seed(assignment.seed, index))
            errors = Errors(np.zeros_like(lost), np.zeros_like(lost), lost)
            if not any(find_rejections(errors, self._tolerances, temperature)):
                proof = make_proof(replayed.hidden, tokens, assignment.proof_key(index))
                proved[index] = Response(tokens, tuple(replayed.logprobs.tolist()), proof)
                passed[index] = errors
        if self._pooled:
            for index in _worst(passed, self._tolerances.at(temperature, "draws", "pooled")):
                proved[index] = None
        return proved

    def _complete(
        self, sampler: Sampler, prompt: Tokens, seed: bytes, version: int | None
    ) -> list[int]:
        request = {
            "prompt": prompt,
            "max_tokens": sampler.max_new_tokens,
            "temperature": 0,  # The processor applies the real one.
            "repetition_penalty": 1,  # A model's generation_config.json may set another.
            "ignore_eos": True,
            "stop_token_ids": self._stop_tokens,
            "return_token_ids": True,
            "return_weight_versions": version is not None,
            "vllm_xargs": {DRAWS_ARGUMENT: [seed.hex(), len(prompt), sampler.settings.temperature]},
        }
        reply = self._client.post("/v1/completions", request)
        if reply.status == 400:  # Such as a --max-model-len that is too low.
            raise InvalidArgumentError(str(reply.error()))
        with reply.reading("choices") as choices:
            tokens, finish = list(choices[0]["token_ids"]), choices[0]["finish_reason"]
            spans = choices[0]["weight_versions"] if version is not None else ()
            if others := {span["version"] for span in spans} - {str(version)}:
                raise EngineError(
                    f"{self.url} sampled with version {min(others)}, and not {version}; "
                    "does something else update it?"
                )
        if finish not in ("stop", "length"):
            raise EngineError(f"{self.url} ended a response with {finish!r}")
        return tokens


def _worst(group: Mapping[int, Errors], pooled_limit: float) -> list[int]:
    """Those without which the group is within the limit. A block of such groups is never high."""

    def error(indices: Sequence[int]) -> float:
        return drift_of([group[index] for index in indices]).root_mean_square("draws")

    kept, dropped = sorted(group, key=lambda index: error([index])), []
    while kept and error(kept) > pooled_limit:
        dropped.append(kept.pop())
    return dropped


def _up_to_its_end(sampler: Sampler, tokens: Tokens) -> Tokens:
    ends = (place for place, token in enumerate(tokens, start=1) if sampler.ends_response(token))
    return tokens[: next(ends, len(tokens))]
