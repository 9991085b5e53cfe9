"""A mock vLLM that also has the routes through which TRL generates."""

import random
import time
from typing import NamedTuple

from .mock_engines import MockVllm


class Generated(NamedTuple):
    label: str
    weights: dict


class MockVllmForTrl(MockVllm):
    """Its tokens are random. `generated` has what it held at each request."""

    dtype = "torch.bfloat16"
    quantization = None
    release = "0.35.0"

    def __init__(self):
        super().__init__()
        self.generated = []
        self._random = random.Random(0)

    def restart(self):
        super().restart()
        self.lora, self.instance = None, str(time.time_ns())

    def route_version(self):
        return {"version": self.release}

    def route_health(self):
        return ""

    def route_server_info(self, config_format):
        info = super().route_server_info(config_format)
        info["vllm_config"] |= {"weight_transfer_config": None, "instance_id": self.instance}
        info["vllm_config"]["model_config"] |= {
            "dtype": self.dtype,
            "quantization": self.quantization,
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": False,
        }
        return info

    def route_v1_completions(self, prompt, n=1, max_tokens=2, return_weight_versions=False, **_):
        while self.paused:
            time.sleep(0.005)
        self.generated.append(Generated(self.label, self.weights))
        spans = [{"version": self.label, "start": 0, "end": max_tokens}]
        extra = {"weight_versions": spans if return_weight_versions else None}
        return {
            "choices": [self._choice(one, max_tokens) | extra for one in prompt for _ in range(n)]
        }

    def _choice(self, prompt, length):
        tokens = [self._random.randrange(3, 512) for _ in range(length)]
        logprobs = {
            "tokens": [f"token_id:{token}" for token in tokens],
            "token_logprobs": [-6.2] * length,
            "top_logprobs": [None] * length,
        }
        return {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs}
