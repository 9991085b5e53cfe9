"""The SGLang plugin and the follower's calls to it, with fakes in SGLang's place."""

import gc
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import pulse_rl
from pulse_rl.integrations import EngineError, Follower
from pulse_rl.integrations._servers.sglang_plugin import call_ranks, load_in_place
from pulse_rl.integrations.sglang import register

from .fake_sglang import FakeSglang, installed, random_weights
from .mock_engines import MockSglang
from .policy import same_bits


@pytest.fixture
def modules(monkeypatch):
    with installed(monkeypatch) as modules:
        yield modules


@pytest.fixture
def start(modules):
    register()
    with ExitStack() as stack:
        yield lambda **sizes: stack.enter_context(closing(FakeSglang(modules, **sizes)))


class Trainer:
    def __init__(self, publisher, stream):
        self.weights = random_weights(seed=1)
        self._publisher, self._source = publisher, {"stream": str(stream)}

    def step(self):
        """Returns the request for the new version."""
        for tensor in self.weights.values():
            tensor.view(torch.int16)[torch.rand(tensor.shape) < 0.2] ^= 1
        version = self._publisher.publish(self.weights).wait().version
        return {"version": version, "source": self._source}


@pytest.fixture
def trainer(request, publisher_for, stream):
    return Trainer(publisher_for(codec=getattr(request, "param", "context")), stream)


def load(server, request):
    statuses = load_in_place(server, request)
    assert [status["error"] for status in statuses] == [None] * len(server.ranks)
    assert {status["version"] for status in statuses} == {request["version"]}
    return statuses


def refusals(server, request):
    return {
        (status["error"]["code"], status["error"]["message"])
        for status in load_in_place(server, request)
    }


def holds(server, weights):
    return all(
        same_bits(rank.model.state_dict(), rank.started_on(weights).state_dict())
        and rank.model._weights_invalid_error is None
        for rank in server.ranks
    )


@pytest.mark.parametrize("trainer", ["context", "values"], indirect=True)
@pytest.mark.parametrize("sizes", [{}, {"tp": 2, "dp": 2}, {"tp": 2, "pp": 2}], ids=str)
def test_every_rank_ends_as_if_it_had_started_on_the_version(start, trainer, sizes):
    server = start(**sizes)
    for _ in range(3):
        statuses = load(server, trainer.step())
        assert holds(server, trainer.weights)
    layers = 2 // sizes.get("pp", 1)
    for status in statuses:
        counts = status["last_load"]
        assert not counts["reloaded"]
        assert counts["sparse_slices"] > 0
        assert counts["sparse_slices"] + counts["rewritten_slices"] == 4 * layers
        assert counts["whole_tensors"] == 2 * layers


def test_a_follower_drives_it_and_reports_the_check(start, trainer, stream):
    server = start(tp=2)

    def call_plugin(**body):
        reply = server.post("/weights_checker", body)
        return reply.status, reply.text

    with MockSglang() as engine, Follower(stream, engine.url) as follower:
        engine.faults["checkpoint_status"] = lambda: (503, "requires --enable-memory-saver")
        engine.route_weights_checker = call_plugin
        for reloaded in (True, False):
            assert trainer.step()["version"] == follower.sync(timeout=30).version
            assert holds(server, trainer.weights) and not engine.paused
            expected = {"checked": True, "ranks": 2, "reloaded": reloaded}
            assert follower.last_load.items() >= expected.items()


def test_staging_touches_nothing_and_a_load_is_one_request(start, trainer):
    server = start(tp=2)
    load(server, trainer.step())
    old = {name: tensor.clone() for name, tensor in trainer.weights.items()}
    request = trainer.step()
    statuses = call_ranks(server, "stage", request)
    while any(status["staging"] for status in statuses):
        time.sleep(0.01)
        statuses = call_ranks(server, "status", {})
    assert [status["staged"]["version"] for status in statuses] == [1, 1]
    assert holds(server, old)
    assert [rank.manager.waits for rank in server.ranks] == [1, 1]

    before = server.requests
    load(server, request)
    assert server.requests == before + 1
    assert [rank.manager.waits for rank in server.ranks] == [2, 2]


def test_released_memory_is_not_touched_and_is_filled_again_with_its_padding(start, trainer):
    server = start(tp=2)
    load(server, trainer.step())
    for rank in server.ranks:
        rank.manager.offload_tags.add("weights")
        for name, parameter in rank.model.named_parameters():
            parameter.data.fill_(1 if "k_scale" in name else 9)
    request = trainer.step()
    ((code, message),) = refusals(server, request)
    assert code == "unavailable" and "/resume_memory_occupation" in message
    assert all(rank.model.layers["0"].gate_up.eq(9).all() for rank in server.ranks)

    for rank in server.ranks:
        rank.manager.offload_tags.clear()
    assert not any(s["error"] for s in call_ranks(server, "stage", request | {"whole": True}))
    load(server, request)
    assert holds(server, trainer.weights)


