"""The validation split, which depends on the problems alone: not on a seed, nor on their order."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from pulse_rl._rl.settings import SettingError
from pulse_rl._task import Problem, canonical_json


def split_problems(
    problems: Sequence[Problem], size: int | None, *, default_size: int
) -> tuple[list[Problem], list[Problem]]:
    """Returns those to train on and those held out, with each subject in proportion.

    A prompt that is held out is never trained on, however often it is repeated.
    """
    ordered = sorted(problems, key=_shuffle_key)
    distinct = {problem.text: problem for problem in ordered}
    if size is None:
        size = min(default_size, len(distinct) // 5)
    if size >= len(distinct):
        raise SettingError(
            "validation_size", f"is {size}, which leaves none of {len(distinct)} problems to train"
        )
    subjects = defaultdict(list)
    for problem in distinct.values():
        subjects[problem.subject].append(problem)
    # Each subject is spread evenly through this order, so any prefix has them in proportion.
    interleaved = sorted(
        ((rank + 0.5) / len(members), subject, problem.text)
        for subject, members in subjects.items()
        for rank, problem in enumerate(members)
    )
    held_out = {prompt: distinct[prompt] for _, _, prompt in interleaved[:size]}
    return [p for p in ordered if p.text not in held_out], list(held_out.values())


def _shuffle_key(problem: Problem) -> tuple[bytes, str, str]:
    prompt_hash = hashlib.sha256(problem.text.encode(errors="replace")).digest()
    rest = problem.answer, problem.tests, problem.setup, problem.subject
    return prompt_hash, repr(rest), canonical_json(dict(problem.columns))
