"""Stand-ins for slime 0.3.1, miles 0.1.0 and their SGLang, whose real code needs GPUs.

They follow those sources in what the adapters touch: the names, the order of calls, and how the
`/pull_weights` route decides that it has nothing left to do. Ray's calls run at once.
"""

import fcntl
import importlib
import json
import logging
import shutil
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch.distributed as dist
from safetensors.torch import load_file

from pulse_rl.integrations._kit import host_folder

ADAPTER_CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}


class Engine:
    """One host's engine of two ranks. `handle` is its Ray actor."""

    def __init__(self, hook):
        self.hook, self.calls = hook, []
        self.weights, self.adapters, self.label, self.paused = {}, {}, "default", False

    @property
    def handle(self):
        engine = self

        class Handle:
            def __getattr__(self, name):
                def remote(*args, **kwargs):
                    engine.calls.append(args[0] if name == "_make_request" else name)
                    try:
                        return getattr(engine, name)(*args, **kwargs)
                    except Exception as error:
                        return error

                return SimpleNamespace(remote=remote)

        return Handle()

    def _make_request(self, route, body):
        return getattr(self, route)(**json.loads(json.dumps(body)))

    def pull_weights(self, **body):
        """On the scheduler's thread. Only the text of a rank's failure reaches the trainer."""
        failures = []
        for _rank in range(2):
            try:
                self._pull(**body)
            except Exception:
                failures.append(traceback.format_exc())
                logging.getLogger("sglang").error(failures[-1])
        if failures:
            error = OSError("400 Client Error")
            error.add_note(f"response.text={'; '.join(failures)!r}")
            raise error

    def _pull(self, local_checkpoint_dir, source_dir, target_version):
        if self.hook:
            load_function(self.hook)(source_dir, target_version)
        record = Path(local_checkpoint_dir, ".weight_sync/state.json")
        if not record.exists() or int(json.loads(record.read_text())["version"]) < target_version:
            raise FileNotFoundError(f"published weight version missing: {source_dir}")

    def pause_generation(self, mode="abort"):
        self.paused = True

    def flush_cache(self):
        assert self.paused

    def continue_generation(self):
        self.paused = False

    def update_weight_version(self, weight_version):
        self.label = weight_version

    def update_weights_from_disk(self, model_path, load_format=None, weight_version=None):
        self.weights, self.label = self._read(model_path), weight_version
        return {"success": True}

    def unload_lora_adapter(self, lora_name):
        assert self.paused
        del self.adapters[lora_name]

    def load_lora_adapter(self, lora_name, lora_path):
        assert lora_name not in self.adapters
        config = json.loads(Path(lora_path, "adapter_config.json").read_text())
        self.adapters[lora_name] = config, self._read(lora_path)

    def _read(self, folder):
        assert self.paused
        return {n: t for f in Path(folder).glob("*.safetensors") for n, t in load_file(f).items()}


def on_another_host(request):
    return request | {"folder": f"{request['folder']}-far"}


def delay_the_other_host(monkeypatch, failure=None):
    """Its pulls end well after those of the first host, or raise `failure` then."""
    pull = host_folder._KeptPuller.pull

    def late_pull(puller, request):
        if request["folder"].endswith("-far"):
            time.sleep(0.5)
            if failure is not None:
                raise failure
        pull(puller, request)

    monkeypatch.setattr(host_folder._KeptPuller, "pull", late_pull)


class PipelinedEngine(Engine):
    """Its second stage is on another host. That gets each call too, but nobody hears its reply."""

    def pull_weights(self, **body):
        far = on_another_host(json.loads(body["source_dir"]))
        with suppress(Exception):
            self._pull(far["folder"], json.dumps(far), body["target_version"])
        super().pull_weights(**body)

    def update_weights_from_disk(self, model_path, **options):
        far = on_another_host({"folder": Path(model_path).parent})["folder"]
        self.second_stage = self._read(host_folder.checkpoint_in(far))
        return super().update_weights_from_disk(model_path, **options)


def end_hosts(folder):
    """Deletes the hosts' folders under that one, once the threads that pull have ended."""
    for lock in list(Path(folder).rglob("pulse.lock")):
        with lock.open() as held:
            lock.unlink()
            fcntl.flock(held, fcntl.LOCK_EX)
        shutil.rmtree(lock.parent)


