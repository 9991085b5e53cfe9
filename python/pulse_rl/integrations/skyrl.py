"""Syncs SkyRL's weights through a stream, with the backend "pulse" of vLLM's registries.

SkyRL chooses among fixed backends. Only for "delta" does it leave the pause to the trainer's
engine, and it registers its own engine under that name only if the name is free. A LoRA adapter
that is not merged passes by that engine: SkyRL saves it, and has the servers load the folder.
"""

import asyncio
import sys
from collections.abc import Mapping
from typing import Any

import ray
from skyrl.backends.skyrl_train.inference_servers.utils import _uses_lora_weight_sync
from skyrl.train.config.config import DeltaWeightSyncConfig
from skyrl.train.utils.callbacks import TrainingCallback

from pulse_rl._errors import InvalidArgumentError, UnsupportedError
from pulse_rl._releases import check_release
from pulse_rl.integrations._kit.sender import WeightSender
from pulse_rl.integrations.vllm import BACKEND
from pulse_rl.integrations.vllm._adapter_sync import AdapterSync

__all__ = ["main", "use_pulse"]

RELEASES = ("0.5",)


def main() -> None:
    """For trainer.override_entrypoint. Arguments that start with "pulse." go to `use_pulse`."""
    from omegaconf import OmegaConf
    from skyrl.train.config import SkyRLTrainConfig
    from skyrl.train.entrypoints.main_base import BasePPOExp
    from skyrl.train.utils.utils import initialize_ray, validate_cfg

    ours = [word for word in sys.argv[1:] if word.startswith("pulse.")]
    options: Any = OmegaConf.to_container(OmegaConf.from_dotlist(ours))
    options = options.get("pulse", {})
    if "stream" not in options:
        raise InvalidArgumentError("name the stream, as in pulse.stream=s3://runs/math")
    not_theirs = ("pulse.", "trainer.override_entrypoint=")
    cfg = SkyRLTrainConfig.from_cli_overrides(
        [word for word in sys.argv[1:] if not word.startswith(not_theirs)]
    )
    validate_cfg(cfg)
    _check(cfg)
    initialize_ray(cfg)

    def train() -> None:
        experiment = BasePPOExp(cfg)
        use_pulse(experiment, **options)
        experiment.run()

    ray.get(ray.remote(num_cpus=1)(train).remote())


def use_pulse(
    experiment: Any, stream: str, *, workers: Mapping[str, Any] | None = None, **options: Any
) -> None:
    """Call it on a `BasePPOExp`, or one of a subclass, before its `run`.

    Args:
        stream: s3://bucket/prefix, or a folder that the trainer and the servers all have.
        workers: Options of the servers' plugin, such as "trust" and "mirror". Paths are theirs.
        options: Those of `WeightSender`.
    """
    _check(experiment.cfg)
    WeightSender(stream, **options)  # Refuses wrong options before any model is loaded.
    engines = experiment.cfg.generator.inference_engine
    engines.weight_sync_backend = "delta"
    engines.delta_weight_sync = DeltaWeightSyncConfig(sync_dir=stream)
    engines.engine_init_kwargs["weight_transfer_config"] = {"backend": BACKEND}
    get_trainer = experiment.get_trainer

    def get_trainer_with_pulse(*args: Any, **kwargs: Any) -> Any:
        trainer = get_trainer(*args, **kwargs)
        connect = trainer.init_weight_sync_state

        def register_and_connect() -> None:
            servers = list(trainer.inference_engine_client.server_urls)
            settings = servers, options, workers or {}
            actors = _policy_actors(trainer)
            ray.get([actor.__ray_call__.remote(_register, *settings) for actor in actors])
            connect()
            if _uses_lora_weight_sync(experiment.cfg):
                ray.get(actors[0].__ray_call__.remote(_carry_adapter, stream, *settings))

        trainer.init_weight_sync_state = register_and_connect
        trainer.add_callback(_Metrics())
        return trainer

    experiment.get_trainer = get_trainer_with_pulse


