"""Samples a policy's responses to a task's problems, and scores them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import torch
from jinja2 import TemplateError
from torch import Tensor

from pulse_rl._draws import pick, rollout_seed
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.decoding import Tokens, start_decoder
from pulse_rl._rl.policy import Model, Tokenizer
from pulse_rl._rl.settings import SamplingSettings
from pulse_rl._rl.tasks import Problem, Score, Task
from pulse_rl._task import Completion

# Some chat templates write today's date, but a prompt must be the same on every day and machine.
_TEMPLATE_DATE = datetime(2024, 7, 26)
# Many chat templates skip any other in silence, such as "User" or "human".
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_ASKS_FOR_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Rollout:
    tokens: tuple[int, ...]  # The response, with the token that ended it.
    logprobs: tuple[float, ...]  # Of each token, at the sampling temperature.
    hidden: Tensor | None = field(default=None, compare=False)  # [tokens, width], if asked for.


@dataclass(frozen=True)
class Group:
    """The responses to one prompt."""

    prompt: tuple[int, ...]
    rollouts: tuple[Rollout, ...]


@dataclass(frozen=True)
class ScoredGroup(Group):
    scores: tuple[Score, ...]


class Sampler:
    def __init__(
        self, model: Model, tokenizer: Tokenizer, task: Task, settings: SamplingSettings
    ) -> None:
        self.model = model
        self.task = task
        self.settings = settings
        self.max_new_tokens = settings.max_new_tokens or task.max_new_tokens
        self._tokenizer = tokenizer
        declared = model.generation_config.eos_token_id
        self._end_tokens = {tokenizer.eos_token_id}
        self._end_tokens.update(declared if isinstance(declared, list) else [declared])

    @property
    def vocabulary(self) -> int:
        """The number of ids that the model can both read and predict."""
        layers = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        return min(len(layer.weight) for layer in layers)

    def prompt_tokens(self, problem: Problem) -> tuple[int, ...]:
        """Raises if the prompt and the longest response do not fit the model."""
        prompt, has_template = problem.prompt, self._tokenizer.chat_template is not None
        if isinstance(prompt, str) and not (self.task.chat and has_template):
            tokens = self._tokenizer.encode(prompt)
        else:
            tokens = self._tokenizer.encode(self._as_chat(problem), add_special_tokens=False)
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if limit is not None and len(tokens) + self.max_new_tokens > limit:
            raise InvalidArgumentError(
                f"a prompt of {len(tokens)} tokens and a response of {self.max_new_tokens} do not "
                f"fit the model's {limit} positions; lower the longest response, or drop the "
                f"problem that starts {problem.text[:80]!r}"
            )
        return tuple(tokens)

    def ends_response(self, token: int) -> bool:
        if token in self._end_tokens:
            return True
        return self.task.ends_at_newline and "\n" in self._tokenizer.decode([token])

    def ending_tokens(self) -> Iterator[int]:
        """Every id that ends a response, starting with the model's own."""
        ids = range(self.vocabulary)
        yield from (token for token in ids if token in self._end_tokens)
        yield from (t for t in ids if t not in self._end_tokens and self.ends_response(t))

    def text(self, tokens: Tokens) -> str:
        return Completion(self._tokenizer.decode(list(tokens), skip_special_tokens=True), tokens)

    def sample(
        self, problems: Sequence[Problem], seeds: Sequence[bytes], keep_hidden: bool = False
    ) -> list[Group]:
        """A group for each problem, from its seed. It uses no other randomness."""
        size = self.settings.rollouts
        prompts = [self.prompt_tokens(problem) for problem in problems]
        own_seeds = [rollout_seed(seed, i) for seed in seeds for i in range(size)]
        rollouts = self._generate(
            [prompt for prompt in prompts for _ in range(size)], own_seeds, keep_hidden
        )
        return [
            Group(prompt, tuple(rollouts[i * size : (i + 1) * size]))
            for i, prompt in enumerate(prompts)
        ]

    def score(self, problems: Sequence[Problem], groups: Sequence[Group]) -> list[ScoredGroup]:
        attempts = [
            (problem, self.text(rollout.tokens))
            for problem, group in zip(problems, groups, strict=True)
            for rollout in group.rollouts
        ]
        scores = iter(self.task.score(attempts))
        return [
            ScoredGroup(group.prompt, group.rollouts, tuple(next(scores) for _ in group.rollouts))
            for group in groups
        ]

    def pass_at_1(self, problems: Sequence[Problem]) -> float:
        """The share of the problems that greedy decoding gets right."""
        responses = self.greedy([self.prompt_tokens(problem) for problem in problems])
        return self.count_correct(problems, responses) / len(problems)

    def greedy(self, prompts: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return [rollout.tokens for rollout in self._generate(prompts, None, False)]

    def count_correct(self, problems: Sequence[Problem], responses: Sequence[Tokens]) -> int:
        attempts = list(zip(problems, map(self.text, responses), strict=True))
        return sum(score.correct for score in self.task.score(attempts))

    def _as_chat(self, problem: Problem) -> str:
        if self._tokenizer.chat_template is None:
            raise InvalidArgumentError(
                "the prompts are chat messages, but the model's tokenizer has no chat template; "
                "use an instruct model, or give each prompt as text"
            )
        prompt = problem.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        is_begun = messages[-1]["role"] == "assistant"
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=not is_begun,
                continue_final_message=is_begun,
                tokenize=False,
                chat_template=_with_fixed_date(self._tokenizer.get_chat_template()),
            )
        except (TemplateError, ValueError) as error:
            raise InvalidArgumentError(
                f"the model's chat template refuses the prompt {problem.text[:80]!r}: {error}"
            ) from None
        for message in messages:
            if message["role"] not in _USUAL_ROLES and message["content"].strip() not in text:
                raise InvalidArgumentError(
                    f"the model's chat template leaves out a message whose role is "
                    f"{message['role']!r}, in the prompt {problem.text[:80]!r}; the usual roles "
                    f"are {', '.join(_USUAL_ROLES)}"
                )
        return text

    def _generate(
        self, prompts: list[tuple[int, ...]], seeds: list[bytes] | None, keep_hidden: bool
    ) -> list[Rollout]:
        rollouts = []
        for first in range(0, len(prompts), self.settings.sampling_batch):
            batch = slice(first, first + self.settings.sampling_batch)
            own = None if seeds is None else seeds[batch]
            rollouts += self._generate_batch(prompts[batch], own, keep_hidden)
        return rollouts

    @torch.no_grad()
    def _generate_batch(
        self, prompts: list[tuple[int, ...]], seeds: list[bytes] | None, keep_hidden: bool
    ) -> list[Rollout]:
        """Rollouts that agree so far share a row of the decoder, and those that end leave it."""
        tokens: list[list[int]] = [[] for _ in prompts]
        logprobs: list[list[float]] = [[] for _ in prompts]
        hidden: list[list[Tensor]] = [[] for _ in prompts]
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        row_of = {rollout: distinct[prompt] for rollout, prompt in enumerate(prompts)}
        decoder = start_decoder(self.model, list(distinct), one_token_at_a_time=True)
        predictions = decoder.first
        for position in range(self.max_new_tokens):
            running, rows = list(row_of), list(row_of.values())
            own = None if seeds is None else [seeds[rollout] for rollout in running]
            picks = self._pick(predictions.logits[:, 0], rows, own, position)
            states = predictions.hidden[:, 0].to("cpu", copy=True) if keep_hidden else None
            branches: dict[tuple[int, int], int] = {}
            row_of = {}
            for rollout, row, (token, logprob) in zip(running, rows, picks, strict=True):
                tokens[rollout].append(token)
                logprobs[rollout].append(logprob)
                if states is not None:
                    hidden[rollout].append(states[row])
                if position + 1 < self.max_new_tokens and not self.ends_response(token):
                    row_of[rollout] = branches.setdefault((row, token), len(branches))
            if not branches:
                break
            decoder.select([row for row, _ in branches])
            inputs = torch.tensor([[token] for _, token in branches], device=self.model.device)
            predictions = decoder.extend(inputs)
        return [
            Rollout(
                tuple(tokens[i]), tuple(logprobs[i]), torch.stack(hidden[i]) if hidden[i] else None
            )
            for i in range(len(prompts))
        ]

    def _pick(
        self, logits: Tensor, rows: list[int], seeds: list[bytes] | None, position: int
    ) -> list[tuple[int, float]]:
        """A token and its log-probability from each of `rows`: the likeliest, with no seeds."""
        logprobs = (logits.float() / self.settings.temperature).log_softmax(-1)
        if logprobs[:, 0].isnan().any():
            raise InvalidArgumentError("the model's logits are not finite")
        if seeds is None:
            tokens = logprobs.argmax(-1)[rows]
        else:
            tokens = pick(logprobs.exp(), rows, seeds, position)
        return list(zip(tokens.tolist(), logprobs[rows, tokens].tolist(), strict=True))


def _with_fixed_date(template: str) -> str:
    return _ASKS_FOR_DATE.sub(lambda call: repr(_TEMPLATE_DATE.strftime(call[2])), template)
