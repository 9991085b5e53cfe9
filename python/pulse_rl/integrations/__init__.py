"""Adapters for trainers and inference engines.

Those that need a framework are in modules of its name: `transformers`, `trl` and `vllm`.
"""

from pulse_rl.integrations._servers import EngineError
from pulse_rl.integrations.follower import Follower

__all__ = ["EngineError", "Follower"]
