"""Small weights for the tests that need no PyTorch."""

import ml_dtypes
import numpy as np


def weights(step=0, size=40_000):
    """The same for the same step; each step moves about 1% of the BF16 values."""
    generator = np.random.default_rng(0)
    state = {
        "embed": generator.normal(0, 0.02, (size // 100, 100)).astype(ml_dtypes.bfloat16),
        "norm": np.ones(64, np.float32),
        "positions": np.arange(10),
    }
    bits = state["embed"].view(np.uint16).reshape(-1)
    for _ in range(step):
        bits[generator.choice(size, size // 100, replace=False)] += 1
    return state


def blank(state):
    return {name: np.zeros_like(array) for name, array in state.items()}


def raw(state):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in state.items()}
