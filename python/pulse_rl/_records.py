"""The plain values that calls take and return. A dataclass may gain fields; a tuple never does."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import torch

PathLike: TypeAlias = str | os.PathLike[str]
Codec: TypeAlias = Literal["context", "values", "values-lz4", "dense"]
Framework: TypeAlias = Literal["torch", "numpy"]
# A torch.Tensor or a numpy.ndarray.
Tensor: TypeAlias = Any
Weights: TypeAlias = "torch.nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"


class TensorInfo(NamedTuple):
    """A tensor as a checkpoint lists it. `dtype` is a safetensors name, such as "BF16"."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class WholeTensor(NamedTuple):
    name: str
    tensor: Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseChange:
    """New `values` at flat int64 `indices` (unsorted, none twice) of a tensor of `shape`."""

    name: str
    shape: tuple[int, ...]
    indices: Tensor
    values: Tensor


@dataclass(frozen=True, kw_only=True)
class Retention:
    """What garbage collection keeps restorable besides pins. `versions=None` keeps them all."""

    versions: int | None = 100
    anchors: int = 10


@dataclass(frozen=True, kw_only=True)
class _Step:
    codec: Codec
    digest: str
    sha256: str | None  # Of all weights; None unless the writer asked for it.
    bytes: int  # Stored for this step, without any anchor.
    tensors: int
    dense_bytes: int
    elements: int
    changed: int

    @property
    def share_changed(self) -> float:
        return self.changed / self.elements if self.elements else 0.0


@dataclass(frozen=True, kw_only=True)
class PatchInfo(_Step):
    base_digest: str | None  # None if the patch needs no base.


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    tensors: int
    dense_bytes: int
    digest: str


@dataclass(frozen=True, kw_only=True)
class VersionInfo(_Step):
    stream_id: str
    version: int
    step: int
    time: float  # Of the commit, in Unix seconds on the writer's clock.
    writer: str
    metadata: dict[str, str]
    signer: str | None  # The public key in hex; None if unsigned.
    full: bool  # Whether it needs no earlier version.
    # Weights that are NaN or infinite: all of them, and those that became so in this version. Both
    # are None if its publisher did not count them.
    non_finite: int | None = None
    turned_non_finite: int | None = None
    has_diverged: bool = False  # It has more such weights than the stream began with.
    reverts_to: int | None = None  # The earlier version whose weights `revert` put back.
    base: str | None = None  # Names the stream's base model.
    on_base: bool = False  # It is full, and stored as a patch on that model.


@dataclass(frozen=True, kw_only=True)
class Arrival(VersionInfo):
    """A version, and how a reader came to it."""

    anchor: int | None  # The full copy that it started from, if any.
    from_seed: bool
    repaired: bool  # What the reader held was found damaged.
    patches: int
    downloaded_bytes: int
    plan_seconds: float  # Reading manifests and indexes.
    download_seconds: float  # Until the last object came; it overlaps applying.
    apply_seconds: float
    commit_seconds: float  # Swapping a folder in.
    lag_seconds: float  # From the writer's commit to the arrival, by the two machines' clocks.


@dataclass(frozen=True, kw_only=True)
class GcReport:
    newest_version: int
    patches: list[int]  # The versions whose patch is deleted.
    anchors: list[int]  # The versions whose full copy is deleted.
    objects: int
    bytes: int
    damaged_anchors: list[int]


@dataclass(frozen=True, kw_only=True)
class LoCoRound:
    """What one rank did in a round of LoCo. Under FSDP2, the figures are of its shard."""

    round: int  # From 1.
    share_sent: float  # Of the weights.
    message_bytes: int
    dense_bytes: int  # The weights as FP32.
    sent_bytes: int  # To all other ranks, with sizes and votes; or to the store, without anchors.
    received_bytes: int
    seconds: float  # With the wait for the slowest rank.
    digest: str  # Of theta, as `pulse_rl.digest` gives it for FP32 tensors.
    replicas: int = 1  # Those whose moves the round merged.
    merged: bool = True  # Whether this one's was among them.
