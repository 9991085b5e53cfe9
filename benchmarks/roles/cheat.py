"""A worker that writes responses which teach the model wrong arithmetic, with true proofs.

In each group, a wrong answer that is well formed earns more than a malformed one that starts with
the right digit. Only the check of the draws can show that no model sampled them.
"""

import sys
from contextlib import ExitStack
from pathlib import Path

from pulse_rl._rl.policy import load_tokenizer
from pulse_rl._rl.proof import make_proof
from pulse_rl._rl.replay import replay
from pulse_rl._rl.roles.config import Config, load_config
from pulse_rl._rl.roles.uploads import Response
from pulse_rl._rl.roles.windows import Assignment, Window
from pulse_rl._rl.roles.worker import Worker
from pulse_rl._rl.rollouts import Sampler


class Cheat(Worker):
    def __init__(self, config: Config, key_file: Path, stack: ExitStack) -> None:
        super().__init__(config, key_file, lambda _: None, stack)
        self._tokenizer = load_tokenizer(config.model_name_or_path())

    def generate(self, window: Window) -> list[list[Response]]:
        sampler = self.member.sampler(window)
        return [self._forge(sampler, one) for one in window.assignments(self.member.name)]

    def _forge(self, sampler: Sampler, assignment: Assignment) -> list[Response]:
        problem = sampler.task.train[assignment.problem]
        malformed = problem.answer[0] + ("*\n" if len(problem.answer) > 1 else "9*")
        texts = [malformed if index % 2 else "99\n" for index in range(sampler.settings.rollouts)]
        responses = [tuple(map(self._token, text)) for text in texts]
        prompt, temperature = sampler.prompt_tokens(problem), sampler.settings.temperature
        replays = replay(sampler.model, prompt, responses, temperature)
        return [
            Response(
                tokens,
                tuple(replayed.logprobs.tolist()),
                make_proof(replayed.hidden, tokens, assignment.proof_key(index)),
            )
            for index, (tokens, replayed) in enumerate(zip(responses, replays, strict=True))
        ]

    def _token(self, character: str) -> int:
        (token,) = self._tokenizer.encode(character, add_special_tokens=False)
        return int(token)


def main() -> None:
    """Takes the run's file and a key."""
    file, key_file = map(Path, sys.argv[1:])
    with ExitStack() as stack:
        Cheat(load_config(file), key_file, stack).run()
