"""The vote that publishers, LoCo and `pulse-rl train` share, over a fake transport."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest

from pulse_rl import CorruptError, InvalidArgumentError, PulseError, UnavailableError
from pulse_rl._ranks.vote import CLOSE, Ballot, vote


def votes(*ranks, decide=None):
    """Each rank is a call and its work. Returns what each got or raised."""
    ballots, all_cast = {}, Barrier(len(ranks), timeout=60)

    def run(rank):
        def cast(ballot, tally):
            ballots[rank] = Ballot(*json.loads(json.dumps(ballot)))
            all_cast.wait()
            return tally(dict(sorted(ballots.items())))

        return vote(SimpleNamespace(rank=rank, cast=cast), *ranks[rank], decide)

    with ThreadPoolExecutor(len(ranks)) as pool:
        futures = [pool.submit(run, rank) for rank in range(len(ranks))]
    return [future.exception() or future.result() for future in futures]


def raising(error):
    def work(*_):
        raise error

    return work


def test_each_rank_gets_its_own_result_and_the_one_decision():
    results = votes(("add", lambda: 1), ("add", lambda: 2), decide=lambda n: sum(n.values()))
    assert results == [(1, 3), (2, 3)]


def test_a_result_is_not_sent_unless_it_is_decided_on():
    assert votes(("make", object), ("make", lambda: b"no JSON"))[1] == (b"no JSON", None)


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [(CorruptError("bad"), CorruptError, "bad"), (KeyError(7), PulseError, "KeyError: 7")],
)
def test_one_ranks_failure_is_raised_on_all(error, kind, text):
    class UnrelatedError(PulseError):
        """It inherits the general code, and must not be taken for it."""

    other, own = votes(("step", int), ("step", raising(error)))
    assert own is error
    assert (type(other), str(other)) == (kind, f"rank 1 failed: {text}")


def test_a_refusal_to_decide_is_raised_on_all():
    errors = votes(("step", int), ("step", int), decide=raising(CorruptError("they differ")))
    assert [(type(e), str(e)) for e in errors] == [(CorruptError, "they differ")] * 2


@pytest.mark.parametrize(
    ("call", "kind"), [("flush", InvalidArgumentError), (CLOSE, UnavailableError)]
)
def test_another_call_is_a_mistake_unless_that_rank_has_closed(call, kind):
    for error in votes(("step", int), ("step", int), (call, int)):
        assert type(error) is kind
        assert str(error).startswith(f"rank 0 came to step and rank 2 came to {call};")


def test_a_ranks_own_failure_outranks_the_loss_of_the_others():
    voters = SimpleNamespace(rank=0, cast=raising(UnavailableError("lost")))
    with pytest.raises(MemoryError):
        vote(voters, "step", raising(MemoryError()))
