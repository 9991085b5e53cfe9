"""The declarations in the installed headers, without comments, bodies or private parts."""

import re
from pathlib import Path

INCLUDE = Path(__file__).parents[2] / "include"
_TYPE = re.compile(r"(struct|class|enum class|namespace) (\w+)(?: final)?(?: : .*)?")


def facts():
    for header in sorted(INCLUDE.rglob("*.h")):
        text = re.sub(r"//.*|#.*|\[\[nodiscard\]\]", "", header.read_text())
        name = header.relative_to(INCLUDE)
        yield from (f"{name}: {fact}" for fact in _scope(" ".join(text.split()), "", True))


def _scope(text, prefix, is_public):
    """Fields have their place, since initialisers must follow it."""
    fields = 0
    for head, body in _statements(text):
        if access := re.match(r"(public|protected|private): ", head):
            is_public, head = access[1] != "private", head[access.end() :]
        if not is_public or re.search(r"\b(Impl|StreamAccess)\b", head):
            continue
        if body is not None and (kind := _TYPE.fullmatch(head)):
            inner = f"{prefix}{kind[2]}::"
            if kind[1] != "namespace":
                yield f"{prefix} {head}".strip()
            if kind[1] == "enum class":
                values = filter(None, map(str.strip, body.split(",")))
                yield from (f"{inner} {place}: {value}" for place, value in enumerate(values))
            else:
                yield from _scope(body, inner, kind[1] != "class")
        elif _is_function(head):
            yield f"{prefix} {re.split(r'(?<=[)]) : ', head)[0]}"
        elif re.match("using|static|constexpr", head):
            yield f"{prefix} {head}"
        else:
            yield f"{prefix} {fields}: {head}" + ("" if body is None else f"{{{body}}}")
            fields += 1


def _is_function(head):
    return "operator" in head or "(" in re.sub(r"<.*>(?= \w+$)", "", head.partition(" = ")[0])


def _statements(text):
    """Each ends at a semicolon or a closing brace that is outside all brackets."""
    depth = start = opened = 0
    for place, letter in enumerate(text):
        if letter == "{" and depth == 0:
            opened = place
        depth += (letter in "({") - (letter in ")}")
        if depth == 0 and letter in ";}":
            end, body = (place, None) if letter == ";" else (opened, text[opened + 1 : place])
            if head := text[start:end].strip():
                yield head, body
            start = place + 1
