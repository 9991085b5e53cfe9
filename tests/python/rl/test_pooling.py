"""The points that pooled errors earn, and how seldom honest ones reach the limit."""

import numpy as np

from pulse_rl._rl.pooling import BLOCK_TOKENS, MOST_POINTS, Drift, Evidence
from pulse_rl._rl.tolerances import Tolerances

LIMITS = Tolerances(draws_pooled=0.1)


def group(error, tokens=BLOCK_TOKENS):
    return Drift(tokens, draws=tokens * error**2)


def groups_until_suspended(groups, temperature=1):
    evidence = Evidence()
    reasons = (evidence.add(one, LIMITS, temperature) for one in groups)
    return next((count for count, why in enumerate(reasons, 1) if why), None)


def test_small_groups_are_gathered_and_a_clean_past_earns_no_credit():
    assert groups_until_suspended([group(0.11)] * 99) == 10
    assert groups_until_suspended([group(0.11, BLOCK_TOKENS // 4)] * 99) == 40
    assert groups_until_suspended([group(0)] * 50 + [group(0.11)] * 99) == 60
    assert groups_until_suspended([group(0.11), group(0), group(0)] * 99) == 82
    assert groups_until_suspended([group(0.09)] * 99) is None
    assert groups_until_suspended([group(0.11)] * 99, temperature=0.5) is None


def test_with_a_tenth_of_its_blocks_high_a_worker_lasts_a_million_blocks():
    """Solves for the mean time to the limit, with the steps that `Evidence` really takes."""
    chances = np.zeros((MOST_POINTS, MOST_POINTS))
    for points in range(MOST_POINTS):
        for error, chance in ((1, 0.1), (0, 0.9)):
            evidence = Evidence(points={"draws": points})
            if not evidence.add(group(error), LIMITS, 1):
                chances[points, evidence.points["draws"]] += chance
    blocks = np.linalg.solve(np.eye(MOST_POINTS) - chances, np.ones(MOST_POINTS))[0]
    assert blocks / 3 > 1e6  # There are three checks.
