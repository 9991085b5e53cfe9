"""GRPO's advantages and loss."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_rl._rl.settings import GrpoSettings

# Sums of the same rewards in another order can differ by this much.
_ROUNDING = 1e-9


class ResponseLosses(NamedTuple):
    """For each response, a mean over its tokens. A batch's loss is the mean of `loss`."""

    loss: Tensor
    kl: Tensor
    clipped: Tensor  # The share of tokens that the clip gives no gradient.


def advantages(rewards: Sequence[float]) -> list[float]:
    """Of one group: each reward's distance from the mean, in population deviations."""
    mean, deviation = statistics.fmean(rewards), statistics.pstdev(rewards)
    return [(reward - mean) / deviation if deviation > _ROUNDING else 0.0 for reward in rewards]


def response_losses(
    logprobs: Tensor,
    sampled_logprobs: Tensor,
    reference_logprobs: Tensor | None,
    advantage: Tensor,
    mask: Tensor,
    settings: GrpoSettings,
) -> ResponseLosses:
    """All are [responses, tokens], but `advantage`, which is [responses]."""

    def mean_over_tokens(values: Tensor) -> Tensor:
        return values.where(mask, 0).sum(-1) / mask.sum(-1)

    # Padding is masked before each exp, where an overflow would turn the gradient to NaN.
    log_ratio = (logprobs - sampled_logprobs).where(mask, 0)
    if settings.max_ratio is not None:  # The clip does not bound it under a negative advantage.
        log_ratio = log_ratio.clamp(max=math.log(settings.max_ratio))
    ratio = log_ratio.exp()
    gain = ratio * advantage.unsqueeze(1)
    clipped_gain = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantage.unsqueeze(
        1
    )
    loss = -mean_over_tokens(torch.minimum(gain, clipped_gain))
    kl = torch.zeros_like(loss)
    if reference_logprobs is not None:
        gap = (reference_logprobs - logprobs).where(mask, 0)
        # The ratio makes this an estimate under the policy, and not under the one that sampled.
        kl = mean_over_tokens(ratio * (gap.exp() - gap - 1))
    clipped = mean_over_tokens((clipped_gain < gain).float())
    return ResponseLosses(loss + settings.kl * kl, kl.detach(), clipped)
