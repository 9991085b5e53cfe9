"""The parts of the vLLM plugin that do not need vLLM."""

from contextlib import closing

import torch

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
