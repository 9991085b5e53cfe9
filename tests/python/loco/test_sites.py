"""LoCo through a store. tests/cpp/loco has the protocol's faults, and its simulation."""

import logging
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from stores.samples import MemoryStore
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch_processes import run_ranks

import pulse_rl
import stand_in

from .sites import Sites, on_threads
from .training import SYNC_EVERY, Replica, digest, failure_of, new_model, reference, trained

STEPS = range(3 * SYNC_EVERY)


@pytest.fixture
def sites(tmp_path):
    return Sites(tmp_path)


def two(sites, **options):
    return [sites.new(number, quorum=2, **options) for number in range(2)]


def shared(replica):
    found = replica.digests()
    return {part: found[part] for part in ("weights", "theta", "momentum")}


@pytest.mark.parametrize("mode", ["dense", "paper"])
def test_two_sites_match_plain_pytorch(sites, mode):
    replicas = two(sites, mode=mode)
    found = on_threads(2, lambda number: replicas[number].run(STEPS).digests())
    assert found == reference(2, 3, gated=mode == "paper")


def test_a_site_joins_with_other_weights_and_reaches_the_shared_ones(sites, caplog):
    first, second = sites.train_together(two(sites), STEPS)
    assert shared(first) == shared(second)
    assert (
        first.loco.last_round.digest == digest(trained(first.model)) != digest(trained(new_model()))
    )
    other = new_model()
    other[1].bias.detach().zero_()
    assert shared(sites.new(2, other).run([])) == shared(first)
    assert "did not begin with this site's weights" in caplog.text


def test_sites_meet_in_s3(sites, faulty_s3):
    sites.store, _ = faulty_s3
    first, second = sites.train_together(two(sites), STEPS)
    assert shared(first) == shared(second) == shared(sites.new(2).run([]))


def test_sites_meet_in_a_store_of_the_users_own(sites):
    sites.store = MemoryStore()
    first, second = sites.train_together(two(sites), STEPS)
    assert shared(first) == shared(second) == shared(sites.new(2).run([]))


def test_a_site_whose_messages_all_come_late_says_so(sites, caplog):
    class SlowLink(MemoryStore):
        """Another site ends the round during each upload."""

        is_slow = False

        def put(self, key, body):
            if self.is_slow and "/moves/" in key:
                self.is_slow = False
                quick.train(STEPS[:SYNC_EVERY])
                self.is_slow = True
            super().put(key, body)

    sites.store = SlowLink()
    quick, slow = (sites.new(number, deadline=0.01) for number in range(2))
    with quick.unflushed(), slow.loco:
        sites.store.is_slow = True
        slow.train(STEPS)
    assert "last 4 messages came too late" in caplog.text
    assert "last move is not in the shared weights" in caplog.text
    assert shared(slow) == shared(quick)


def test_the_others_go_on_without_a_site_that_died(sites):
    replicas = [sites.new(number, quorum=2, deadline=0.5) for number in range(3)]
    on_threads(3, lambda number: replicas[number].run(STEPS[:SYNC_EVERY]))
    first, second = sites.train_together(replicas[:2], STEPS)
    assert first.loco.rounds > 4
    assert shared(replicas[2].run([])) == shared(max(first, second, key=lambda r: r.loco.rounds))


def test_a_nan_costs_its_site_one_round_and_its_optimizer_state(sites, caplog):
    replicas = two(sites)

    def train(number):
        replica, merged = replicas[number], []
        with replica.loco:
            for first in STEPS[::SYNC_EVERY]:
                if (number, first) == (1, SYNC_EVERY):
                    replica.optimizer.state[replica.model[1].bias]["exp_avg"].fill_(torch.nan)
                replica.train(range(first, first + SYNC_EVERY))
                merged.append(replica.loco.last_round.merged)
        return merged

    assert on_threads(2, train) == [[True] * 3, [True, False, True]]
    assert "holds a NaN" in caplog.text
    assert shared(replicas[0]) == shared(replicas[1])
    assert all(weight.isfinite().all() for weight in replicas[0].model.parameters())


