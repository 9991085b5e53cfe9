"""Rollouts that are sampled only to measure drift, and the file that takes them to a validator."""

import logging
import math
import random
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
import torch

import pulse_rl
from pulse_rl import _core
from pulse_rl._errors import CorruptError, InvalidArgumentError, UnsupportedError
from pulse_rl._json_file import read_json_values
from pulse_rl._rl.calibration import blocks_of
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.pooling import BLOCK_TOKENS
from pulse_rl._rl.proof import PROOF_VERSION, Errors, Rejection, Tolerances, check_group
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.events import printable
from pulse_rl._rl.roles.parsing import parse
from pulse_rl._rl.roles.uploads import Response, claims_of, sample_with_proofs
from pulse_rl._rl.roles.vllm_sampler import VllmSampler
from pulse_rl._rl.roles.windows import Assignment
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.settings import SettingError
from pulse_rl._task import Task

_FORMAT = 1
# Far above any honest drift: a proof's distance from an unrelated hidden state is about 4.
_LOOSEST = Tolerances(2.0, 4.0, 2.0, 4.0, 2.0, 4.0)
_logger = logging.getLogger("pulse_rl")


@dataclass(frozen=True)
class HonestSample:
    format: int
    machine: str
    run: dict[str, str | float]  # What the machine that checks it must have too.
    groups: list[tuple[Assignment, list[Response]]]


class Machine:
    """The run's model on this machine. `compute` replaces the file's `model.compute`."""

    def __init__(
        self, config: Config, task: Task, model: str, compute: Literal["bf16", "fp32"] | None = None
    ) -> None:
        settings = config.settings
        with config.naming_keys():
            own = replace(settings.model, compute=compute or settings.model.compute)
            policy = Policy(model, own, trainable=False)
        self._sampler = Sampler(policy.working, policy.tokenizer, task, settings.sampling)
        device = policy.device
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.name = f"{str(policy.working.dtype).removeprefix('torch.')} on {where}"
        self._run: dict[str, str | float] = {
            "weights": pulse_rl.digest(policy.stored),
            "problems": task.sha256(),
            "sampling.temperature": settings.sampling.temperature,
            "sampling.max_new_tokens": self._sampler.max_new_tokens,
            "version of the proof": PROOF_VERSION,
        }

    def sample(self, blocks: int, vllm: str | None = None) -> HonestSample:
        # Under the run's own tolerances, the rollouts with the most drift would be sampled again.
        server = None if vllm is None else VllmSampler(vllm, _LOOSEST, pooled=False)
        sample = sample_with_proofs if server is None else server.sample
        sampler, train = self._sampler, self._sampler.task.train
        at_once = math.ceil(sampler.settings.sampling_batch / sampler.settings.rollouts)
        groups, done, pending = [], 0, 0
        while done < blocks:
            assignments = [
                Assignment(random.randrange(len(train)), secrets.token_bytes(32))
                for _ in range(at_once)
            ]
            for assignment, group in zip(assignments, sample(sampler, assignments), strict=True):
                groups.append((assignment, group))
                pending += sum(len(response.tokens) for response in group)
                if pending >= BLOCK_TOKENS:
                    done, pending = done + 1, 0
                    _logger.info("sampled block %d of %d", done, max(done, blocks))
        return HonestSample(_FORMAT, self.name + " with vLLM" * bool(vllm), self._run, groups)

    def measure(self, sample: HonestSample, name: str) -> list[list[Errors]]:
        if other := [what for what, own in self._run.items() if sample.run.get(what) != own]:
            raise InvalidArgumentError(f"{name} differs from this run in its {', '.join(other)}")
        _logger.info("checking %s", name)
        sampler, groups = self._sampler, []
        for assignment, responses in sample.groups:
            if not 0 <= assignment.problem < len(sampler.task.train):
                raise CorruptError(f"{name} is damaged: there is no problem {assignment.problem}")
            prompt = sampler.prompt_tokens(sampler.task.train[assignment.problem])
            errors = []
            for found in check_group(sampler, prompt, claims_of(assignment, responses), _LOOSEST):
                if isinstance(found, Rejection):
                    raise CorruptError(f"{name} has more than drift: {found.reason}")
                errors.append(found.errors)
            groups.append(errors)
        if len(list(blocks_of(groups))) < 2:
            raise CorruptError(f"{name} holds too few tokens")
        return groups


def write_sample(file: Path, sample: HonestSample) -> None:
    _core.replace_file(file, msgspec.json.encode(sample) + b"\n")


def read_sample(file: Path) -> HonestSample:
    plain = next((value for _, value in read_json_values(file)), None)
    if isinstance(plain, dict) and plain.get("format", _FORMAT) != _FORMAT:
        raise UnsupportedError(f"{file} has format {plain['format']!r}; upgrade pulse-rl")
    try:
        sample = parse(HonestSample, plain)
    except SettingError as error:
        raise CorruptError(f"{file} is not from `pulse-rl calibrate --save`: {error}") from None
    return replace(sample, machine=printable(sample.machine))
