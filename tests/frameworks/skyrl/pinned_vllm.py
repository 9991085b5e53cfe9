"""The CPU server of the other tests, for the older vLLM that SkyRL pins."""

import runpy
import sys

import vllm
from vllm import _custom_ops


def add_skyrls_routes():
    from skyrl.backends.skyrl_train.inference_servers.vllm_server_actor import VLLMServerActor
    from vllm.entrypoints.launchers.api_server import entry

    build = entry.build_app

    def build_app(arguments, *rest):
        app = build(arguments, *rest)
        VLLMServerActor._add_custom_endpoints(app, None, arguments)
        return app

    entry.build_app = build_app


if __name__ == "__main__":
    # Later releases moved the CPU kernels to this module.
    vllm._cpu_ops = sys.modules["vllm._cpu_ops"] = _custom_ops
    if "--enable-lora" in sys.argv:
        add_skyrls_routes()
    runpy.run_module("vllm_cpu_server", run_name="__main__")