def _check(cfg: Any) -> None:
    check_release("skyrl", RELEASES)
    engines = cfg.generator.inference_engine
    conflicts = {
        "trainer.placement.colocate_all": cfg.trainer.placement.colocate_all,
        "a weight_sync_backend of its own": engines.weight_sync_backend != "nccl",
        "fp8_weight_sync_mode": engines.fp8_weight_sync_mode,
        "offload_kv_for_weight_sync": engines.offload_kv_for_weight_sync,
        "speculative_config, whose draft model it would not update": engines.speculative_config,
        "lora.sync_mode=memory": cfg.trainer.policy.model.lora.sync_mode == "memory",
    }
    if found := [name for name, is_set in conflicts.items() if is_set]:
        raise UnsupportedError(f"PULSE cannot sync a SkyRL run that has {'; '.join(found)}")


def _policy_actors(trainer: Any) -> list[Any]:
    """In the order of their ranks."""
    return [info.handle for info in trainer.policy_model.actor_infos]


class _Metrics(TrainingCallback):  # type: ignore[misc]
    def on_log(self, trainer: Any, callback_input: Any, control: Any) -> None:
        leader = _policy_actors(trainer)[0]
        metrics = leader.__ray_call__.remote(lambda worker: worker._weight_sync_engine.metrics())
        callback_input.logs.update(ray.get(metrics))


def _carry_adapter(
    actor: Any,
    stream: str,
    servers: list[str],
    options: Mapping[str, Any],
    workers: Mapping[str, Any],
) -> None:
    """Runs in rank 0 of the policy, between whose save and load the adapter crosses the stream."""
    saved = actor.cfg.policy.model.lora.lora_sync_path
    sync = AdapterSync(stream, saved, servers, options, workers)
    client, engine = actor._weight_sync_inference_client, actor._weight_sync_engine
    load = client.load_lora_adapter

    async def deliver_and_load(lora_name: str, lora_path: str) -> Any:
        return await load(lora_name, await asyncio.to_thread(sync.deliver, lora_path))

    client.load_lora_adapter = deliver_and_load
    engine.metrics, engine.shutdown = sync.metrics, sync.close


def _register(
    _actor: object, servers: list[str], options: Mapping[str, Any], workers: Mapping[str, Any]
) -> None:
    """Runs in each rank of the policy."""
    from skyrl.backends.skyrl_train.weight_sync.weight_senders import SkyrlTrainerCapabilities
    from transformers import AutoConfig
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    from pulse_rl.integrations.vllm.trainer import PulseInitInfo, PulseTrainerEngine

    class SkyrlEngine(SkyrlTrainerCapabilities, PulseTrainerEngine):  # type: ignore[misc]
        skyrl_handles_prefix_cache_reset = True
        _clears_cache = True

        @classmethod
        def trainer_init(cls, init_info: Any, *, client: Any, source: Any = None) -> Any:
            config = AutoConfig.from_pretrained(init_info.base_model_path, trust_remote_code=True)
            publisher = {"like": config, **options}
            info = PulseInitInfo(
                init_info.sync_dir,
                servers,
                publisher=publisher,
                workers=workers,
                rank=init_info.rank,
            )
            return super().trainer_init(info, client=client, source=source)

        def skyrl_set_reset_prefix_cache(self, reset: bool) -> None:
            self._clears_cache = reset

        def send_weights(self) -> None:
            """After a failed load the servers stay paused, since it may have written a part."""
            self.prepare()
            if self.is_sender:
                self.client.pause_generation()
            super().send_weights()
            if self.is_sender:
                if self._clears_cache:
                    self.client.reset_prefix_cache(reset_running_requests=True)
                self.client.resume_generation()

    WeightTransferTrainerFactory.register_engine("delta", SkyrlEngine)
