"""Real gloo groups. Each fixture runs many cases in one set of processes."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_processes import run_ranks

import pulse_rl
import stand_in

from .training import SYNC_EVERY, Replica, digest, new_model, reference, trained

ROUNDS = 5
STEPS = range(ROUNDS * SYNC_EVERY)
MODES = ["tuned", "paper", "dense"]


def resumed(make, stop):
    return make().load(make().run(STEPS[:stop]).save()).run(STEPS[stop:]).digests()


def run_cases(rank):
    torch.set_num_threads(1)
    found = {}
    for mode in MODES:
        replica = Replica(rank, mode=mode, threads=1 + rank).run(STEPS)
        found[mode], found[mode, "round"] = replica.digests(), replica.loco.last_round
    found["bf16"] = Replica(rank, new_model(torch.bfloat16), mode="paper").run(STEPS).digests()
    found["resumed"] = [resumed(lambda: Replica(rank), stop) for stop in (0, 12, 13)]
    found["two blocks"] = Replica(rank).run(STEPS[:4]).run(STEPS[4:]).digests()
    found["unbiased"] = Replica(rank, mode="unbiased").run(STEPS).digests()
    with stand_in.another_device():
        found["staged"] = Replica(rank).run(STEPS).digests()
    # Only one replica's arithmetic is on the GPU.
    with stand_in.as_cuda() if rank == 0 else nullcontext():
        found["gpu"] = Replica(rank, state_on_gpu=rank == 0).run(STEPS).digests()
    if rank == 0:
        found["reference"] = {
            "paper": reference(dist.get_world_size(), ROUNDS, gated=True),
            "dense": reference(dist.get_world_size(), ROUNDS, gated=False),
            "bf16": reference(dist.get_world_size(), ROUNDS, True, new_model(torch.bfloat16)),
        }
    return found


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request):
    return run_ranks(request.param, run_cases)


@pytest.mark.parametrize("case", ["paper", "dense", "bf16"])
def test_every_bit_matches_plain_pytorch(ranks, case):
    assert [found[case] for found in ranks] == ranks[0]["reference"][case]


@pytest.mark.parametrize("mode", MODES)
def test_replicas_end_identical_and_keep_their_own_errors(ranks, mode):
    ends = {found[mode][part] for found in ranks for part in ("weights", "theta")}
    assert ends == {found[mode, "round"].digest for found in ranks}
    assert len(ends) == 1
    assert ends != {digest(trained(new_model()))}
    assert len({found[mode]["error"] for found in ranks}) == (1 if mode == "dense" else len(ranks))


def test_a_round_reports_its_traffic(ranks):
    for found in ranks:
        tuned, paper, dense = (found[mode, "round"] for mode in MODES)
        assert tuned.round == ROUNDS
        assert 0 < paper.share_sent < dense.share_sent == 1
        assert tuned.message_bytes < paper.message_bytes < dense.dense_bytes < dense.message_bytes
        assert 0 < tuned.sent_bytes / (len(ranks) - 1) - tuned.message_bytes < 500
    rounds = [found["tuned", "round"] for found in ranks]
    assert sum(r.sent_bytes for r in rounds) == sum(r.received_bytes for r in rounds)


def test_a_resumed_run_is_the_unbroken_one(ranks):
    for found in ranks:
        assert found["resumed"] == [found["tuned"]] * 3
        assert found["two blocks"] == found["tuned"]


def test_weights_that_cross_the_staging_buffer_end_the_same(ranks):
    assert [found["staged"] for found in ranks] == [found["tuned"] for found in ranks]


def test_a_replica_on_a_gpu_gets_the_hosts_bits(ranks):
    assert [found["gpu"] for found in ranks] == [found["tuned"] for found in ranks]


def test_the_unbiased_mode_keeps_nothing_back(ranks):
    for found in ranks:
        assert found["unbiased"]["weights"] == ranks[0]["unbiased"]["theta"]
        assert found["unbiased"]["error"] == found["dense"]["error"]


def contiguous_model():
    model = new_model()
    model[1].weight.data = model[1].weight.data.contiguous()
    return model


def run_sharded_cases(rank):
    """Both shards of a replica see the same data, so its gradient is that of an unsharded one."""
    torch.set_num_threads(1)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))

    def make(**options):
        model = contiguous_model()
        fully_shard(model[1], mesh=mesh["shard"])
        return Replica(rank // 2, fully_shard(model, mesh=mesh["shard"]), **options)

    def whole(replica):
        return digest({name: p.full_tensor() for name, p in trained(replica.model).items()})

    def poisoned(**options):
        replica = make(**options)
        with replica.unflushed():
            replica.train(STEPS[:1])
            if rank == 3:
                replica.model[1].bias.detach().to_local()[0] = torch.nan
            replica.loco.sync()
            return replica.loco.last_round.merged, whole(replica)

    def output_after_evaluation_and_sync():
        replica = make(mode="dense")
        with replica.unflushed():
            replica.train(STEPS[:2])
            with torch.no_grad():
                replica.model(torch.arange(101))
                replica.loco.sync()
                return digest({"output": replica.model(torch.arange(101))})

    across = mesh["replica"].get_group()
    tuned = make().run(STEPS)
    return {
        "paper": [whole(make(mode="paper", group=group).run(STEPS)) for group in (None, across)],
        "reference": reference(2, ROUNDS, True, contiguous_model())[0]["weights"],
        "tuned": (tuned.loco.replicas, whole(tuned)),
        "resumes": resumed(make, 13) == tuned.digests(),
        "poisoned": [poisoned(group=group) for group in (None, across)],
        "output": output_after_evaluation_and_sync(),
        "four unsharded": Replica(rank).run(STEPS).digests()["weights"],
    }


@pytest.fixture(scope="module")
def shards():
    if not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this PyTorch cannot train with FSDP2 on a CPU")
    return run_ranks(4, run_sharded_cases)


def test_sharded_replicas_match_plain_pytorch(shards):
    for found in shards:
        assert found["paper"] == [found["reference"]] * 2


def test_sharded_replicas_end_identical_and_resume(shards):
    assert {found["tuned"] for found in shards} == {(2, shards[0]["tuned"][1])}
    assert all(found["resumes"] for found in shards)


def test_a_nan_in_one_shard_leaves_out_only_that_shard(shards):
    for case in zip(*(found["poisoned"] for found in shards), strict=True):
        merged, weights = zip(*case, strict=True)
        assert merged == (True, True, True, False)
        assert len(set(weights)) == 1


def test_a_round_reaches_weights_that_an_evaluation_had_gathered(shards):
    assert len({found["output"] for found in shards}) == 1


def test_four_replicas_end_identical(shards):
    assert len({found["four unsharded"] for found in shards}) == 1


def run_on_cuda(rank):
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        replica = Replica(rank, new_model(dtype, "cuda"), mode="paper").run(STEPS)
        found.append(
            (replica.digests(), reference(2, ROUNDS, True, new_model(dtype, "cuda"))[rank])
        )
    return found


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_models_match_plain_pytorch():
    for found in run_ranks(2, run_on_cuda):
        for digests, expected in found:
            assert digests == expected


def run_large(rank):
    model = torch.nn.ParameterList([torch.ones(5), torch.ones(4100, 4100).t(), torch.ones(7)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with pulse_rl.LoCo(model, optimizer, sync_every=1, mode="paper", outer_lr=1, outer_momentum=0):
        for parameter in model:
            parameter.grad = torch.zeros_like(parameter)
            parameter.grad[-1] = -1 - rank
        optimizer.step()
    return [(p[:-1].eq(1).all().item(), p[-1].eq(2.5).all().item()) for p in model]


def test_a_model_larger_than_a_window_is_averaged_whole():
    assert run_ranks(2, run_large) == [[(True, True)] * 3] * 2
