"""The tables of the roles' TOML file."""

from dataclasses import MISSING, dataclass, field, fields

from pulse_rl._rl.settings import (
    GrpoSettings,
    LoraSettings,
    ModelSettings,
    SamplingSettings,
    SettingError,
    Settings,
    TaskSettings,
    setting,
)
from pulse_rl._rl.tolerances import Tolerances

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
MAX_WORKERS = 1024
MAX_GROUPS = 1024
MAX_ROLLOUTS = 16384  # In one upload.


@dataclass(frozen=True)
class KeyFiles(Settings):
    trainer: str = setting(MISSING, "the trainer's public key")
    validators: str | tuple[str, ...] = setting((), "files or folders of trusted public keys")
    workers: str | tuple[str, ...] = setting((), "the same for workers; read again as it runs")


@dataclass(frozen=True)
class NamedModel(ModelSettings):
    name: str = setting(DEFAULT_MODEL, "a Hugging Face model, or a folder")


@dataclass(frozen=True)
class CappedGrpo(GrpoSettings):
    """Caps the ratio, or one token of a stale rollout could dominate a step."""

    max_ratio: float | None = setting(
        10.0, "a token with a higher ratio gives no gradient", above=1
    )


@dataclass(frozen=True)
class WindowSettings(Settings):
    groups: int = setting(16, "prompts for each worker", at_least=1, below=MAX_GROUPS + 1)
    steps: int = setting(1, "optimizer steps before the next window", at_least=1)
    open: int = setting(8, "the newest windows whose rollouts count", at_least=1, below=257)
    keep: int = setting(32, "windows whose records stay in the bucket", at_least=2)
    min_seconds: float = setting(0.0, "the shortest time between windows", at_least=0)
    patience: float = setting(360.0, "seconds that an idle trainer waits for a worker", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep < 2 * self.open:
            raise SettingError("keep", f"must be at least twice open, so {2 * self.open}")


@dataclass(frozen=True)
class BufferSettings(Settings):
    groups: int = setting(1024, "the most that it holds", at_least=1)
    uses: int = setting(2, "steps that may train on one group", at_least=1)
    decay: float = setting(0.7, "a group's weight falls by this for each window", above=0, below=1)


@dataclass(frozen=True)
class TrainerSettings(Settings):
    save_every: int = setting(20, "steps between checkpoints; 0 for none", at_least=0)
    eval_every: int = setting(20, "steps between measures of pass@1; 0 for none", at_least=0)


@dataclass(frozen=True)
class SiteSettings(Settings):
    """Those that are None take the defaults of `pulse_rl.LoCo`."""

    store: str | None = setting(None, "a folder or s3://bucket/prefix in which trainers meet")
    trust: str | None = setting(None, "a folder of all those trainers' .pub files")
    sync_every: int = setting(8, "optimizer steps in a round", at_least=1)
    quorum: int | None = setting(None, "the fewest sites in a round", at_least=1)
    deadline: float | None = setting(None, "seconds to wait for the other sites", above=0)
    timeout: float = setting(1800.0, "seconds to wait for a quorum or the store", above=0)
    outer_lr: float = setting(0.7, "of the step that all sites take", above=0)
    outer_momentum: float = setting(0.9, "of that step", at_least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        is_used = any(getattr(self, spec.name) != spec.default for spec in fields(self))
        for name in ("store", "trust") if is_used else ():
            if not getattr(self, name):
                raise SettingError(name, "is missing, and a LoCo site needs it")


@dataclass(frozen=True)
class WorkerSettings(Settings):
    audit: bool = setting(False, "load every version, and digest the live model after each")


@dataclass(frozen=True)
class ValidatorSettings(Settings):
    agreement: int = setting(1, "how many validators must accept a group", at_least=1)
    patience: float = setting(60.0, "seconds before one checks another's upload", at_least=0)
    forgive: float = setting(0.01, "the share of rollouts that may fail", at_least=0, below=1)
    compare: float = setting(0.1, "the share of groups replayed under a rival model", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compare > 1:
            raise SettingError("compare", f"must be at most 1, not {self.compare}")


@dataclass(frozen=True)
class SuspensionSettings(Settings):
    failures: int = setting(3, "rejected uploads that suspend a key; 0 for never", at_least=0)
    uploads: int = setting(16, "among this many of its latest", at_least=1, below=257)
    pooled: bool = setting(True, "also suspend a key whose pooled errors or votes are too high")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.failures > self.uploads:
            raise SettingError("failures", f"must be at most uploads, so {self.uploads}")


@dataclass(frozen=True)
class RunSettings:
    bucket: str
    keys: KeyFiles
    state: str = "state"
    poll: float = 1.0
    task: TaskSettings = field(default_factory=TaskSettings)
    model: NamedModel = field(default_factory=NamedModel)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    grpo: CappedGrpo = field(default_factory=CappedGrpo)
    lora: LoraSettings = field(default_factory=LoraSettings)
    loco: SiteSettings = field(default_factory=SiteSettings)
    windows: WindowSettings = field(default_factory=WindowSettings)
    buffer: BufferSettings = field(default_factory=BufferSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    worker: WorkerSettings = field(default_factory=WorkerSettings)
    validator: ValidatorSettings = field(default_factory=ValidatorSettings)
    suspension: SuspensionSettings = field(default_factory=SuspensionSettings)
    tolerances: Tolerances = field(default_factory=Tolerances)

    def __post_init__(self) -> None:
        scheme, is_url, _ = self.bucket.partition("://")
        if not self.bucket.strip() or (is_url and scheme in ("http", "https")):
            raise SettingError(
                "bucket",
                f"must be a folder or s3://bucket/prefix, or another store that can be written, "
                f"not {self.bucket!r}",
            )
        if not 0 < self.poll <= 3600:
            raise SettingError("poll", f"must be above 0 and at most 3600, not {self.poll}")
        if self.buffer.groups < self.sampling.prompts:
            raise SettingError(
                "buffer.groups", f"must be at least sampling.prompts, so {self.sampling.prompts}"
            )
        if self.windows.groups * self.sampling.rollouts > MAX_ROLLOUTS:
            raise SettingError(
                "windows.groups", f"times sampling.rollouts must be at most {MAX_ROLLOUTS}"
            )
