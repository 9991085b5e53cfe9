"""What `make bench` measures, as its JSON holds it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

# The settings: one thread on the best instructions, one thread on AVX2, and every core.
ONE, AVX2, ALL = "one", "avx2", "all"
CODECS = ("context", "values", "values-lz4")
PEERS = ("paper", "xor", "gaps-xor")


@dataclass(frozen=True)
class Measure:
    bytes: int
    diff_seconds: float
    apply_seconds: float | None = None


@dataclass
class Section:
    kind: str
    origin: str
    dtype: str
    copies: int
    dense_bytes: int
    share_changed: float = 0
    floor_bytes: float | None = None
    memcmp_seconds: dict[str, float] = field(default_factory=dict)  # By setting.
    methods: dict[str, dict[str, Measure]] = field(default_factory=dict)  # Then by setting.

    def add(self, method: str, setting: str, measure: Measure) -> None:
        self.methods.setdefault(method, {})[setting] = measure


@dataclass
class Results:
    model: str
    processor: str
    threads: int
    simd: str = ""
    sections: list[Section] = field(default_factory=list)

    def write(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def read(cls, file: Path) -> "Results":
        fields = json.loads(file.read_text())
        for section in fields["sections"]:
            for settings in section["methods"].values():
                settings.update({name: Measure(**values) for name, values in settings.items()})
        return cls(**fields | {"sections": [Section(**each) for each in fields["sections"]]})
