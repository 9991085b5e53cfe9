"""A worker's upload: a signed header on one line, and then its rollouts as flat arrays."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from pulse_rl import _core
from pulse_rl._errors import CorruptError, UnsupportedError, UntrustedError
from pulse_rl._rl.proof import PROOF_BYTES_PER_TOKEN, Claim, make_proof
from pulse_rl._rl.roles.records import sign, verify
from pulse_rl._rl.roles.windows import Assignment, Rules, Window
from pulse_rl._rl.rollouts import Group, Sampler

MAX_HEADER_BYTES = 16 << 10
_TOKEN_BYTES = 4 + 4 + PROOF_BYTES_PER_TOKEN
_Int64 = Annotated[int, msgspec.Meta(gt=-(2**63), le=2**63 - 1)]


class Rejected(Exception):
    """Why an upload is rejected: one word for programs, and a sentence for people."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail


class Response(NamedTuple):
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    proof: bytes


@dataclass(frozen=True)
class Upload:
    """An upload's header. The class's name is stored in it, as its kind."""

    run: str
    window: _Int64
    version: _Int64
    digest: str
    problems: tuple[_Int64, ...]
    arrays_sha256: str


def sample_with_proofs(sampler: Sampler, assignments: Sequence[Assignment]) -> list[list[Response]]:
    problems = [sampler.task.train[assignment.problem] for assignment in assignments]
    seeds = [assignment.seed for assignment in assignments]
    return list(map(with_proofs, assignments, sampler.sample(problems, seeds, keep_hidden=True)))


def with_proofs(assignment: Assignment, group: Group) -> list[Response]:
    responses = []
    for index, rollout in enumerate(group.rollouts):
        assert rollout.hidden is not None
        proof = make_proof(rollout.hidden, rollout.tokens, assignment.proof_key(index))
        responses.append(Response(rollout.tokens, rollout.logprobs, proof))
    return responses


def claims_of(assignment: Assignment, responses: Sequence[Response]) -> list[Claim]:
    return [
        Claim(*response, assignment.proof_key(index), assignment.seed, index)
        for index, response in enumerate(responses)
    ]


def max_upload_bytes(rules: Rules) -> int:
    per_rollout = 4 + rules.max_new_tokens * _TOKEN_BYTES
    return MAX_HEADER_BYTES + rules.groups * rules.rollouts * per_rollout


def pack(window: Window, groups: Sequence[Sequence[Response]], key: _core.SigningKey) -> bytes:
    responses = list(itertools.chain(*groups))
    arrays = b"".join(
        [
            np.array([len(r.tokens) for r in responses], "<u4").tobytes(),
            *(np.array(r.tokens, "<u4").tobytes() for r in responses),
            pack_logprobs(r.logprobs for r in responses),
            *(r.proof for r in responses),
        ]
    )
    problems = tuple(assignment.problem for assignment in window.assignments(key.public_key()))
    header = Upload(
        window.run, window.number, window.version, window.digest, problems, sha256(arrays)
    )
    return sign(header, key) + arrays


def unpack(body: bytes, window: Window, worker: str) -> list[list[Response]]:
    """Raises Rejected unless this is the worker's answer to this window, and well formed."""
    end = body.find(b"\n", 0, MAX_HEADER_BYTES) + 1
    if not end:
        raise Rejected("malformed", f"it has no header in its first {MAX_HEADER_BYTES} bytes")
    header, arrays = _read_header(body[:end], worker), body[end:]
    if sha256(arrays) != header.arrays_sha256:
        raise Rejected("signature", "its rollouts are not those that its header signs")
    if header.run != window.run:
        raise Rejected("replayed", "it was made for another run")
    if header.window != window.number:
        raise Rejected("replayed", f"it was made for window {header.window}")
    if header.version != window.version:
        raise Rejected("version", f"it claims version {header.version}, not {window.version}")
    if header.digest != window.digest:
        raise Rejected("version", f"its digest is not that of version {window.version}")
    if header.problems != tuple(assignment.problem for assignment in window.assignments(worker)):
        raise Rejected("assignment", "its prompts are not those that the window assigns")
    responses = _read_arrays(arrays, window.rules)
    size = window.rules.rollouts
    return [responses[first : first + size] for first in range(0, len(responses), size)]


def pack_logprobs(rollouts: Iterable[ArrayLike]) -> bytes:
    return b"".join(np.asarray(logprobs, "<f4").tobytes() for logprobs in rollouts)


def unpack_logprobs(body: bytes, lengths: Sequence[int]) -> list[tuple[float, ...]]:
    if len(body) != 4 * sum(lengths):
        raise Rejected("malformed", f"it has {len(body)} bytes for {sum(lengths)} tokens")
    values = np.frombuffer(body, "<f4")
    if not (np.isfinite(values) & (values <= 0)).all():
        raise Rejected("malformed", "it holds a number that is no log-probability")
    return [tuple(part.tolist()) for part in np.split(values, np.cumsum(lengths)[:-1])]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read_header(line: bytes, worker: str) -> Upload:
    try:
        return verify(Upload, line, [worker])
    except UntrustedError as error:
        raise Rejected("signature", str(error)) from None
    except UnsupportedError as error:
        raise Rejected("format", str(error)) from None
    except CorruptError as error:
        raise Rejected("malformed", f"its header is wrong: {error}") from None


def _read_arrays(arrays: bytes, rules: Rules) -> list[Response]:
    count = rules.groups * rules.rollouts
    if len(arrays) < 4 * count:
        raise Rejected("malformed", f"it is too short for {count} rollouts")
    lengths = np.frombuffer(arrays, "<u4", count).tolist()
    if min(lengths) < 1 or max(lengths) > rules.max_new_tokens:
        raise Rejected("malformed", f"a rollout must have 1 to {rules.max_new_tokens} tokens")
    total = sum(lengths)
    if len(arrays) != 4 * count + _TOKEN_BYTES * total:
        raise Rejected("malformed", f"its size does not fit {count} rollouts of {total} tokens")
    tokens = np.frombuffer(arrays, "<u4", total, 4 * count).tolist()
    logprobs = np.frombuffer(arrays, "<f4", total, 4 * (count + total)).tolist()
    proofs = arrays[4 * (count + 2 * total) :]
    return [
        Response(
            tuple(tokens[begin:end]),
            tuple(logprobs[begin:end]),
            proofs[begin * PROOF_BYTES_PER_TOKEN : end * PROOF_BYTES_PER_TOKEN],
        )
        for begin, end in itertools.pairwise([0, *itertools.accumulate(lengths)])
    ]
