"""What the roles report: plain values for `--json`, and lines for people."""

from collections.abc import Callable
from typing import Any, TypeAlias

Event: TypeAlias = dict[str, Any]
OnEvent: TypeAlias = Callable[[Event], None]  # Called from any thread.


def describe(event: Event) -> str:
    if event["event"] == "version":
        return f"version {event['version']}, digest {event['digest']}"
    start = f"window {event['window']}, version {event['version']}"
    if event["event"] == "upload":
        size, seconds = _size(event["bytes"]), event["seconds"]
        return f"{start}: sent {event['rollouts']} rollouts, {size}, in {seconds:.1f} s"
    counts = f"{event['accepted']} accepted, {event['rejected']} rejected"
    if event["event"] == "verdict":
        why = f" ({event['reason']}: {event['detail']})" if event["reason"] else ""
        return f"{start}, worker {short_key(event['worker'])}: {counts}{why}"
    why = f" ({', '.join(event['reasons'])})" if event["reasons"] else ""
    return (
        f"{start}: reward {_mean(event['reward'], 3)}, {counts}{why}, "
        f"staleness {_mean(event['staleness'], 1)}, weights {_size(event['weight_bytes'])}, "
        f"rollouts {_size(event['rollout_bytes'])}, {event['seconds']:.1f} s"
    )


def short_key(key: str) -> str:
    """The start of a public key, for people."""
    return key[:8]


def printable(text: str) -> str:
    """One line, in which a worker's or a model's text cannot control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _mean(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