def test_a_site_that_always_diverges_stops(sites):
    replica = sites.new(0, sync_every=1)
    replica.optimizer.param_groups[0]["lr"] = torch.inf
    with pytest.raises(pulse_rl.InvalidArgumentError, match="diverged in 5 rounds in a row"):
        replica.run(STEPS)
    assert digest(trained(replica.model)) == digest(trained(new_model()))


def test_sites_with_the_same_data_are_warned(sites, caplog):
    replicas = two(sites)
    replicas[1].index = 0
    sites.train_together(replicas, STEPS[:SYNC_EVERY])
    assert "took exactly this site's steps" in caplog.text


def test_with_overlap_a_site_trains_on_before_the_others_have_sent(sites):
    replicas, has_gone_on = two(sites, overlap=2), threading.Event()

    def train(number):
        replica, at_rounds = replicas[number], []
        with replica.loco:
            if number == 1:
                assert has_gone_on.wait(60)
            for step in STEPS:
                replica.train([step])
                if step == SYNC_EVERY:
                    has_gone_on.set()
                if replica.loco.local_steps == 0:
                    at_rounds.append(digest(trained(replica.model)))
        return [*at_rounds, digest(trained(replica.model))]

    first, second = on_threads(2, train)
    assert first == second
    assert len(set(first)) == 4


@pytest.mark.parametrize(
    ("options", "stop"), [({"mode": "tuned"}, 4), ({"overlap": 2}, 3), ({"overlap": 2}, 4)]
)
def test_a_resumed_site_is_the_unbroken_one(sites, options, stop):
    (unbroken,) = sites.train_together([sites.new(0, **options)], STEPS)
    shutil.rmtree(sites.store)
    saved = sites.new(0, **options).run(STEPS[:stop]).save()
    resumed = sites.new(0, **options).load(saved)
    # A result that is already there is applied on entering, and so a step or two sooner.
    for early in sites.store.glob("shard-0/results/*1-0.json") if "overlap" in options else ():
        early.unlink()
    sites.train_together([resumed], STEPS[stop:])
    assert resumed.digests() == unbroken.digests()


def test_a_state_from_a_process_group_begins_a_run(sites):
    before = Replica(0).run(range(4))
    site = sites.new(0, mode="tuned").load(before.save()).run([])
    assert site.digests() == before.digests()
    assert shared(sites.new(1, mode="tuned").run([]))["momentum"] == shared(before)["momentum"]


def test_a_wrong_site_is_refused(sites, tmp_path):
    with sites.new(0).loco:
        pass
    frozen = new_model()
    frozen[2].bias.add_(1)
    (tmp_path / "empty").mkdir()
    for words, number, options in (
        ("differ in outer_lr", 1, {"outer_lr": 1}),
        ("values of frozen weights", 1, {"model": frozen}),
        ("not from a trusted site", 1, {"trust": f"{sites.keys[1]}.pub"}),
        ("holds no .pub file", 1, {"trust": tmp_path / "empty"}),
        ("only 3 site(s) are trusted", 1, {"quorum": 4}),
        ("a round has only 3 steps", 1, {"overlap": 4}),
        ("deadline must be", 1, {"deadline": float("nan")}),
        ("location is empty", 1, {"store": ""}),
    ):
        assert words in failure_of(lambda: sites.new(number, **options).run([]))  # noqa: B023