@pytest.mark.parametrize(
    ("attribute", "value", "expected"),
    [("_session", object(), "another client"), ("rejection", "derived | weights", "derived | w")],
)
def test_sglangs_own_refusals_hold(start, trainer, attribute, value, expected):
    server = start(dp=2)
    for rank in server.ranks:
        setattr(rank.manager, attribute, value)
    ((_, message),) = refusals(server, trainer.step())
    assert expected in message
    assert all(rank.model.layers["0"].gate_up.eq(1).all() for rank in server.ranks)


@pytest.mark.parametrize(
    "note", [{"_w13_deinterleaved": True}, {"quant_method": SimpleNamespace(processed=True)}]
)
def test_a_kernel_that_would_not_pack_new_weights_is_refused(start, trainer, note):
    server = start()
    vars(server.ranks[0].model.layers["1"]).update(note)
    ((_, message),) = refusals(server, trainer.step())
    assert "the kernel of layers.1 packs only" in message
    assert server.ranks[0].model.layers["0"].gate_up.eq(1).all()


def test_a_model_does_not_run_between_a_failed_load_and_the_next(start, trainer, monkeypatch):
    server = start()
    load(server, trainer.step())
    request = trainer.step()
    with monkeypatch.context() as patches:
        patches.setattr(server.ranks[0].model, "load_weights", lambda _: 1 / 0)
        ((_, message),) = refusals(server, request)
    assert "ZeroDivisionError" in message
    assert "did not finish" in server.ranks[0].model._weights_invalid_error
    load(server, request)
    assert holds(server, trainer.weights)


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("layers.1.up", "the stream lacks"),
        ("layers.1.kv_a", "the stream lacks"),
        ("layers.1.other", "the server's model lacks"),
        ("layers.2.up", "the server's model lacks"),
    ],
)
def test_a_stream_of_other_tensors_is_refused(start, trainer, sizes, name, expected):
    if trainer.weights.pop(name, None) is None:
        trainer.weights[name] = torch.ones(8, 6).bfloat16()
    assert expected in load_in_place(start(**sizes), trainer.step())[-1]["error"]["message"]


@pytest.mark.parametrize("cause", ["eplb", "offloading", "direct"])
def test_without_a_plan_every_tensor_is_loaded_whole(start, modules, trainer, cause, caplog):
    server = start()
    options = modules["sglang.srt.runtime_context"].get_exec()
    owner, attribute, value, expected = {
        "eplb": (options.moe, "enable_eplb", True, "--enable-eplb"),
        "offloading": (options.offload, "cpu_offload_gb", 1, "offloading"),
        "direct": (server.ranks[0].model, "direct_error", "its own buffers", "its own buffers"),
    }[cause]
    setattr(owner, attribute, value)
    for _ in range(2):
        (status,) = load(server, trainer.step())
        assert holds(server, trainer.weights)
    assert status["last_load"]["whole_tensors"] == len(trainer.weights)
    assert [expected in message for message in caplog.messages] == [True]


def test_in_a_release_that_it_does_not_know_the_plugin_does_nothing(start, modules):
    modules["sglang"].__version__ = "1.1.0"
    with pytest.raises(pulse_rl.UnsupportedError, match=r"use --folder.*this is SGLang 1\.1\.0"):
        call_ranks(start(), "status", {})


def test_memory_that_a_kernel_gives_up_is_freed(start, trainer, monkeypatch):
    server = start()
    layer = server.ranks[0].model.layers["0"]
    memory = StorageWeakRef(layer.down.untyped_storage())

    def repack():
        layer.down.data = layer.down.roll(1, 0)

    monkeypatch.setattr(server.ranks[0].model, "repack", repack)
    load(server, trainer.step())
    gc.collect()
    assert memory.expired()


def test_a_server_without_the_hook_is_told_to_use_a_folder(modules):
    with (
        closing(FakeSglang(modules)) as server,
        pytest.raises(pulse_rl.UnsupportedError, match="use --folder"),
    ):
        call_ranks(server, "status", {})


def test_a_release_that_lacks_a_name_stays_up_and_is_told_to_use_a_folder(start, modules):
    del modules["sglang.srt.model_loader.loader"].DefaultModelLoader
    with pytest.raises(pulse_rl.UnsupportedError, match=r"use --folder.*DefaultModelLoader"):
        call_ranks(start(), "status", {})


def test_ranks_that_take_calls_apart_are_refused(start, modules):
    modules["sglang.srt.runtime_context"].is_control_broadcast_local = lambda: True
    with pytest.raises(pulse_rl.UnsupportedError, match=r"use --folder.*local-control-broadcast"):
        call_ranks(start(tp=2), "status", {})


def test_other_actions_reach_sglang(start):
    assert "action='checksum'" in start().post("/weights_checker", {"action": "checksum"}).text


def test_a_stage_that_does_not_answer_is_named(start, monkeypatch):
    server = start(pp=2)
    server.timeout = 0.05
    monkeypatch.setattr(server.ranks[1], "handle", lambda _: None)
    with pytest.raises(EngineError, match=r"ranks \[1\] .* did not answer"):
        call_ranks(server, "status", {})


def test_registering_outside_a_scheduler_imports_neither_sglang_nor_torch():
    script = (
        "import sys; from pulse_rl.integrations.sglang import register; register(); "
        "sys.exit(bool({'sglang', 'torch'} & sys.modules.keys()))"
    )
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(pulse_rl.__path__[0]).parent, check=True
    )
