"""How a rollout votes between the claimed model and a rival, and what the votes come to."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from pulse_rl._rl.proof import Errors, Passed
from pulse_rl._rl.rivals import may_vote, vote
from pulse_rl._rl.rounding import rounded, rounded_layers, running_rounded
from pulse_rl._rl.votes import LEAST_TOKENS, MOST_RIVAL_POINTS, Tally, Vote

from .tiny_policy import tiny_config

FOR, AGAINST, EQUAL = (Vote("r", 0, 0, side) for side in (1, -1, 0))


def errors(*each, tokens=50):
    return Errors(*(np.full(tokens, one, float) for one in each))


def votes_until_suspended(votes):
    tally = Tally()
    return next((n for n, one in enumerate(votes, 1) if tally.add({"v": [one]}, 1)), None)


def test_a_rival_must_be_nearer_by_a_margin():
    passed = Passed(np.full(50, -2.0), errors(1, 1, 0))
    assert vote("r", passed, errors(0.9, 0.995, 0)) == Vote("r", 1, -1, 0)
    assert vote("r", passed, errors(np.nan, np.inf, 1)) == Vote("r", -1, -1, -1)


def test_text_that_may_recur_has_no_say():
    assert not may_vote(Passed(np.full(1000, -0.01), errors(1, 1, 1, tokens=1000)))
    assert not may_vote(Passed(np.full(39, -2.0), errors(1, 1, 1, tokens=39)))
    assert may_vote(passed := Passed(np.full(40, -2.0), errors(1, 1, 1, tokens=40)))
    under_rival = errors(1.1, 1.1, 1.1, tokens=40)
    under_rival.proof[:8] = 0
    assert vote("r", passed, under_rival).proof == -1


def test_a_clean_past_earns_no_credit_and_rivals_are_counted_apart():
    assert votes_until_suspended([FOR, EQUAL] * 99) == 47
    assert votes_until_suspended([AGAINST] * 50 + [FOR] * 99) == 74
    assert votes_until_suspended([FOR, Vote("other", 0, 0, -1)] * 99) == 47
    assert votes_until_suspended([FOR, FOR, AGAINST] * 99) is None


def test_validators_that_must_agree_cannot_suspend_alone_and_others_add_up():
    tally = Tally()
    assert not tally.add({"liar": [FOR] * 99, "honest": [AGAINST]}, 2)
    assert not tally.add({"honest": [FOR] * 23}, 2)
    assert "nearer to r" in tally.add({"honest": [FOR]}, 2)
    assert Tally().add({"a": [FOR] * 12, "b": [FOR] * 12}, 1)


def test_a_worker_whose_votes_are_coin_tosses_lasts_a_million_tokens():
    """Solves for the mean time to the limit, with the steps that `Tally` really takes."""
    chances = np.zeros((MOST_RIVAL_POINTS, MOST_RIVAL_POINTS))
    for points in range(MOST_RIVAL_POINTS):
        for one in (FOR, AGAINST):
            tally = Tally({"all": {"r": {"draws": points}}})
            if not tally.add({"v": [one]}, 1):
                chances[points, tally.by_rival()["r"]] += 0.5
    votes = np.linalg.solve(np.eye(len(chances)) - chances, np.ones(len(chances)))[0]
    assert votes * LEAST_TOKENS / 3 > 1e6  # There are three checks.


def test_each_block_has_its_own_scale_even_if_it_is_short_or_zero():
    weight = torch.tensor([[127, 1.4, 0, 0, 0.3]])
    torch.testing.assert_close(rounded(weight, 2), torch.tensor([[127, 1, 0, 0, 0.3]]))
    assert rounded(weight, None).tolist() == [[127, 1, 0, 0, 0]]


@torch.no_grad()
def test_running_rounded_equals_rounded_weights_and_leaves_no_trace():
    model, tokens = AutoModelForCausalLM.from_config(tiny_config()), torch.tensor([[2, 3, 4]])
    before = model(tokens).logits
    with pytest.raises(KeyError), running_rounded(model, 32):
        during = model(tokens).logits
        raise KeyError
    assert torch.equal(model(tokens).logits, before) and not torch.equal(during, before)
    for layer in rounded_layers(model):
        layer.weight.copy_(rounded(layer.weight, 32))
    assert torch.equal(model(tokens).logits, during)
