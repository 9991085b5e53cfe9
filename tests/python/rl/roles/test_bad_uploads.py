"""One window, in which each worker but one gets its upload wrong in a way of its own."""

import json
import pickle
import random
from dataclasses import replace
from unittest.mock import patch

import pytest

from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.records import sign
from pulse_rl._rl.roles.uploads import Upload, max_upload_bytes, pack, sha256

from .cluster import Cluster


class Cheat:
    """What a worker has to hand."""

    def __init__(self, cluster, name, window, victim):
        self.cluster, self.window = cluster, window
        self.key = cluster.key(name)
        self.victims_groups, self.victims_body = victim

    def generate(self, window=None):
        """Borrows the honest worker's model."""
        worker = self.cluster.nodes["worker"]
        with patch.object(worker.member, "name", self.key.public_key()):
            return worker.generate(window or self.window)

    def body(self, groups=None, window=None):
        window = window or self.window
        return pack(window, groups or self.generate(window), self.key)

    def with_header(self, **changes):
        header, _, arrays = self.body().partition(b"\n")
        fields = {k: v for k, v in json.loads(header).items() if k not in _SEAL}
        return self.key.seal(json.dumps(fields | changes)) + arrays

    def with_arrays(self, edit):
        header, _, arrays = self.body().partition(b"\n")
        fields = {name: json.loads(header)[name] for name in Upload.__dataclass_fields__}
        arrays = edit(arrays)
        return sign(Upload(**fields | {"arrays_sha256": sha256(arrays)}), self.key) + arrays

    def with_responses(self, edit):
        return self.body([list(map(edit, group)) for group in self.generate()])

    def with_one_group_of(self, groups):
        return self.body([*self.generate()[:-1], groups[-1]])


_SEAL = ("key", "signature", "checksum")


def flip(data, index):
    changed = bytearray(data)
    changed[index] ^= 1
    return bytes(changed)


def logprobs(value):
    return lambda c: c.with_responses(lambda r: r._replace(logprobs=(value,) * len(r.tokens)))


def other_digits(response):
    """Tokens 2 to 11 are the digits, none of which ends a response."""
    tokens = (2 + (token + 3) % 10 if 2 <= token < 12 else token for token in response.tokens)
    return response._replace(tokens=tuple(tokens))


def unsigned(cheat):
    header, _, arrays = cheat.body().partition(b"\n")
    text = header.rpartition(b',"key":')[0]
    return text + f',"checksum":"{sha256(text)}"}}\n'.encode() + arrays


