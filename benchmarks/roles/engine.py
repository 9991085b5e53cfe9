"""Measures a worker's tokens a second with its own loop and with vLLM, and the proofs' share.

Both sample the same groups of the same model in BF16, on one thread, and a validator checks both.
The time is CPU time, which for vLLM includes all of the server's processes. The server has the
tests' stand-ins for its kernels, so its speed says nothing of vLLM on a GPU.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import snapshot_download
from integrations.real_engines import RealVllm

from benchmarks.common.folders import scratch_folder
from benchmarks.common.report import Figure, new_parser, positive, report
from benchmarks.common.training import MODEL
from benchmarks.proof.assignments import Sentences
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.proof import Passed, check_group
from pulse_rl._rl.roles.uploads import claims_of, with_proofs
from pulse_rl._rl.roles.vllm_sampler import PROCESSOR, VllmSampler
from pulse_rl._rl.roles.windows import Assignment
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.settings import ModelSettings, SamplingSettings
from pulse_rl._rl.tolerances import Tolerances

_Result = TypeVar("_Result")


def cpu_seconds_of(session: int) -> float:
    ticks = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            fields = (process / "stat").read_text().rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12]) if int(fields[3]) == session else 0
    return ticks / os.sysconf("SC_CLK_TCK")


def timed(work: Callable[[], _Result], clock: Callable[[], float]) -> tuple[_Result, float]:
    began = clock()
    return work(), clock() - began


def accepted(sampler: Sampler, assignments: Sequence[Assignment], groups: Sequence[Any]) -> int:
    """A group with a response that the worker would not send counts for nothing."""
    return sum(
        isinstance(finding, Passed)
        for one, group in zip(assignments, groups, strict=True)
        if None not in group
        for prompt in [sampler.prompt_tokens(sampler.task.train[one.problem])]
        for finding in check_group(sampler, prompt, claims_of(one, group))
    )


def figures(
    name: str, groups: Sequence[Any], passed: int, sampling: float, proving: float
) -> Iterator[Figure]:
    responses = [response for group in groups for response in group]
    tokens = sum(len(response.tokens) for response in responses if response)
    yield Figure(f"{name}: tokens", tokens, "")
    yield Figure(f"{name}: tokens a second", tokens / (sampling + proving), "")
    yield Figure(f"{name}: the proofs' share", 100 * proving / (sampling + proving), "%")
    yield Figure(f"{name}: accepted", 100 * passed / len(responses), "%", at_least=100)


def measure(args: argparse.Namespace) -> Iterator[Figure]:
    torch.set_num_threads(1)
    folder = args.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    policy = Policy(folder, ModelSettings(compute="bf16", device="cpu"), trainable=False)
    count, clock = args.groups * args.rollouts, time.process_time
    settings = SamplingSettings(rollouts=args.rollouts, sampling_batch=count)
    sampler = Sampler(policy.working, policy.tokenizer, Sentences(args.tokens), settings)
    assignments = [Assignment(group, b"%d" % group) for group in range(args.groups)]

    problems, seeds = sampler.task.train[: args.groups], [one.seed for one in assignments]
    sampled, sampling = timed(lambda: sampler.sample(problems, seeds, keep_hidden=True), clock)
    own, proving = timed(lambda: list(map(with_proofs, assignments, sampled)), clock)
    passed = accepted(sampler, assignments, own)
    yield from figures("The worker's own loop", own, passed, sampling, proving)

    length = str(args.tokens + 64)
    options = ["--logits-processors", PROCESSOR, "--max-num-seqs", str(count)]
    options += ["--max-model-len", length, "--kv-cache-memory-bytes", str(count << 23)]
    with scratch_folder() as scratch, RealVllm(scratch, *options, checkpoint=folder) as server:
        engine = VllmSampler(server.url, Tolerances())
        # With no draws, this warms the server up, and is the control that must be refused.
        greedy = server.sample(args.tokens, list(sampler.prompt_tokens(problems[0]))).tokens
        replies, sampling = timed(
            lambda: list(engine.generate(sampler, assignments, None)),
            lambda: clock() + cpu_seconds_of(server.process_id),
        )
    pairs = list(zip(assignments, replies, strict=True))
    proved, proving = timed(lambda: [engine.prove(sampler, *pair) for pair in pairs], clock)
    yield from figures("vLLM", proved, accepted(sampler, assignments, proved), sampling, proving)
    control = sum(map(bool, engine.prove(sampler, assignments[0], [greedy])))
    yield Figure("responses without the draws that pass", control, "", at_most=0)


def main() -> int:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", default=MODEL)
    add("--groups", type=positive, default=2, choices=range(1, 33), metavar="N", help="up to 32")
    add("--rollouts", type=positive, default=8, help="in a group")
    add("--tokens", type=positive, default=32, help="in a response")
    args = parser.parse_args()
    return report(args, measure(args))


if __name__ == "__main__":
    sys.exit(main())
