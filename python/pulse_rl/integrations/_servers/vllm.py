"""vLLM's routes under VLLM_SERVER_DEV_MODE=1."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from pulse_rl._errors import InvalidArgumentError
from pulse_rl.integrations._servers.adapter import Adapter
from pulse_rl.integrations._servers.client import Client, Reply, RestartNeededError
from pulse_rl.integrations._servers.server import InFlight, ServerState, refuse_shared_caches

# /is_sleeping is true of any paused server, so only the metrics tell a sleep from a pause.
_AWAKE = re.compile(r'^vllm:engine_sleep_state\{.*sleep_state="awake".*\} (\S+)$', re.MULTILINE)
# --disable-log-stats removes that gauge, but not the counts of calls, ended or running.
_SLEEPS = re.compile(
    r"^vllm:sleep_mode_operation(?:_duration_seconds_count|s_in_flight)"
    r'\{.*operation="(?:sleep|release_kv_cache_memory)".*\} (\d[\d.e+]*)$',
    re.MULTILINE,
)
_WAKES = re.compile(
    r'^vllm:sleep_mode_operation_duration_seconds_count\{.*operation="wake".*\} (\S+)$',
    re.MULTILINE,
)
# Only with the slash does the route take names. Rendering every metric would lengthen the pause.
_SLEEP_METRICS = "/metrics/?" + urlencode(
    [
        ("name[]", "vllm:engine_sleep_state"),
        ("name[]", "vllm:sleep_mode_operation_duration_seconds_count"),
        ("name[]", "vllm:sleep_mode_operations_in_flight"),
    ]
)
# vLLM joins these modules, and --lora-target-modules may name the whole or any of its parts.
_JOINED = [{"qkv_proj", "q_proj", "k_proj", "v_proj"}, {"gate_up_proj", "gate_proj", "up_proj"}]
_EMBEDDINGS = {"embed_tokens", "lm_head"}


class VllmServer:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._adapter_name: str | None = None
        self._update_is_open: bool | None = None  # By the ranks' last status; None if unknown.

    def state(self) -> ServerState:
        label = self._client.look("/weight_info").get("weight_version", str)
        paused = self._client.look("/is_paused").get("is_paused", bool)
        metrics = self._sleep_metrics()
        awake = _AWAKE.findall(metrics)
        adapter = self._adapter_name and self._client.model_folder(self._adapter_name)
        return ServerState(
            label,
            paused,
            asleep=paused and ("0.0" in awake if awake else None),
            weights_marker=(_WAKES.findall(metrics), adapter),
            sleeps=sum(map(float, _SLEEPS.findall(metrics))),
        )

    def pause(self, in_flight: InFlight) -> None:
        mode, clear = ("keep", "false") if in_flight == "keep-kv" else (in_flight, "true")
        self._client.post(f"/pause?mode={mode}&clear_cache={clear}").require("status", "paused")

    def resume(self) -> None:
        self._client.post("/resume").require("status", "resumed")

    def set_label(self, label: str) -> None:
        self._client.post("/update_weight_version", {"new_version": label}).require("success", True)

    def clear_cache(self) -> None:
        # The pause clears it too, but by a deprecated parameter, and its reply does not say so.
        route = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        self._client.post(route).require("success", True)

    def check_shares_no_cache(self) -> None:
        # vLLM resets its prefix cache only when no block is in use, and a block's hash has nothing
        # of the weights in it. A connector stores prefixes even if the prefix cache is off.
        reply = self._server_info()
        with reply.reading("vllm_config") as config:
            media = config["model_config"]["multimodal_config"]
            remedies = {
                "with --no-enable-prefix-caching": config["cache_config"]["enable_prefix_caching"],
                "without a KV connector or KV offloading": config["kv_transfer_config"],
                "with --language-model-only": media and not media["language_model_only"],
            }
        refuse_shared_caches(self._client.url, remedies)

    def base_model(self) -> str:
        with self._server_info().reading("vllm_config") as config:
            return str(config["model_config"]["model"])

    def check_config(self, config: Mapping[str, Any]) -> None:
        """vLLM's loaders refuse names that they do not know."""

    def reload(self, folder: str) -> None:
        self._check_workers_in_step()
        reply = self._ask_workers("reload_weights", weights_path=folder)
        if reply.status == 500:
            # vLLM keeps the layer that failed half loaded, and apart from its CUDA graphs' memory.
            raise RestartNeededError(f"{reply.error()}; mend the cause and restart the server")
        _results(reply)
        self._check_workers_in_step()

    def check_adapter(self, adapter: Adapter) -> None:
        url, reply = self._client.url, self._server_info()
        with reply.reading("vllm_env") as variables:
            takes_adapters = variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
        with reply.reading("vllm_config") as config:
            lora = config["lora_config"]
            if lora is None or not takes_adapters:
                raise InvalidArgumentError(
                    f"{url} takes no adapters; start it with --enable-lora, and with "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
                )
            skipped = _skipped_modules(adapter, lora)
        if skipped:
            raise InvalidArgumentError(
                f"{url} would skip the adapter's {', '.join(sorted(skipped))}; see its "
                "--lora-target-modules and --enable-lora-embedding-modules"
            )

    def load_adapter(self, name: str, folder: str) -> None:
        self._check_workers_in_step()
        # In place, the adapter keeps its id, by which running requests refer to it.
        body = {"lora_name": name, "lora_path": folder, "load_inplace": True}
        reply = self._client.post("/v1/load_lora_adapter", body)
        if reply.status != 200 or not reply.text.startswith("Success"):
            raise reply.error()
        self._adapter_name = name

    def check_plugin_release(self) -> None:
        """In a release that it does not know, the plugin uses vLLM's public way to reload."""

    def call_ranks(self, method: str, request: Mapping[str, Any]) -> list[Any]:
        """With data parallelism, only the first replica's ranks answer."""
        ranks = self._call_workers("pulse_call", call=method, request=json.dumps(request))
        self._update_is_open = any(
            isinstance(rank, dict) and rank.get("updating") for rank in ranks
        )
        return ranks

    def load_in_place(self, request: Mapping[str, Any]) -> list[Any]:
        if self._update_is_open is None:
            self.call_ranks("status", {})
        left_open, self._update_is_open = self._update_is_open, None
        if left_open:
            self._client.post("/finish_weight_update").get("message", str)
        self._client.post("/start_weight_update").get("message", str)
        update_info = {**request, "report_failure": True}
        self._client.post("/update_weights", {"update_info": update_info}).get("message", str)
        self._client.post("/finish_weight_update").get("message", str)
        return self.call_ranks("status", {})

    def _sleep_metrics(self) -> str:
        few = self._client.look(_SLEEP_METRICS)
        # With several API servers, the metrics cannot be chosen by name.
        return few.text if few.status == 200 and few.text else self._client.look("/metrics").text

    def _server_info(self) -> Reply:
        return self._client.look("/server_info?config_format=json")

    def _check_workers_in_step(self) -> None:
        self._call_workers("get_supported_tasks")

    def _call_workers(self, method: str, **arguments: str) -> list[Any]:
        """For a method that never returns None."""
        results = _results(self._ask_workers(method, **arguments))
        # Before 0.36, when a worker raises, vLLM leaves the later workers' replies unread, and from
        # then on takes each for the answer to the next call. That would hide their failures. The
        # steps of a pause and of a load all answer None, so a None here is a stale reply.
        if None in results:
            raise RestartNeededError(
                f"the workers of {self._client.url} have answered out of step since one of them "
                "failed, so no update can be confirmed; restart the server"
            )
        return results

    def _ask_workers(self, method: str, **arguments: str) -> Reply:
        return self._client.post("/collective_rpc", {"method": method, "kwargs": arguments})


def _results(reply: Reply) -> list[Any]:
    results = reply.get("results", list)
    if not results:
        raise reply.error()
    return results


def _skipped_modules(adapter: Adapter, lora_config: Mapping[str, Any]) -> set[str]:
    """Those that the server has been told not to adapt. It loads the rest, and reports success."""
    if (targets := lora_config["target_modules"]) is not None:
        named = set(targets)
        return adapter.modules - named.union(*(group for group in _JOINED if group & named))
    # Releases that lack the setting always adapt the embeddings.
    adapts_embeddings = lora_config.get("enable_embedding_modules", True)
    return set() if adapts_embeddings else adapter.modules & _EMBEDDINGS
