"""Loopback stand-ins for vLLM and SGLang. test_servers.py holds them to the real servers' ways."""

import dataclasses
import hashlib
import json
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch
from safetensors.torch import load

import pulse_rl

from .policy import random_weights, same_bits, save_checkpoint

BAD_REPLIES = {
    "an error": (503, {"error": "overloaded"}),
    "a refusal": (200, {"success": False, "status": "no", "results": []}),
    "a proxy's page": (200, "<html>Gateway</html>"),
    "no body": (200, ""),
    "a redirect": (307, ""),
    "a closed connection": (None, ""),
}


class MockEngine:
    """Each route is the method of its name. `calls` lists the POSTs that may change it."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.started_on(random_weights(seed=0))
        self.calls = []
        self.requests = []  # The route of every request, with the client's port.
        self.keys = {}
        self.faults = {}  # A route or worker method, to a function that may answer in its place.
        self.restart()
        engine = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                url = urlsplit(self.path)
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                status, reply = engine._answer(
                    self, url.path[1:], dict(parse_qsl(url.query)) | body
                )
                self.close_connection = status in (None, 500)  # Unannounced, as by Uvicorn.
                if status is not None:
                    content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(content)))
                    self.end_headers()
                    self.wfile.write(content)

            def do_GET(self):
                self.do_POST()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        self._folder.cleanup()

    def started_on(self, weights):
        """Sets the checkpoint that a follower compares each version's tensors with."""
        self.base_model = str(save_checkpoint(Path(self._folder.name), dict(weights)))

    def restart(self):
        self.weights, self.label, self.paused, self.cached = {}, "default", False, False
        self.adapters = {}  # Each name, to its folder and the weights that were read from it.
        self.keeps_kv = False  # Whether a running request has its keys and values.

    def holds(self, weights):
        return same_bits(self.weights, weights)

    def route_v1_models(self):
        cards = [{"id": name, "root": folder} for name, (folder, _) in self.adapters.items()]
        return {"data": [{"id": "base", "root": "base"}, *cards]}

    def read_adapter(self, name, folder):
        """As both engines do at a load, and again after an eviction."""
        self.adapters[name] = folder, load(Path(folder, "adapter_model.safetensors").read_bytes())

    def rollout(self):
        """The weight version of a reply, and whether the prefix cache served it."""
        assert not self.paused
        cached, self.cached = self.cached, True
        return self.label, cached

    def _answer(self, request, route, arguments):
        # As in SGLang's auth_levels.json.
        is_admin = request.command == "POST" or route == "checkpoint/status"
        key = (is_admin and self.keys.get("admin_key")) or self.keys.get("api_key")
        if key and request.headers["Authorization"] != f"Bearer {key}":
            return 401, {"error": "Unauthorized"}
        route = route.replace("/", "_")
        name = arguments.get("method", route)
        if name == "pulse_call":
            name = f"pulse_{arguments['kwargs']['call']}"
        self.requests.append((name, request.client_address[1]))
        if request.command == "POST" and route != "weights_checker":
            self.calls.append(name)
        fault = self.faults.get(name, self.faults.get("*"))
        if fault is not None and (reply := fault()) is not None:
            return reply
        if not hasattr(self, f"route_{route}"):
            return 404, {"detail": "Not Found"}
        try:
            reply = getattr(self, f"route_{route}")(**arguments)
        except Exception as error:
            return 500, {"error": str(error)}
        return reply if isinstance(reply, tuple) else (200, reply)

    def _read(self, folder):
        assert self.paused
        self.weights = {}
        for file in Path(folder).glob("*.safetensors"):
            self.weights |= load(file.read_bytes())


class MockVllm(MockEngine):
    log_stats = True  # False under --disable-log-stats.
    has_several_api_servers = False

    def restart(self):
        super().restart()
        self.asleep, self.sleeps, self.wakes = False, 0, 0
        self.lora = {"target_modules": None, "enable_embedding_modules": False}
        self.variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}
        self.prefix_caching, self.connector, self.media = True, None, None

    def route_server_info(self, config_format):
        config = {
            "model_config": {"multimodal_config": self.media, "model": self.base_model},
            "cache_config": {"enable_prefix_caching": self.prefix_caching},
            "kv_transfer_config": self.connector,
            "lora_config": self.lora,
        }
        return {"vllm_config": config, "vllm_env": self.variables}

    def route_v1_load_lora_adapter(self, lora_name, lora_path, load_inplace):
        assert self.paused and (load_inplace or lora_name not in self.adapters)
        self.read_adapter(lora_name, lora_path)
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def route_metrics_(self, **_names):
        return "" if self.has_several_api_servers else self.route_metrics()

    def route_weight_info(self):
        return {"weight_version": self.label}

    def route_is_paused(self):
        return {"is_paused": self.paused}

    def route_metrics(self):
        awake = (
            f'vllm:engine_sleep_state{{engine="0",sleep_state="awake"}} {float(not self.asleep)}'
        )
        counts = [
            f'vllm:sleep_mode_operation_duration_seconds_count{{operation="{name}"}} {count}.0'
            for name, count in (("sleep", self.sleeps), ("wake", self.wakes))
            if count
        ]
        return "".join(f"{line}\n" for line in [awake] * self.log_stats + counts)

    def route_pause(self, mode="abort", clear_cache="true"):
        self.paused, self.pause_mode = True, mode
        self.cached &= clear_cache != "true"
        self.keeps_kv &= clear_cache != "true"
        return {"status": "paused"}

    def route_resume(self):
        self.paused = False
        return {"status": "resumed"}

    def route_sleep(self, level):
        self.paused = self.asleep = True
        self.sleeps += 1
        self.weights = {}
        return {"status": "sleeping"}

    def route_wake_up(self):
        self.paused = self.asleep = False
        self.wakes += 1
        return {"status": "awake"}

    def route_update_weight_version(self, new_version):
        self.label = new_version
        return {"success": True}

    def route_reset_prefix_cache(self, reset_running_requests, reset_external):
        self.cached = self.keeps_kv = False
        return {"success": True}

    def route_collective_rpc(self, method, kwargs):
        return {"results": [getattr(self, f"worker_{method}")(**kwargs)]}

    def worker_get_supported_tasks(self):
        return "('generate',)"

    def worker_reload_weights(self, weights_path):
        assert not self.asleep
        self._read(weights_path)