CHEATS = {
    "empty": ("malformed", lambda c: b""),
    "noise": ("malformed", lambda c: random.Random(0).randbytes(2000)),
    "a pickle": ("malformed", lambda c: pickle.dumps(c.victims_groups, protocol=0)),
    "deep JSON": ("malformed", lambda c: c.key.seal('{"a":' + "[" * 7000 + "]" * 7000 + "}")),
    "a wrong type": ("malformed", lambda c: c.with_header(window="0")),
    "a huge number": ("malformed", lambda c: c.with_header(window=2**63)),
    "a flag for a number": ("malformed", lambda c: c.with_header(version=False)),
    "half a character": ("malformed", lambda c: c.with_header(**{"\ud800": 0})),
    "another kind": ("malformed", lambda c: c.with_header(kind="verdict")),
    "a flipped header": ("malformed", lambda c: flip(c.body(), 20)),
    "spare bytes": ("malformed", lambda c: c.with_arrays(lambda a: a + b"\0")),
    "no arrays": ("malformed", lambda c: c.with_arrays(lambda a: b"")),
    "a huge length": ("malformed", lambda c: c.with_arrays(lambda a: b"\xff" * 4 + a[4:])),
    "a group short": ("malformed", lambda c: c.body(c.generate()[1:])),
    "a newer format": ("format", lambda c: c.with_header(format=2)),
    "a byte too large": ("oversized", lambda c: bytes(max_upload_bytes(c.window.rules) + 1)),
    "unsigned": ("signature", unsigned),
    "another's upload": ("signature", lambda c: c.victims_body),
    "flipped rollouts": ("signature", lambda c: flip(c.body(), -1)),
    "cut short": ("signature", lambda c: c.body()[:-1]),
    "another window": ("replayed", lambda c: c.body(window=replace(c.window, number=7))),
    "another run": ("replayed", lambda c: c.with_header(run="0" * 32)),
    "another version": ("version", lambda c: c.with_header(version=1)),
    "another digest": ("version", lambda c: c.with_header(digest="0" * 64)),
    "chosen prompts": ("assignment", lambda c: c.with_header(problems=[0, 1, 2, 3])),
    "a copy, signed anew": ("proof", lambda c: c.body(c.victims_groups)),
    "one group copied": ("proof", lambda c: c.with_one_group_of(c.victims_groups)),
    "one rollout repeated": (
        "proof",
        lambda c: c.body([[group[0]] * len(group) for group in c.generate()]),
    ),
    "a token past the last": (
        "form",
        lambda c: c.with_responses(lambda r: r._replace(tokens=(2**32 - 1, *r.tokens[1:]))),
    ),
    "NaN log-probabilities": ("form", logprobs(float("nan"))),
    "impossible log-probabilities": ("logprobs", logprobs(-1e30)),
    "false log-probabilities": ("logprobs", logprobs(-0.01)),
    "edited tokens": ("proof", lambda c: c.with_responses(other_digits)),
    "chosen seeds": (
        "proof",
        lambda c: c.body(c.generate(replace(c.window, nonce="mine"))),
    ),
    "random proofs": (
        "proof",
        lambda c: c.with_responses(lambda r: r._replace(proof=random.randbytes(len(r.proof)))),
    ),
}


@pytest.fixture(scope="module")
def judged(tmp_path_factory, model):
    with Cluster(tmp_path_factory.mktemp("run"), model) as cluster:
        for name in CHEATS:
            cluster.key_file(f"worker {name}")
        honest = cluster.start("trainer", "validator", "worker")
        window = cluster.newest_window()
        groups = honest.generate(window)
        victim = groups, pack(window, groups, honest.member.key)
        assert honest.work()
        verdicts = {"honest": cluster.verdict_on(window, "worker")}
        for name, (_, make) in CHEATS.items():
            worker = f"worker {name}"
            cluster.upload(window, worker, make(Cheat(cluster, worker, window, victim)))
        verdicts |= {name: cluster.verdict_on(window, f"worker {name}") for name in CHEATS}
        yield cluster, verdicts


@pytest.mark.parametrize("name", CHEATS)
def test_it_is_rejected_with_its_reason(judged, name):
    verdict = judged[1][name]
    assert (verdict.accepted, verdict.rejected, verdict.groups) == (0, 16, ())
    assert verdict.reason == CHEATS[name][0] and verdict.detail


def test_it_stops_nobody_and_is_never_trained_on(judged):
    cluster, verdicts = judged
    assert verdicts["honest"].accepted == 16 and verdicts["honest"].checked == (0, 1, 2, 3)
    lines = cluster.run_windows(3, "trainer", "validator", "worker")
    assert sum(line["rejected"] for line in lines) == 16 * len(CHEATS)
    reasons = {reason for line in lines for reason in line["reasons"]}
    assert reasons == {reason for reason, _ in CHEATS.values()}
    assert [line["steps"] for line in lines] == [1, 1, 1]
    honest = cluster.public("worker")
    assert {group.worker for group in cluster.nodes["trainer"].buffer.uses()} == {honest}
    scores = cluster.scores()
    assert scores.pop(honest).score > 0
    assert [score.score for score in scores.values()] == [-16] * len(CHEATS)
    copies = cluster.bucket().keys(layout.validator(cluster.public("validator")) + "accepted/")
    assert {layout.upload_id_of(key).worker for key in copies} == {honest}
