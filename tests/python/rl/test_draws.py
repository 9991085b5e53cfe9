import numpy as np
import pytest
import torch

from pulse_rl._draws import misses, pick, races, rollout_seed


def seeds(count):
    return [rollout_seed(b"group", index) for index in range(count)]


def peaked(rows, vocabulary):
    logits = torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0))
    return (3 * logits).softmax(-1)


def picks(probabilities, seed):
    return torch.cat([pick(row[None], [0], [seed], i) for i, row in enumerate(probabilities)])


@pytest.mark.parametrize("vocabulary", [6, 64, 65, 4097])
def test_tokens_come_as_often_as_their_probability(vocabulary):
    ids = [0, 1, vocabulary // 2, vocabulary - 2, vocabulary - 1]
    shares = torch.tensor([0.4, 0.02, 0.18, 0.1, 0.3])
    probabilities = torch.zeros(1, vocabulary)
    probabilities[0, ids] = shares
    counts = pick(probabilities, [0] * 4000, seeds(4000), 0).bincount()[ids]
    assert counts.sum() == 4000
    assert ((counts - 4000 * shares) ** 2 / (4000 * shares)).sum() < 18.5  # Chi-squared, p = 0.001.


def test_picks_are_the_same_on_every_machine():
    even = torch.full((3, 5000), 1 / 5000)
    assert picks(even, rollout_seed(b"group", 2)).tolist() == [1715, 4197, 3363]


def test_each_seed_picks_from_its_own_row():
    assert pick(torch.eye(100), [99, 3, 3, 64], seeds(4), 0).tolist() == [99, 3, 3, 64]


@pytest.mark.parametrize("vocabulary", [6, 65, 4097])
def test_only_the_picked_token_has_no_miss(vocabulary):
    probabilities = peaked(40, vocabulary)
    tokens = picks(probabilities, b"seed")
    assert not misses(races(probabilities, tokens).numpy(), tokens.tolist(), b"seed").any()
    others = (tokens + 1) % vocabulary
    assert misses(races(probabilities, others).numpy(), others.tolist(), b"seed").all()


def test_room_for_drift_admits_few_other_tokens():
    probabilities = peaked(20, 5000)
    admitted = 0
    for row, seed in zip(probabilities, seeds(20), strict=True):
        near = row.topk(200).indices
        paths = races(row.expand(200, -1), near).numpy()
        found = [
            misses(path[None], [token], seed)
            for path, token in zip(paths, near.tolist(), strict=True)
        ]
        admitted += (np.concatenate(found) < 0.5).sum()
    assert 10 < admitted < 60


def test_an_impossible_token_misses_by_a_finite_amount():
    paths = races(torch.eye(100)[:1], torch.tensor([70])).numpy()
    assert 50 < misses(paths, [70], b"seed")[0] < np.inf
