"""SkyRL's real configuration, trainer, dispatch, workers and clients under Ray, and the vLLM that
it pins. Its training loop and its launch of servers need GPUs, so the test does their part.
"""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from safetensors.torch import load_file
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import (
    SKYRL_LORA_ADAPTER_NAME,
    RemoteInferenceClient,
)
from skyrl.backends.skyrl_train.inference_servers.utils import (
    VLLM_NEW_INFERENCE_WORKER_EXTENSION_CLS,
    build_vllm_cli_args,
)
from skyrl.backends.skyrl_train.workers.worker import PPORayActorGroup
from skyrl.backends.skyrl_train.workers.worker_dispatch import WorkerDispatch
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.entrypoints import main_base

import pulse_rl
from pulse_rl.integrations import skyrl as adapter
from python.integrations.policy import random_weights, same_bits, save_checkpoint
from python.integrations.real_engines import RealVllm

from .cpu_worker import CpuPolicyWorker


class PinnedVllm(RealVllm):
    package = "skyrl"

    def command(self):
        extension = ["--worker-extension-cls", VLLM_NEW_INFERENCE_WORKER_EXTENSION_CLS]
        return [f"{__package__}.pinned_vllm", *super().command()[1:], *extension]


@pytest.fixture
def base(tmp_path):
    return save_checkpoint(tmp_path / "base", random_weights(seed=1))


def overrides(base):
    return [
        f"trainer.policy.model.path={base}",
        "trainer.placement.colocate_all=false",
        "trainer.logger=console",
        "trainer.enable_ray_gpu_monitor=false",
        "generator.inference_engine.enable_ray_prometheus_stats=false",
    ]


def start_run(base, stream, server, policy, *more, **options):
    """What `BasePPOExp.run` and the start of `train` do."""
    experiment = object.__new__(main_base.BasePPOExp)
    cfg = experiment.cfg = SkyRLTrainConfig.from_cli_overrides([*overrides(base), *more])
    adapter.use_pulse(experiment, str(stream), **options)
    client = RemoteInferenceClient(server.url, [server.url], data_parallel_size=1)
    trainer = experiment.get_trainer(cfg, None, None, None, None, client, None, None)
    trainer.policy_model = policy
    trainer.dispatch = WorkerDispatch(cfg, policy, inference_engine_client=client)
    trainer.init_weight_sync_state()
    return trainer


def test_a_run_and_its_resume_reach_the_server(base, tmp_path):
    def on_ranks(method, *args):
        return ray.get(policy.async_run_ray_method("pass_through", method, *args))[0]

    def sync(trainer, version):
        asyncio.run(trainer.dispatch.save_weights_for_sampler())
        expected = on_ranks("broadcast_tensors")
        del expected["lm_head.weight"]  # It is tied.
        assert server.holds(expected)
        assert server.rollout() == (str(version), False)
        logs = {}
        trainer.total_training_steps, trainer.train_dataloader = 3, [None]
        trainer._fire("on_log", logs=logs)
        assert logs["pulse/bytes"] == pulse_rl.log(stream)[version].bytes
        return logs["pulse/share_changed"]

    stream, cfg = tmp_path / "stream", SkyRLTrainConfig.from_cli_overrides(overrides(base))
    options = ["--weight-transfer-config", '{"backend": "pulse"}', "--load-format", "dummy"]
    policy = PPORayActorGroup(cfg.trainer, 2, 1, ray.remote(CpuPolicyWorker), num_gpus_per_actor=0)
    with PinnedVllm(tmp_path, *options, checkpoint=base) as server:
        on_ranks("init_model", str(base))
        trainer = start_run(base, stream, server, policy)
        sync(trainer, 0)
        on_ranks("move_weights", 1e-6)
        assert 0 < sync(trainer, 1) < 0.05
        assert sync(trainer, 2) == 0
        on_ranks("end_run")
        on_ranks("init_model", str(base))
        assert 0 < sync(start_run(base, stream, server, policy), 3) < 0.05
        on_ranks("end_run")


