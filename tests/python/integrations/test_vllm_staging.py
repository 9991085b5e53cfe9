"""The parts of the vLLM plugin that do not need vLLM."""

from contextlib import closing

import pytest
import torch

from pulse_rl.integrations.vllm._checksum import checksum
from pulse_rl.integrations.vllm._staging import Stager

from .policy import same_bits


def test_only_what_vllms_patches_can_hold_is_staged_as_sparse(policy):
    weights = policy.weights = {
        "large": torch.ones(9000, 4096, dtype=torch.bfloat16),
        "nan": torch.ones(1 << 16, dtype=torch.bfloat16),
        "table": torch.arange(1 << 16),
        "still": torch.ones(8),
    }
    with closing(Stager({"stream": policy.stream})) as stager:
        first = stager.start(policy.publish()).result()
        assert first.changes == dict.fromkeys(weights)
        first.update.commit()
        weights["large"][0, 1], weights["large"][-1, -1] = -0.0, torch.inf
        weights["nan"][3], weights["table"][5] = torch.nan, -1
        changes = stager.start(policy.publish()).result().changes
    large = changes.pop("large")
    assert changes == {"nan": None, "table": None}
    patched = policy.versions[0]["large"]
    patched.view(-1)[large.indices] = large.values
    assert len(large.indices) == 2
    assert same_bits({"large": patched}, {"large": weights["large"]})


@pytest.mark.parametrize("size", [1, 3, 2036, 2037, 100_001])
def test_the_checksum_sees_one_bit_anywhere(size):
    unaligned = torch.randn(size + 1).bfloat16()[1:]
    before = checksum([unaligned])
    assert before == checksum([unaligned.clone()])
    for position in {0, size // 2, size - 1}:
        changed = unaligned.clone()
        changed.view(torch.int16)[position] ^= 1
        assert checksum([changed]) != before


def test_the_checksum_sees_weights_that_changed_places():
    matrix, scalar, empty = torch.randn(256, 128).bfloat16(), torch.tensor(2.0), torch.empty(0, 3)
    arrangements = [matrix, matrix.flip(0), matrix.t(), matrix.roll(128, 0)]
    assert len({checksum([each, scalar, empty]) for each in arrangements}) == len(arrangements)
