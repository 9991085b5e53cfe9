"""Fits tolerances to the errors of rollouts that are known to be honest."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from pulse_rl._rl.pooling import BLOCK_TOKENS, Drift
from pulse_rl._rl.proof import Errors, burst_needed, drift_of
from pulse_rl._rl.tolerances import MEASURES, Tolerances, magnification

Groups: TypeAlias = Sequence[Sequence[Errors]]

_DRIFT_MARGIN = 1.5
_BURST_MARGIN = 2.0
_POOLED_DEVIATIONS = 3.0
_POOLED_MARGIN = 1.05
# Machines that agree to the last bit today may not after an upgrade.
_LEAST_POOLED_SHARE_OF_DEFAULT = 0.01


def fit_tolerances(workers: Sequence[Groups], temperature: float) -> Tolerances:
    """Each tolerance is what the worst of these workers needs. Each needs two blocks or more.

    The limits on one rollout are only ever raised: a run meets far rarer spikes than a sample does,
    and each would count as a failure. The pooled limits bear a rare high block.
    """
    fitted = {}
    for check in MEASURES:
        gain = magnification(check, temperature)
        needs = [_needs(groups, check) for groups in workers]
        for kind in needs[0]:
            share = _LEAST_POOLED_SHARE_OF_DEFAULT if kind == "pooled" else 1
            least = share * Tolerances().at(1, check, kind)
            most = max(need[kind] for need in needs) / gain
            fitted[f"{check}_{kind}"] = float(f"{max(most, least):.3g}")
    return Tolerances(**fitted)


def blocks_of(groups: Iterable[Sequence[Errors]]) -> Iterator[Drift]:
    block = Drift()
    for group in groups:
        block += drift_of(group)
        if block.tokens >= BLOCK_TOKENS:
            yield block
            block = Drift()


def _needs(groups: Groups, check: str) -> dict[str, float]:
    rollouts = [getattr(errors, check) for group in groups for errors in group]
    tokens = np.concatenate(rollouts)
    drift = _DRIFT_MARGIN * float(np.sqrt(np.mean(tokens**2)))
    burst = _BURST_MARGIN * max(burst_needed(one, drift) for one in rollouts)
    blocks = [block.root_mean_square(check) for block in blocks_of(groups)]
    spread = statistics.fmean(blocks) + _POOLED_DEVIATIONS * statistics.stdev(blocks)
    return {"drift": drift, "burst": burst, "pooled": _POOLED_MARGIN * spread}