class MockVllmWithPlugin(MockVllm):
    def restart(self):
        super().restart()
        self.status = dict.fromkeys(("version", "digest", "staged", "outage", "error"))
        self.status |= {"staging": False, "needs_plan": True}
        self.updating = False

    def worker_pulse_call(self, call, request):
        request, changes = json.loads(request), {}
        if call == "plan":
            assert self.paused
            self.status["needs_plan"] = False
        elif call == "stage" and not self.status["needs_plan"]:
            with pulse_rl.Subscriber(**request["source"]) as subscriber:
                update = subscriber.stage(version=request["version"])
                self._staged = dict(update.tensors(framework="torch"))
            self.status["staged"] = dataclasses.asdict(update.info)
            changes = {"staging": True, "staged": None}
        return self.status | changes | {"updating": self.updating}

    def route_start_weight_update(self):
        assert not self.updating
        self.updating = True
        return {"message": "started"}

    def route_update_weights(self, update_info):
        assert self.paused and self.updating and not self.asleep
        info, self.weights = self.status["staged"], self._staged
        assert update_info["version"] == info["version"]
        self.status |= {"version": info["version"], "digest": info["digest"], "staged": None}
        counts = {"sparse_slices": 0, "rewritten_slices": len(self.weights), "whole_tensors": 0}
        self.status["last_load"] = {"reloaded": True} | counts
        return {"message": "updated"}

    def route_finish_weight_update(self):
        self.updating = False
        return {"message": "finished"}


class MockSglang(MockEngine):
    memory_saver = True

    def restart(self):
        super().restart()
        self.weights, self.model_path, self.released = random_weights(seed=0), "base", False
        self.hashed = []  # The names of the weights in each checksum that it was asked for.
        self.prefix_caching, self.lora, self.sessions, self.media = True, True, False, False

    def route_model_info(self):
        model = {"model_path": self.model_path, "model_type": "llama"}
        media = {"has_image_understanding": self.media, "has_audio_understanding": False}
        return {"weight_version": self.label} | model | media

    def route_server_info(self):
        return {
            "disable_radix_cache": not self.prefix_caching,
            "enable_streaming_session": self.sessions,
            "enable_lora": self.lora,
            "enable_memory_saver": self.memory_saver,
            "model_path": self.base_model,
            "version": "1.0.1",
        }

    def route_flush_cache(self, timeout):
        if self.keeps_kv:
            return 400, "Flush cache failed.\n"
        self.cached = False
        return "Cache flushed.\n"

    def route_unload_lora_adapter(self, lora_name):
        assert self.paused and self.pause_mode == "abort"  # The real one would never answer.
        if self.adapters.pop(lora_name, None) is None:
            message = f"LoRA with name {lora_name} does not exist."
            return 400, {"success": False, "error_message": message}
        return {"success": True}

    def route_load_lora_adapter(self, lora_name, lora_path):
        assert self.paused and lora_name not in self.adapters
        self.read_adapter(lora_name, lora_path)
        return {"success": True}

    def route_ready(self):
        return 503 if self.paused else 200, ""

    def route_checkpoint_status(self):
        message = "Memory is already released: ['kv_cache', 'weights']" if self.released else ""
        return 503, {"state": "running", "message": message}

    def route_release_memory_occupation(self):
        self.released = True
        self.weights = {name: torch.zeros_like(tensor) for name, tensor in self.weights.items()}

    def route_resume_memory_occupation(self):
        self.released = False

    def route_weights_checker(self, action, selector, names):
        assert (action, selector) == ("raw_checksum", "target")
        self.hashed.append(names := list(self.weights) if names is None else names)
        if self.released or not self.weights.keys() >= set(names):
            return 400, {"success": False, "message": "cannot read the weights"}
        checksums = {
            name: hashlib.sha256(self.weights[name].view(torch.uint8).numpy()).hexdigest()
            for name in names
        }
        overall = hashlib.sha256(json.dumps(checksums).encode()).hexdigest()
        return {"ranks": [{"checksums": checksums}], "per_engine_checksum": overall}

    def lose_weights(self):
        self.route_release_memory_occupation()
        self.route_resume_memory_occupation()

    def route_pause_generation(self, mode="abort"):
        self.paused, self.pause_mode = True, mode
        self.keeps_kv &= mode == "in_place"
        return {"status": "ok"}

    def route_continue_generation(self, torch_empty_cache):
        self.paused = False
        return {"status": "ok"}

    def route_update_weight_version(self, new_version, abort_all_requests=True):
        self.label = new_version
        return {"success": True}

    def route_update_weights_from_disk(self, model_path, load_format, flush_cache):
        assert not self.released
        self._read(model_path)
        self.model_path = model_path
        self.cached &= not flush_cache
        return {"success": True}
