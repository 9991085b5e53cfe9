"""The backend `pulse` of verl's checkpoint engine. verl imports this through an entry point."""

import copy
import time
from collections.abc import AsyncIterator, Iterable
from types import SimpleNamespace
from typing import Any

import ray
import torch
import verl
from verl.checkpoint_engine import (
    CheckpointEngine,
    CheckpointEngineManager,
    CheckpointEngineRegistry,
)
from verl.utils.device import get_device_name
from verl.utils.ray_utils import auto_await
from verl.utils.tracking import Tracking

from pulse_rl._errors import UnsupportedError
from pulse_rl._records import WholeTensor
from pulse_rl._releases import check_release
from pulse_rl.integrations._driven_sync import Published, ReceivingEnd, SendingEnd, timings

__all__ = ["PulseCheckpointEngine"]

RELEASES = ["0.9.1"]


@CheckpointEngineRegistry.register("pulse")
class PulseCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """verl makes one in each worker, and gives `is_master` only to the trainer's.

    The options, from `engine_kwargs.pulse`, are those of `WeightSender` and `WeightReceiver`.
    """

    def __init__(self, bucket_size: int, is_master: bool | None = None, **options: Any) -> None:
        # Not at import, where verl would hide the error and say that there is no such backend.
        check_release("verl", RELEASES, found=verl.__version__)
        if is_master is None:
            self._receiving = ReceivingEnd(options)
        else:
            self._sending = SendingEnd(options, sends=is_master)

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> dict[str, float]:
        self._sending.send(weights, global_steps)
        return self._sending.metrics()

    def published(self) -> Published | None:
        return self._sending.published

    def stage(self, published: Published) -> None:
        self._receiving.stage(published)
        self._receiving.is_ready(timeout=None)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[WholeTensor]:
        for pair in self._receiving.take(get_device_name()):
            yield pair

    def prepare(self) -> None:
        """The workers meet in the stream, so this and the next three have nothing to do."""

    @classmethod
    def build_topology(cls, *_sizes_and_metadata: object) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {}

    def init_process_group(self) -> None:
        pass

    def finalize(self) -> None:
        pass


_verls_update_weights = CheckpointEngineManager.update_weights
_verls_log = Tracking.log
_unlogged: list[dict[str, float]] = []  # The figures of the last sync, or nothing.

# Takes the trainer's place in verl's own sync, once the trainer has published.
_NO_TRAINER = SimpleNamespace(
    world_size=0,
    update_weights=lambda **_: [],
    execute_checkpoint_engine=lambda *_, **__: [],
)


async def _update_weights(manager: Any, *arguments: Any, **options: Any) -> Any:
    if manager.backend != "pulse":
        return await _verls_update_weights(manager, *arguments, **options)
    return await _stage_and_then_update(manager, *arguments, **options)


async def _stage_and_then_update(manager: Any, global_steps: int | None = None) -> dict[str, float]:
    for replica in manager.replicas:
        _refuse_unmerged_lora(replica.model_config)
    began, trainer = time.monotonic(), manager.actor_wg
    results = ray.get(trainer.update_weights(global_steps=global_steps, mode="pulse"))
    metrics = {name: value for result in results for name, value in result.items()}
    replies = ray.get(trainer.execute_checkpoint_engine(["published"] * trainer.world_size))
    (published,) = filter(None, replies)
    shared = ray.put(published)
    workers = [worker for replica in manager.replicas for worker in replica.workers]
    ray.get([worker.execute_checkpoint_engine.remote("stage", shared) for worker in workers])

    paused, without_trainer = time.monotonic(), copy.copy(manager)
    without_trainer.actor_wg = _NO_TRAINER
    await _verls_update_weights(without_trainer, global_steps)
    metrics |= timings(began, paused, time.monotonic())
    _unlogged[:] = [metrics]
    return metrics


def _log(tracking: Any, data: dict[str, Any], *arguments: Any, **options: Any) -> None:
    """Some of verl's trainers drop what a sync returns, so its figures join the next log."""
    _verls_log(tracking, {**_unlogged.pop(), **data} if _unlogged else data, *arguments, **options)


def _refuse_unmerged_lora(model: Any) -> None:
    if (model.lora_rank > 0 or model.lora.get("rank", 0) > 0) and not model.lora.get("merge"):
        raise UnsupportedError(
            "verl gives a checkpoint engine only the frozen base of a LoRA model, so the rollouts "
            "would never change; set actor_rollout_ref.model.lora.merge=True"
        )


# verl's asynchronous trainers ignore `checkpoint_manager_class`, so a subclass would not be used.
CheckpointEngineManager.update_weights = auto_await(_update_weights)
Tracking.log = _log
