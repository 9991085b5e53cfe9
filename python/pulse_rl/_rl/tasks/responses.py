"""Finds the parts of a response. Each search takes linear time, whatever the text."""

import re

ASK_FOR_REASONING = "First reason step by step between <reasoning> and </reasoning>."

_QUOTED_TAGS = re.compile(r"<(reasoning|answer)> and </\1>")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_ARGUMENT = re.compile(r"[^\s$]*")


def split_reasoning(response: str) -> tuple[bool, str]:
    """Whether there is reasoning in its tags, and the text after it, or else all the text."""
    # Neither a thinking model's own block, nor an echo of the instruction, is part of the form.
    response = _QUOTED_TAGS.sub("", response.rpartition("</think>")[2])
    before, closed, after = response.partition("</reasoning>")
    reasoning = before.partition("<reasoning>")[2]
    return bool(closed and reasoning.strip()), after if closed else response


def last_boxed(text: str) -> str | None:
    """What the last \\boxed or \\fbox holds, or None if there is none or it never closes."""
    start = max((box.end() for box in _BOX.finditer(text)), default=None)
    if start is None:
        return None
    if not text.startswith("{", start):  # MATH has `$\boxed 2$`.
        bare = _BARE_ARGUMENT.match(text, start)
        return bare[0] if bare and bare[0] else None
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip()
    return None
