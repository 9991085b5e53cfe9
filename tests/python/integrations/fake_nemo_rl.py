"""A mock of the calls that NeMo-RL's driver and workers make on a refit transport, from its source
at commit 7ea279abf. Everything runs in this process, one call after another.
"""

import asyncio
import importlib
import json
import pickle

TRANSPORT = "pulse_rl.integrations.nemo_rl:PulseCheckpointEngine"
BUCKET_BYTES = 200_000


def modules():
    # A subclass, so that what an adapter changes in it ends with the test.
    synchronizer = type("CheckpointEngineWeightSynchronizer", (Synchronizer,), {})
    return {
        "nemo_rl": {"__version__": "0.6.0+7ea279abf"},
        "nemo_rl.utils.checkpoint_engines.base": {"CheckpointEngine": object},
        "nemo_rl.utils.logger": {"Logger": type("Logger", (Logger,), {})},
        "nemo_rl.weight_sync.checkpoint_engine_weight_synchronizer": {
            synchronizer.__name__: synchronizer
        },
    }


class Logger(dict):
    """The last value under each name, with its step."""

    def log_metrics(self, metrics, step, prefix="", step_metric=None, step_finished=False):
        self.update({f"{prefix}/{name}": (step, value) for name, value in metrics.items()})


class Worker:
    engine = None

    def init_checkpoint_engine(self, backend, options):
        module, name = backend.split(":")
        kind = getattr(importlib.import_module(module), name)
        self.engine = self.engine or kind(bucket_size=BUCKET_BYTES, **options)

    def prepare_checkpoint_engine(self):
        return self.engine.prepare() | {"rank": self.rank}


class PolicyWorker(Worker):
    def __init__(self, rank, weights):
        self.rank = rank
        self.weights = weights
        self.exports = 0  # That were read to their end.

    def call(self, method, **arguments):
        function = getattr(self, method, None) or getattr(self.engine, method)
        return pickle.loads(pickle.dumps(function(**arguments)))

    def init_checkpoint_engine_process_group(self, **topology):
        return self.engine.init_policy_process_group(worker_rank=self.rank, **topology)

    def send_weights_via_checkpoint_engine(self, kv_scales):
        def export():
            yield from self.weights.items()
            yield from ((name, scale) for name, scale in (kv_scales or {}).items())
            self.exports += 1

        asyncio.run(self.engine.send_weights(export()))


class VllmWorker(Worker):
    def __init__(self, rank):
        self.rank = rank
        self.batches = []  # Of the last refit.
        self.on_pause = lambda: None

    def call(self, method, arguments):
        """vLLM's messages carry only plain values."""
        return json.loads(json.dumps(getattr(self, method)(*json.loads(json.dumps(arguments)))))

    def init_checkpoint_engine_process_group(self, first_rank, trainers, engines, metadata):
        self.engine.init_rollout_process_group(
            rollout_rank=first_rank + self.rank,
            train_world_size=trainers,
            rollout_world_size=engines,
            metadata=metadata,
        )

    def update_weights_from_checkpoint_engine(self):
        async def load():
            return [batch async for batch in self.engine.receive_weight_batches()]

        self.on_pause()
        self.batches = asyncio.run(load())

    @property
    def weights(self):
        return {name: tensor for batch in self.batches for name, tensor in batch}


class Synchronizer:
    """`servers` has a list of workers for each vLLM server."""

    def __init__(self, policy, servers, options, backend=TRANSPORT):
        self.policy = policy
        self.servers = servers
        self._options = {"release_after_refit": False} | options
        self._checkpoint_engine_config = {"backend": backend}
        self._is_ready = False
        self._stale = True

    def init_communicator(self):
        self._ensure_checkpoint_engine_ready()

    def sync_weights(self, *, timer=None, kv_scales=None):
        self._stale = True
        self._ensure_checkpoint_engine_ready()
        self._run_policy("send_weights_via_checkpoint_engine", kv_scales=kv_scales)
        self._run_generation("update_weights_from_checkpoint_engine")
        self._stale = False
        if self._options["release_after_refit"]:
            self.shutdown()

    def shutdown(self):
        self._is_ready = False

    def _ensure_checkpoint_engine_ready(self):
        if self._is_ready:
            return
        backend = self._checkpoint_engine_config["backend"]
        self._run_policy("init_checkpoint_engine", backend=backend, options=self._options)
        self._run_generation("init_checkpoint_engine", (backend, self._options))
        trainers = self._run_policy("prepare_checkpoint_engine")
        servers = self._run_generation("prepare_checkpoint_engine")
        engines = [reply for replies in servers for reply in replies]
        topology = {
            "train_world_size": len(trainers),
            "rollout_world_size": len(engines),
            "metadata": trainers + engines,
        }
        self._run_policy("init_checkpoint_engine_process_group", **topology)
        self._run_generation("init_checkpoint_engine_process_group", (0, *topology.values()))
        self._is_ready = True

    def _run_policy(self, method, **arguments):
        return [worker.call(method, **arguments) for worker in self.policy]

    def _run_generation(self, method, arguments=()):
        return [[worker.call(method, arguments) for worker in server] for server in self.servers]
