"""A version's count of weights that are NaN or infinite, against PyTorch's."""

import numpy as np
import pytest
import torch

import pulse_rl
from golden.two_ranks import publish_from_two_ranks

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def count(state):
    return sum(int((~tensor.double().isfinite()).sum()) for tensor in state.values())


def random_bits(dtype, size, generator):
    bits = torch.randint(0, 256, (size * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    return bits.view(dtype)


@pytest.mark.parametrize("codec", ["context", "values", "dense"])
def test_the_count_follows_every_kind_of_change(stream, device, codec):
    generator = torch.Generator().manual_seed(0)
    state = {str(dtype): torch.ones(20_000).to(dtype) for dtype in FLOATS}
    state["integers"] = torch.full((100,), -1)
    with pulse_rl.Publisher(stream, codec=codec, dtype=None) as publisher:

        def publish():
            on_device = {name: tensor.to(device) for name, tensor in state.items()}
            info = publisher.publish(on_device).wait()
            assert (info.non_finite, info.has_diverged) == (count(state), count(state) > 0)
            return info.turned_non_finite

        assert publish() == 0
        for size in (600, 600, 20_000, 20_000):  # As lists of changes, and then rewritten.
            before = count(state)
            for dtype in FLOATS:
                state[str(dtype)][:size] = random_bits(dtype, size, generator)
            turned = publish()
            assert turned == count(state) if before == 0 else turned >= count(state) - before
        assert publish() == 0
        del state[str(torch.float16)]
        publish()
        state = {name: torch.ones(len(tensor)).to(tensor.dtype) for name, tensor in state.items()}
        assert publish() == 0


def test_masks_that_were_there_from_the_start_are_no_divergence(stream):
    state = {"mask": torch.full((5,), -torch.inf), "w": torch.ones(9)}
    for value in (1, 2, torch.nan, 3):
        state["w"][0] = value
        with pulse_rl.Publisher(stream, dtype=None) as publisher:
            publisher.publish(state)
    found = [(v.turned_non_finite, v.non_finite, v.has_diverged) for v in pulse_rl.log(stream)]
    assert found == [(0, 5, False), (0, 5, False), (1, 6, True), (0, 5, False)]


@pytest.mark.parametrize("dtype", [*FLOATS[:4], torch.float8_e5m2])
def test_a_nan_in_the_first_version_is_no_mask(stream, dtype):
    weights = torch.tensor([torch.inf, -torch.inf, torch.nan, 1])
    with pulse_rl.Publisher(stream, dtype=None) as publisher:
        for value in (torch.nan, torch.nan, 2):
            weights[2] = value
            publisher.publish({"w": weights.to(dtype)})
    found = [(v.turned_non_finite, v.non_finite, v.has_diverged) for v in pulse_rl.log(stream)]
    assert found == [(1, 3, True), (0, 3, True), (0, 2, False)]


def test_the_ranks_counts_add_up(stream):
    weights, versions = np.ones((2, 1000), np.float32), []
    for places, value in (((0, 0), 1), ((slice(None), 5), np.nan), ((1, 5), 0)):
        weights[places] = value
        versions.append({"w": ("F32", weights.shape, weights.tobytes())})
    publish_from_two_ranks(stream, None, versions, None, aliases={})
    found = [(version.turned_non_finite, version.non_finite) for version in pulse_rl.log(stream)]
    assert found == [(0, 0), (2, 2), (0, 1)]
