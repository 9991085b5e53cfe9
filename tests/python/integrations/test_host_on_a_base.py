"""An engine whose host's service starts from the stream's base, which it finds in a parent."""

import pytest

import pulse_rl

from .test_in_place import ToyPolicy
from .toy_engine import ToyServer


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