def test_on_a_gpu_little_but_messages_crosses_the_bus(sites, tmp_path):
    def second_round(**options):
        torch.manual_seed(0)
        model = torch.nn.Linear(300, 1000, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
        with pulse_rl.LoCo(model, optimizer, sync_every=1, **sites.options(0) | options) as loco:
            for _ in range(2):
                model.weight.grad = torch.randn(1000, 300)
                before = stand_in.counters().bus_bytes
                optimizer.step()
            return loco.last_round, stand_in.counters().bus_bytes - before

    on_host, _ = second_round()
    with stand_in.as_cuda():
        done, bus_bytes = second_round(store=tmp_path / "other", state_on_gpu=True)
    assert (done.digest, done.message_bytes) == (on_host.digest, on_host.message_bytes)
    # As the closer, it passes its message down once and up twice, and the mean likewise.
    assert done.message_bytes < bus_bytes < 8 * done.message_bytes < done.dense_bytes / 7


def test_a_gpu_with_little_memory_or_a_wrong_kernel_leaves_the_work_to_the_host(caplog):
    expected = Replica(0).run(STEPS).digests()
    caplog.set_level(logging.WARNING)
    with stand_in.as_cuda():
        keeps_the_gpu_open = Replica(0)
        stand_in.limit_memory(400_000)
        assert Replica(0).run(STEPS).digests() == expected
        assert "over a quarter of the free memory" in caplog.text
        stand_in.mend()
        stand_in.break_kernel("loco_read")
        assert Replica(0).run(STEPS).digests() == expected
        assert "cannot keep its state on the GPU" in failure_of(
            lambda: Replica(0, state_on_gpu=True)
        )
        del keeps_the_gpu_open


def run_sites_of_two_ranks(rank, sites):
    """Both ranks of a site see the same data, so its gradient is that of a single rank."""
    torch.set_num_threads(1)
    number = rank // 2
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][number]
    mesh = DeviceMesh.from_group(group, "cpu")

    def contiguous_model():
        model = new_model()
        model[1].weight.data = model[1].weight.data.contiguous()
        return model

    def make(name, model, **options):
        options = {"store": Path(sites.folder, name), "group": group, "quorum": 2} | options
        return sites.new(number, model, **options)

    def whole(replica):
        parts = trained(replica.model).items()
        return digest({n: p.full_tensor() if hasattr(p, "full_tensor") else p for n, p in parts})

    def sharded(ignored=False):
        model = contiguous_model()
        return fully_shard(model, mesh=mesh, ignored_params={model[1].bias} if ignored else None)

    found = {"reference": reference(2, 3, False, contiguous_model())[0]["weights"]}
    found["copies"] = whole(make("copies", contiguous_model(), mode="dense").run(STEPS))
    found["sharded"] = whole(make("sharded", sharded(), mode="dense").run(STEPS))
    stopped = make("mixed", sharded(ignored=True), overlap=1).run(STEPS[:4])
    resumed = make("mixed", sharded(ignored=True), overlap=1).load(stopped.save())
    with resumed.loco:
        resumed.train(STEPS[4:])
    found["mixed"] = whole(resumed)
    found["layout"] = failure_of(lambda: make("sharded", contiguous_model(), mode="dense").run([]))
    apart = make("apart", new_model())
    apart.index = rank
    found["apart"] = failure_of(lambda: apart.run(STEPS))
    found["keys"] = failure_of(lambda: sites.new(number))
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    if not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this PyTorch cannot train with FSDP2 on a CPU")
    sites = Sites(tmp_path_factory.mktemp("sites"))
    return sites, run_ranks(4, run_sites_of_two_ranks, sites)


def test_a_site_of_several_ranks_sends_each_weight_once(ranks):
    sites, found_by_rank = ranks
    for found in found_by_rank:
        assert found["copies"] == found["sharded"] == found["reference"]
        assert found["mixed"] == found_by_rank[0]["mixed"]
    shards = [len(list((sites.folder / name).iterdir())) for name in ("copies", "sharded")]
    assert shards == [1, 2]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("layout", "differ in the number of shards"),
        ("apart", "ranks took different steps"),
        ("keys", "differ in their settings: key is"),
    ],
)
def test_ranks_that_are_not_one_site_are_refused(ranks, case, words):
    assert all(words in found[case] for found in ranks[1])
