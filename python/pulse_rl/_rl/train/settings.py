"""Everything that `pulse-rl train` can be told."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, cast

from pulse_rl._loco.settings import Mode, usual_mode
from pulse_rl._rl.settings import (
    GrpoSettings,
    ModelSettings,
    SamplingSettings,
    SettingError,
    Settings,
    TaskSettings,
    setting,
)


@dataclass(frozen=True)
class LoopSettings(Settings):
    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M", "a folder, or a name on the Hugging Face hub"
    )
    steps: int = setting(400, "optimizer steps in all", at_least=1)
    seed: int = setting(0, "fixes the order of the problems, and every rollout", at_least=0)
    reuse: int = setting(1, "optimizer steps on each batch of rollouts", at_least=1)
    eval_every: int = setting(20, "steps between measures of pass@1; 0 for none", at_least=0)
    save_every: int = setting(50, "steps between checkpoints; 0 for none at all", at_least=0)
    keep_checkpoints: int = setting(2, "checkpoints to keep; 0 for all", at_least=0)


@dataclass(frozen=True)
class StreamSettings(Settings):
    publish: str | None = setting(None, "a folder or s3://bucket/prefix that gets each step")
    key: str | None = setting(
        None, "a file from `pulse keygen`, to sign versions and a site's messages"
    )
    sample_from_stream: bool = setting(False, "generate with a subscriber's copy, as a worker does")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.publish == "":
            raise SettingError("publish", "is empty")
        if self.sample_from_stream and self.publish is None:
            raise SettingError("sample_from_stream", "needs --publish")


@dataclass(frozen=True)
class LoCoSettings(Settings):
    loco: Mode | None = setting(  # noqa: RUF009 (ruff does not see that a Mode is immutable)
        None, "what the replicas send (default: unbiased with --store, and otherwise tuned)"
    )
    sync_every: int = setting(8, "optimizer steps in a round", at_least=1)
    loco_gain: float | None = setting(None, "the tuned mode's gain on the gate", above=0)
    loco_value_bits: int | None = setting(
        None, "significant bits in a sent value", at_least=1, below=25
    )
    loco_floor: float | None = setting(None, "the least size of a sent value", at_least=0)
    outer_lr: float = setting(0.7, "of the step that all replicas take", above=0)
    outer_momentum: float = setting(0.9, "of that step", at_least=0, below=1)
    loco_timeout: float = setting(
        1800.0, "seconds to wait for another replica, a quorum or the store", above=0
    )


@dataclass(frozen=True)
class SiteSettings(Settings):
    store: str | None = setting(None, "a folder or s3://bucket/prefix in which sites meet")
    trust: str | None = setting(None, "a folder of all the sites' .pub files")
    quorum: int | None = setting(None, "the fewest sites in a round (default: 1)", at_least=1)
    deadline: float | None = setting(
        None, "seconds to wait for the other sites (default: 60)", above=0
    )
    overlap: int | None = setting(
        None, "steps that run during the exchange (default: 0)", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.store == "":
            raise SettingError("store", "is empty")
        for name, value in asdict(self).items():
            if value is not None and self.store is None:
                raise SettingError(name, "needs --store")
        if self.store is not None and not self.trust:
            raise SettingError("store", "needs --trust, a folder of all the sites' .pub files")


@dataclass(frozen=True)
class TrainSettings:
    run: LoopSettings
    task: TaskSettings
    model: ModelSettings
    sampling: SamplingSettings
    grpo: GrpoSettings
    stream: StreamSettings
    loco: LoCoSettings
    site: SiteSettings

    def __post_init__(self) -> None:
        if self.stream.key and self.stream.publish is None and self.site.store is None:
            raise SettingError("key", "needs --publish or --store")
        if self.site.store is not None and not self.stream.key:
            raise SettingError("store", "needs --key, this site's file from `pulse keygen`")

    @classmethod
    def sections(cls) -> dict[str, type[Settings]]:
        return {spec.name: cast(type[Settings], spec.type) for spec in fields(cls)}

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "TrainSettings":
        """From one flat mapping. What it lacks takes its default."""
        values = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        values["loco"] = values.get("loco") or usual_mode(values.get("store") is not None)
        parts: dict[str, Any] = {
            name: section(**{f.name: values[f.name] for f in fields(section) if f.name in values})
            for name, section in cls.sections().items()
        }
        return cls(**parts)

    def values(self) -> dict[str, Any]:
        return {name: value for part in asdict(self).values() for name, value in part.items()}


# A resumed run may change these. The problems are compared by their contents, not by `data`.
CHANGEABLE = frozenset(
    {
        "steps",
        "eval_every",
        "save_every",
        "keep_checkpoints",
        "data",
        "reward",
        "score_seconds",
        "unsafe_no_sandbox",
        "score_jobs",
    }
    | {"compute", "device", "sampling_batch", "batch_tokens"}
    | {"publish", "key", "sample_from_stream", "loco_timeout"}
    | {"store", "trust", "quorum", "deadline", "overlap"}
)
