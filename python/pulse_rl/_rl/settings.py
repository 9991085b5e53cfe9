"""The settings of a run. Each field is a flag of `pulse-rl train`, and a key of the roles' file."""

import re
import sys
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from pulse_rl._errors import InvalidArgumentError

_BUILT_IN_TASKS = ("arithmetic", "math", "code")
_CODE_NAME = re.compile(r"(.+\.py|\w[\w.-]*):\w+(\.\w+)*")


class SettingError(InvalidArgumentError):
    """Keeps the field's name apart, so that the caller can say it as a flag or as a key."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name
        self.problem = problem


def setting(
    default: Any,
    summary: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> Any:
    limits = {"at_least": at_least, "above": above, "below": below}
    return field(default=default, metadata={"summary": summary, **limits})


def check_choice(spec: Field[Any], value: object, prefix: str = "") -> None:
    if get_origin(spec.type) is Literal and value not in (choices := get_args(spec.type)):
        raise SettingError(
            prefix + spec.name, f"must be one of {', '.join(choices)}, not {value!r}"
        )


@dataclass(frozen=True)
class Settings:
    """Checks each field's choices and limits."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, limits = getattr(self, spec.name), spec.metadata
            check_choice(spec, value)
            for number in value if isinstance(value, tuple) else (value,):
                if not isinstance(number, int | float):
                    continue
                if not abs(number) <= sys.float_info.max:  # Unlike isfinite, for a huge int too.
                    raise SettingError(spec.name, f"must be a finite number, not {number}")
                if (limit := limits["at_least"]) is not None and number < limit:
                    raise SettingError(spec.name, f"must be at least {limit}, not {number}")
                if (limit := limits["above"]) is not None and number <= limit:
                    raise SettingError(spec.name, f"must be above {limit}, not {number}")
                if (limit := limits["below"]) is not None and number >= limit:
                    raise SettingError(spec.name, f"must be below {limit}, not {number}")


@dataclass(frozen=True)
class TaskSettings(Settings):
    task: str = setting("arithmetic", "arithmetic, math, code, or MODULE:CLASS for your own Task")
    data: str | None = setting(None, "a JSON Lines file, or a Hugging Face data set or its folder")
    data_config: str | None = setting(None, "the data set's configurations, joined by commas")
    data_split: str | None = setting(None, "its split, or several joined by + (default: train)")
    validation_size: int | None = setting(
        None, "problems held out (default: the task's own)", at_least=0
    )
    score_seconds: int = setting(5, "time to score one response", at_least=1, below=10**6)
    score_megabytes: int = setting(512, "memory to score one response", at_least=64, below=10**7)
    score_jobs: int | None = setting(
        None, "responses scored at once (default: the cores, up to 16)", at_least=1
    )
    unsafe_no_sandbox: bool = setting(False, "run generated code with no sandbox")
    reward: str | None = setting(None, "MODULE:FUNCTION, which scores responses to the data")
    pass_reward: float = setting(1.0, "the least reward of yours that pass@1 counts as correct")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward is None:
            if self.task not in _BUILT_IN_TASKS and not _CODE_NAME.fullmatch(self.task):
                choices = ", ".join(_BUILT_IN_TASKS)
                raise SettingError(
                    "task", f"must be one of {choices} or MODULE:CLASS, not {self.task!r}"
                )
            for name in ("data_config", "data_split") if ":" in self.task else ():
                if getattr(self, name) is not None:
                    raise SettingError(name, "is not passed to a task of your own")
            return
        if not _CODE_NAME.fullmatch(self.reward):
            raise SettingError(
                "reward", f"must be MODULE:FUNCTION, as in rewards.py:score, not {self.reward!r}"
            )
        if self.task not in ("arithmetic", "custom"):
            raise SettingError("reward", f"cannot be used with the task {self.task}")
        if self.data is None:
            raise SettingError("data", "is needed with a reward: a file with a prompt on each line")
        object.__setattr__(self, "task", "custom")  # So that no log says that it was arithmetic.


@dataclass(frozen=True)
class ModelSettings(Settings):
    weights: Literal["bf16", "master", "fp32"] = setting(
        "master", "BF16 weights, FP32 master weights cast to BF16, or FP32 throughout"
    )
    compute: Literal["auto", "bf16", "fp32"] = setting(
        "auto", "the arithmetic; auto is BF16 on a GPU and FP32 on a CPU"
    )
    device: str = setting("auto", "such as cpu or cuda:0; auto takes a GPU if there is one")


@dataclass(frozen=True)
class SamplingSettings(Settings):
    prompts: int = setting(32, "prompts in a batch", at_least=1)
    rollouts: int = setting(16, "responses to each prompt", at_least=2)
    max_new_tokens: int | None = setting(
        None, "the longest response (default: the task's own)", at_least=1
    )
    temperature: float = setting(1.0, "for sampling and for the loss", above=0)
    sampling_batch: int = setting(64, "responses generated at once", at_least=1)


@dataclass(frozen=True)
class GrpoSettings(Settings):
    lr: float = setting(3e-6, "AdamW's learning rate", above=0)
    betas: tuple[float, float] = setting((0.9, 0.99), "AdamW's betas", at_least=0, below=1)
    weight_decay: float = setting(0.0, "AdamW's weight decay", at_least=0)
    max_grad_norm: float = setting(1.0, "clip gradients to this norm; 0 for never", at_least=0)
    clip_low: float = setting(0.2, "the ratio is clipped below at 1 - this", at_least=0, below=1)
    clip_high: float = setting(0.28, "and above at 1 + this", at_least=0)
    max_ratio: float | None = setting(
        None, "a token whose ratio is above this gives no gradient (default: no limit)", above=1
    )
    kl: float = setting(0.0, "the weight of the KL term against the first weights", at_least=0)
    batch_tokens: int = setting(4096, "tokens in one backward pass", at_least=1)


@dataclass(frozen=True)
class LoraSettings(Settings):
    rank: int = setting(0, "of an adapter that is trained in place of the weights", at_least=0)
    alpha: float = setting(32.0, "the adapter's product is scaled by alpha / rank", above=0)
    targets: tuple[str, ...] = setting((), "endings of the layers' names (default: all linear)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rank and (self.targets or self.alpha != LoraSettings.alpha):
            raise SettingError("rank", "is needed with the other settings of an adapter")
