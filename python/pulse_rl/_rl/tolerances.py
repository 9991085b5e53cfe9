"""How far a rollout may stray from a validator's own pass. Nothing here imports PyTorch."""

from dataclasses import dataclass

from pulse_rl._rl.settings import Settings, setting


@dataclass(frozen=True)
class Tolerances(Settings):
    """In a response of n tokens, the errors of any m in a row may sum to
    `drift * m + burst * (1 + ln n)`.

    Honest drift has rare spikes, and a longer response meets larger ones. A limit on the mean alone
    would let a long response hide a forged passage.
    """

    proof_drift: float = setting(0.3, "the proof's distance a token, in steps", at_least=0)
    proof_burst: float = setting(0.7, "and the allowance for its spikes", at_least=0)
    logprobs_drift: float = setting(0.1, "a log-probability's error, in nats", at_least=0)
    logprobs_burst: float = setting(0.35, "and the allowance for its spikes", at_least=0)
    draws_drift: float = setting(0.02, "by how much a token loses its draw, in nats", at_least=0)
    draws_burst: float = setting(0.25, "and the allowance for its spikes", at_least=0)
