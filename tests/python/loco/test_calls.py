"""One replica, with no process group."""

import copy

import pytest
import torch

import pulse_rl
from pulse_rl import CorruptError, InvalidArgumentError, UnsupportedError, WrongBaseError

from .training import Replica, new_model, new_optimizer


def test_steps_count_only_inside_the_block(caplog):
    replica = Replica(0)
    assert "only one replica" in caplog.text
    loco = replica.loco
    replica.train(range(4))
    assert (loco.rounds, loco.local_steps, loco.last_round) == (0, 0, None)
    with loco:
        replica.train(range(4))
        assert (loco.rounds, loco.local_steps) == (1, 1)
        loco.sync()
        loco.sync()
        assert (loco.rounds, loco.local_steps) == (2, 0)
    replica.train(range(4))
    assert (loco.rounds, loco.local_steps, loco.last_round.round) == (3, 0, 3)  # With the flush.


@pytest.mark.parametrize("mode", ["tuned", "paper"])
def test_leaving_the_block_gives_a_short_run_its_whole_move(mode):
    def move(mode):
        replica = Replica(0, mode=mode, sync_every=8)
        with replica.loco:
            replica.train(range(5))
        return (replica.model[1].weight - new_model()[1].weight).detach()

    assert (move(mode) - move("dense")).norm() < 0.2 * move("dense").norm()


def test_dense_mode_is_pytorchs_nesterov_step():
    model = torch.nn.ParameterList([torch.zeros(50)])
    inner = torch.optim.SGD(model.parameters(), lr=1)
    theta = torch.zeros(50)
    outer = torch.optim.SGD([theta], lr=0.7, momentum=0.9, nesterov=True)
    with pulse_rl.LoCo(model, inner, sync_every=1, mode="dense"):
        for _ in range(5):
            model[0].grad = theta.grad = torch.randn(50)
            inner.step()
            outer.step()
            torch.testing.assert_close(model[0].detach(), theta, rtol=0, atol=1e-4)


@pytest.mark.parametrize("options", [{"floor": 2}, {"gain": 7, "value_bits": 4, "floor": 0}])
def test_sent_plus_kept_is_the_move(options):
    replica = Replica(0, sync_every=100, **options)
    start = replica.model[0].weight.detach().clone()
    with replica.unflushed():
        replica.train(range(8))
        move = start - replica.model[0].weight.detach()
        replica.loco.sync()
    state = replica.loco.state_dict()
    sent, kept = state["momentum"]["0.weight"], state["error"]["0.weight"]
    assert torch.equal(sent.double() + kept.double(), move.double())
    assert 0 < sent.count_nonzero() < kept.count_nonzero()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "fast"}, "not 'fast'"),
        ({"mode": "paper", "gain": 7}, "fixes gain"),
        ({"sync_every": 0}, "sync_every must be"),
        ({"sync_every": 2.5}, "sync_every must be"),
        ({"value_bits": 25}, "value_bits must be"),
        ({"gain": "7"}, "gain must be a number"),
        ({"floor": float("nan")}, "floor must be"),
        ({"outer_momentum": 1}, "outer_momentum must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"quorum": 2}, "give store too"),
        ({"store": "s", "key": "k"}, "a store needs key"),
        ({"mode": "unbiased", "gain": 7}, "fixes gain"),
        ({"group": [0, 1]}, "group must be"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        Replica(0, **options)


def test_unfit_models_are_refused():
    with pytest.raises(UnsupportedError, match="is F16"):
        Replica(0, new_model(torch.float16))
    with pytest.raises(InvalidArgumentError, match="did not find in the model"):
        pulse_rl.LoCo(new_model(), new_optimizer(new_model()))
    memory = torch.zeros(10)
    with pytest.raises(UnsupportedError, match="overlap"):
        Replica(0, torch.nn.ParameterList([memory[:6], memory[4:]]))


def test_a_parameter_that_is_thawed_later_is_an_error():
    replica = Replica(0)
    with replica.unflushed(), pytest.raises(InvalidArgumentError, match="bias' was frozen"):
        replica.model[2].bias.requires_grad_()
        replica.train(range(3))


def test_a_forgotten_process_group_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InvalidArgumentError, match="init_process_group"):
        Replica(0)


def test_calls_in_the_wrong_place_are_refused():
    loco = Replica(0).loco
    with pytest.raises(InvalidArgumentError, match="only inside"):
        loco.sync()
    with loco:
        with pytest.raises(InvalidArgumentError, match="already been entered"):
            loco.__enter__()
        with pytest.raises(InvalidArgumentError, match="before entering"):
            loco.load_state_dict(loco.state_dict())


@pytest.mark.parametrize(
    ("spoil", "kind", "words"),
    [
        (lambda state: state.clear(), InvalidArgumentError, "not what LoCo.state_dict"),
        (lambda state: state.update(format=3), UnsupportedError, "upgrade"),
        (lambda state: state.pop("rounds"), CorruptError, "no valid 'rounds'"),
        (lambda state: state["momentum"].pop("1.bias"), InvalidArgumentError, "another model"),
        (lambda state: state["error"]["1.bias"].add_(1), CorruptError, "error fails its digest"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(spoil, kind, words):
    state = copy.deepcopy(Replica(0).run(range(6)).loco.state_dict())
    spoil(state)
    replica = Replica(0).run(range(3))
    before = replica.digests()
    with pytest.raises(kind, match=words):
        replica.loco.load_state_dict(state)
    assert (replica.digests(), replica.loco.rounds) == (before, 1)


def test_weights_loaded_behind_locos_back_are_refused():
    other = Replica(0, mode="dense").run(range(3)).model.state_dict()
    inside = Replica(0)
    with inside.loco, pytest.raises(WrongBaseError, match="not as LoCo last saw it"):
        inside.model.load_state_dict(other)
        inside.train([0])
    between = Replica(0).run(range(4))
    between.model.load_state_dict(other)
    with pytest.raises(WrongBaseError, match="not as LoCo last saw it"):
        between.run([])


def test_a_subclass_that_calls_super_takes_one_step():
    class Subclass(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    model = new_model()
    new_optimizer(model)  # PyTorch hooks a class when the first of its kind is made.
    optimizer = Subclass(model.parameters())
    with pulse_rl.LoCo(model, optimizer, sync_every=4) as loco:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(5):
            optimizer.step()
        assert (loco.rounds, loco.local_steps) == (1, 1)


def test_a_state_without_its_model_is_refused():
    replica = Replica(0)
    replica.loco.load_state_dict(Replica(0).run(range(4)).loco.state_dict())
    with pytest.raises(WrongBaseError, match="restore the weights"):
        replica.run([])
