"""How far a rollout may stray from a validator's own pass. Nothing here imports PyTorch."""

from dataclasses import dataclass

from pulse_rl._rl.settings import Settings, setting

MEASURES = ("proof", "logprobs", "draws")  # The checks that measure an error for each token.


@dataclass(frozen=True)
class Tolerances(Settings):
    """In a response of n tokens, the errors of any m in a row may sum to
    `drift * m + burst * (1 + ln n)`.

    Honest drift has rare spikes, and a longer response meets larger ones. A limit on the mean alone
    would let a long response hide a forged passage. The `pooled` limits are for `pooling`.
    """

    proof_drift: float = setting(0.3, "the proof's distance a token, in steps", at_least=0)
    proof_burst: float = setting(0.7, "and the allowance for its spikes", at_least=0)
    logprobs_drift: float = setting(0.1, "a log-probability's error, in nats", at_least=0)
    logprobs_burst: float = setting(0.35, "and the allowance for its spikes", at_least=0)
    draws_drift: float = setting(0.02, "by how much a token loses its draw, in nats", at_least=0)
    draws_burst: float = setting(0.25, "and the allowance for its spikes", at_least=0)
    proof_pooled: float = setting(0.3, "the root mean square of a block's errors", at_least=0)
    logprobs_pooled: float = setting(0.12, "the same", at_least=0)
    draws_pooled: float = setting(0.03, "the same", at_least=0)

    def at(self, temperature: float, check: str, kind: str) -> float:
        return float(getattr(self, f"{check}_{kind}")) * magnification(check, temperature)


def magnification(check: str, temperature: float) -> float:
    """A low temperature magnifies drift in the logits."""
    return 1.0 if check == "proof" else max(1 / temperature, 1)
