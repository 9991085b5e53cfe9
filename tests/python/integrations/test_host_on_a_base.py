"""An engine whose host's service starts from the stream's base, which it finds in a parent."""

import pytest

import pulse_rl

from .policy import save_checkpoint
from .test_in_place import ToyPolicy
from .toy_engine import ToyServer, toy_weights


@pytest.mark.parametrize("codec", ["context", "values"])
def test_a_server_starts_on_a_fork_and_is_then_patched(tmp_path, codec):
    with ToyPolicy(tmp_path / "parent") as parent:
        parent.weights["mtp.head"] = parent.weights["q"].clone()
        parent.step()
    with ToyPolicy(tmp_path / "fork", base=tmp_path / "parent", codec=codec) as policy:
        policy.weights = parent.weights
        with ToyServer(policy.stream) as server:
            first = policy.step()
            assert all(load["reloaded"] for load in server.update(first))
            assert server.holds(policy.weights)
            assert not any(load["reloaded"] for load in server.update(policy.step()))
            assert server.holds(policy.weights)
    assert pulse_rl.log(tmp_path / "fork")[0].on_base


def test_a_seed_is_used_though_the_host_has_a_service_without_one(tmp_path, stream):
    base = save_checkpoint(tmp_path / "base", toy_weights())
    with ToyPolicy(stream, base=base) as policy, ToyServer(stream) as without_seed:
        first = policy.step()
        with pytest.raises(pulse_rl.PulseError, match="base"):
            without_seed.update(first)
        with ToyServer(stream, seed=str(base)) as server:
            server.update(first)
            assert server.holds(policy.weights)
