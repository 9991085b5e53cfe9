"""A refit transport for NeMo-RL, which is named in `policy.generation.refit_transport`."""

import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import cache
from typing import Any
from unittest.mock import patch

import nemo_rl
import ray
import torch
from nemo_rl.utils.checkpoint_engines.base import CheckpointEngine
from nemo_rl.weight_sync.checkpoint_engine_weight_synchronizer import (
    CheckpointEngineWeightSynchronizer as Synchronizer,
)

from pulse_rl._records import WholeTensor
from pulse_rl._releases import check_release
from pulse_rl.integrations._driven_sync import Published, ReceivingEnd, SendingEnd, timings

__all__ = ["PulseCheckpointEngine"]

# What its main branch calls itself. The tags 0.6.0 and 0.7.0 have no checkpoint engines.
RELEASES = ["0.6.0"]

_SEND = "send_weights_via_checkpoint_engine"
_POLL_SECONDS = 0.1


class PulseCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """NeMo-RL makes one in each policy worker and each vLLM worker.

    The options, from `refit_cfg`, are those of `WeightSender` and `WeightReceiver`, and `device`,
    on which vLLM gets the tensors. `release_after_refit` has no effect: there are no buffers.
    """

    def __init__(
        self,
        bucket_size: int,
        device: str = "cuda",
        release_after_refit: bool = False,
        **options: Any,
    ) -> None:
        check_release("NeMo-RL", RELEASES, found=nemo_rl.__version__)
        self._bucket_size = bucket_size
        self._device = device
        self._options = options
        self._sending: SendingEnd | None = None
        self._receiving: ReceivingEnd | None = None

    def prepare(self) -> dict[str, Any]:
        """The driver also calls this while vLLM generates, to ask if the download has ended."""
        if self._receiving is not None:
            return {"is_ready": self._receiving.is_ready(timeout=0)}
        return {"is_ready": True}

    def init_policy_process_group(self, *, worker_rank: int, **_topology: Any) -> "_DriverHook":
        self._sending = self._sending or SendingEnd(self._options, sends=worker_rank == 0)
        return _DriverHook()

    def init_rollout_process_group(self, *, metadata: list[Any], **_topology: Any) -> None:
        """The driver also names each version through this. No other call takes arguments."""
        self._receiving = self._receiving or ReceivingEnd(self._options)
        if "published" in metadata[0]:
            self._receiving.stage(metadata[0]["published"])

    async def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        assert self._sending is not None
        self._sending.send(weights, step=None)

    def published(self) -> tuple[Published, dict[str, float]] | None:
        assert self._sending is not None
        published = self._sending.published
        return None if published is None else (published, self._sending.metrics())

    async def receive_weight_batches(self) -> AsyncIterator[list[WholeTensor]]:
        assert self._receiving is not None
        batch: list[WholeTensor] = []
        size = 0
        for pair in self._receiving.take(self._device):
            if batch and size + pair.tensor.nbytes > self._bucket_size:
                yield batch
                batch, size = [], 0
            batch.append(pair)
            size += pair.tensor.nbytes
        yield batch


class _DriverHook:
    """NeMo-RL imports a transport only in its workers. This is a reply to the driver, which runs
    `_hook_driver` as it unpickles it.
    """

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _hook_driver, ()


_nemos_sync_weights = Synchronizer.sync_weights
_unlogged: list[dict[str, float]] = []  # The figures of the last refit, or nothing.


@cache
def _hook_driver() -> None:
    from nemo_rl.utils.logger import Logger

    nemos_log = Logger.log_metrics

    def log(
        logger: Any, metrics: Any, step: int, prefix: str = "", *rest: Any, **more: Any
    ) -> None:
        """Only some algorithms log what a refit returns, but all log their training."""
        if _unlogged and prefix == "train":
            nemos_log(logger, _unlogged.pop(), step, "refit")
        nemos_log(logger, metrics, step, prefix, *rest, **more)

    Synchronizer.sync_weights, Logger.log_metrics = _sync_weights, log


def _sync_weights(self: Any, *, timer: Any = None, kv_scales: Any = None) -> Any:
    if self._checkpoint_engine_config["backend"] != f"{__name__}:PulseCheckpointEngine":
        return _nemos_sync_weights(self, timer=timer, kv_scales=kv_scales)
    self._stale = True
    began, run_policy = time.monotonic(), self._run_policy
    self._ensure_checkpoint_engine_ready()
    ray.get(run_policy(_SEND, kv_scales=kv_scales))
    ((published, metrics),) = filter(None, ray.get(run_policy("published")))
    ranks_and_metadata = 0, 0, 0, [{"published": published}]
    ray.get(self._run_generation("init_checkpoint_engine_process_group", ranks_and_metadata))
    # A call that waited in a vLLM worker would keep it from generating.
    while not _are_ready(ray.get(self._run_generation("prepare_checkpoint_engine"))):
        time.sleep(_POLL_SECONDS)

    def unless_sending(method: str, **arguments: Any) -> Any:
        return [] if method == _SEND else run_policy(method, **arguments)

    paused = time.monotonic()
    with patch.object(self, "_run_policy", unless_sending):
        _nemos_sync_weights(self, timer=timer, kv_scales=kv_scales)
    _unlogged[:] = [metrics | timings(began, paused, time.monotonic())]
    return None


def _are_ready(servers: list[list[dict[str, Any]]]) -> bool:
    return all(worker["is_ready"] for workers in servers for worker in workers)