def _get(results):
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def load_function(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _buckets(model, experts):
    """`model` has this rank's tensors. A None stands for a gather that fails."""
    for name, tensor in model.items():
        if tensor is None:
            raise MemoryError("in a gather")
        if (".experts." in name) == experts:
            yield [(name, tensor)]


class _SlimeUpdater:
    def __init__(self, args, model, weights_getter, *, model_name, quantization_config):
        self.model, self.weight_version = model, 0

    def _iter_non_expert_chunks(self):
        yield from _buckets(self.model, False) if self._is_pp_src_rank else ()

    def _iter_expert_chunks(self):
        yield from _buckets(self.model, True) if self._is_pp_src_rank else ()


class _MilesUpdater:
    def __init__(self, args, model, weights_getter, *, model_name, quantization_config, is_lora):
        self.model, self.is_lora, self.weight_version = model, is_lora, 0
        self._is_source, self._lora_loaded = args.tensor_rank == 0, False

    def _gather_and_update_non_expert_weights(self, send, pbar=None):
        for bucket in _buckets(self.model, False) if self._is_source else ():
            send(bucket, pbar)

    def _gather_and_update_expert_weights(self, send, pbar=None):
        for bucket in _buckets(self.model, True) if self._is_source else ():
            send(bucket, pbar)

    def _update_lora_weights(self):
        if self._is_source:
            assert not self._lora_loaded, "miles would unload the adapter here"
            self._update_lora_weight_implementation(list(self.model.items()))
            self._lora_loaded = True


def installed(stack, args):
    """Until `stack` closes, the frameworks can be imported."""
    gloo = {"get_gloo_group": lambda: dist.group.WORLD}
    mpu = SimpleNamespace(
        get_data_parallel_rank=lambda with_context_parallel: 0,
        get_tensor_model_parallel_rank=lambda: args.tensor_rank,
    )
    contents = {
        "ray": {"get": _get},
        "megatron.core": {"mpu": mpu},
        "slime.utils.distributed_utils": gloo,
        "miles.utils.distributed_utils": gloo,
        "miles.utils.lora": {"LORA_ADAPTER_NAME": "miles_lora"},
        "miles.backends.megatron_utils.lora_utils": {
            "lora_rollout_enabled": lambda args: args.lora_rank > 0,
            "build_lora_sync_config": lambda args: ADAPTER_CONFIG,
        },
    }
    for name, updater, ending in (
        ("slime", _SlimeUpdater, ""),
        ("miles", _MilesUpdater, ".broadcast"),
    ):
        for module in ("actor", f"update_weight.update_weight_from_distributed{ending}"):
            path = f"{name}.backends.megatron_utils.{module}"
            contents[path] = {"UpdateWeightFromDistributed": updater}
    add_modules(stack, contents)
    stack.enter_context(patch("importlib.metadata.version", args.releases.__getitem__))


def add_modules(stack, contents):
    """Each with its packages. PULSE's modules that import them are forgotten with them."""
    modules = {}
    for path, names in contents.items():
        parts = path.split(".")
        for depth in range(1, len(parts) + 1):
            name = ".".join(parts[:depth])
            modules.setdefault(name, ModuleType(name))
            if depth > 1:
                setattr(modules[name.rpartition(".")[0]], parts[depth - 1], modules[name])
        vars(modules[path]).update(names)
    assert not modules.keys() & sys.modules.keys()
    sys.modules.update(modules)
    users = ("_slime.sync", "skyrl", "vllm.trainer")
    for name in (*modules, *(f"pulse_rl.integrations.{user}" for user in users)):
        stack.callback(sys.modules.pop, name, None)


def start_actor(framework, args, model):
    """Does what the Megatron actor's `init` does, and returns its updater."""
    load_function(f"pulse_rl.integrations.{framework}.install")(args)
    actor = sys.modules[f"{framework}.backends.megatron_utils.actor"]
    options = {"is_lora": args.lora_rank > 0} if framework == "miles" else {}
    return actor.UpdateWeightFromDistributed(
        args, model, weights_getter=None, model_name="llama", quantization_config=None, **options
    )


def connect(updater, engines):
    handles = [engine.handle for engine in engines]
    updater.connect_rollout_engines(handles, None, engine_gpu_counts=[], engine_gpu_offsets=[])