def test_an_fsdp_adapter_reaches_a_server_that_shares_no_folder(base, tmp_path):
    def on_ranks(method, *args):
        return ray.get(policy.async_run_ray_method("pass_through", method, *args))[0]

    stream, saved, hosts = tmp_path / "stream", tmp_path / "saved", tmp_path / "hosts"
    lora = [f"trainer.policy.model.lora.{each}" for each in ("rank=8", f"lora_sync_path={saved}")]
    cfg = SkyRLTrainConfig.from_cli_overrides([*overrides(base), *lora])
    options = ["--weight-transfer-config", '{"backend": "pulse"}', "--enable-lora"]
    policy = PPORayActorGroup(cfg.trainer, 2, 1, ray.remote(CpuPolicyWorker), num_gpus_per_actor=0)
    with PinnedVllm(tmp_path, *options, checkpoint=base) as server:
        on_ranks("init_model", str(base))
        trainer = start_run(base, stream, server, policy, *lora, workers={"mirror": str(hosts)})
        scores = []
        for _ in range(2):
            asyncio.run(trainer.dispatch.save_weights_for_sampler())
            folder = Path(server.client.model_folder(SKYRL_LORA_ADAPTER_NAME))
            loaded, sent = (
                load_file(each / "adapter_model.safetensors") for each in (folder, saved)
            )
            assert folder.is_relative_to(hosts) and same_bits(loaded, sent)
            scores.append(server.score([5, 6, 7, 8], adapter=SKYRL_LORA_ADAPTER_NAME))
            on_ranks("move_weights", 0.1)
        assert scores[0] == server.score([5, 6, 7, 8]) != scores[1]  # A new adapter adds nothing.
        trainer.total_training_steps, trainer.train_dataloader = 3, [None]
        trainer._fire("on_log", logs=(logs := {}))
        assert logs["pulse/bytes"] == pulse_rl.log(stream)[1].bytes
        on_ranks("end_run")


@pytest.fixture
def launch(base, monkeypatch):
    """Runs SkyRL's own `main`, up to the experiment's `run`, whose experiment it returns."""
    ran = []
    monkeypatch.setattr("skyrl.train.utils.utils.initialize_ray", lambda cfg: None)
    # As at a real launch. Otherwise SkyRL asks an actor that dies with an earlier test's workers.
    not_started = SimpleNamespace(is_initialized=lambda: False)
    monkeypatch.setattr("skyrl.backends.skyrl_train.utils.ppo_utils.ray", not_started)
    monkeypatch.setattr(main_base.BasePPOExp, "__init__", lambda e, cfg: setattr(e, "cfg", cfg))
    monkeypatch.setattr(main_base.BasePPOExp, "run", lambda experiment: ran.append(experiment))
    here = SimpleNamespace(
        remote=lambda **_: lambda task: SimpleNamespace(remote=task), get=lambda result: result
    )
    monkeypatch.setattr(adapter, "ray", here)

    def launch(*words):
        entry = "trainer.override_entrypoint=pulse_rl.integrations.skyrl"
        monkeypatch.setattr(sys, "argv", ["main_base", *overrides(base), entry, *words])
        main_base.main()
        return ran.pop()

    return launch


def test_the_guide_s_arguments_give_the_servers_the_plugin(launch):
    guide = Path(__file__).parents[3] / "docs/guides/frameworks/skyrl.md"
    words = [word for word in guide.read_text().split() if word.startswith("pulse.")]
    cfg = launch(*words).cfg
    assert cfg.generator.inference_engine.delta_weight_sync.sync_dir == "s3://runs/math"
    assert build_vllm_cli_args(cfg).weight_transfer_config == {"backend": "pulse"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "pulse.stream="),
        (["pulse.stream=s", "trainer.placement.colocate_all=true"], "colocate_all"),
        (["pulse.stream=s", "pulse.kye=k"], "kye"),
    ],
)
def test_a_wrong_set_up_is_refused_at_the_start(launch, words, message):
    with pytest.raises(pulse_rl.PulseError, match=message):
        launch(*words)
