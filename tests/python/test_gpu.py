"""The kernels' path from Python, on the stand-in and on a GPU if there is one."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from torch_weights import Policy, bits, language_model, nudge, pulled_bits, served, sync

import pulse_rl
import stand_in
from pulse_rl._arrays import devices

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]
_unmet_devices = itertools.count(1)


def state_at(step, share=0.01, size=150_001):
    """Each kind of float and two other dtypes, one of each pair at an odd address."""
    generator = torch.Generator().manual_seed(0)
    state = {}
    for dtype in [*FLOATS, torch.int64, torch.bool]:
        tensor = (torch.randn(size if dtype == torch.bfloat16 else 3001, generator=generator)).to(
            dtype
        )
        state[str(dtype)], state[f"{dtype}, shifted"] = tensor, tensor.clone()[1:]
    for _, tensor in itertools.product(range(step), state.values()):
        low_bytes = tensor.view(torch.uint8)[:: tensor.element_size()]
        low_bytes[torch.rand(len(low_bytes), generator=generator) < share] ^= 1
    return state


def on(device, state):
    """A copy that keeps each tensor's offset in its storage."""
    copies = {}
    for name, tensor in state.items():
        room = torch.empty(len(tensor) + tensor.storage_offset(), dtype=tensor.dtype, device=device)
        copies[name] = room[tensor.storage_offset() :].copy_(tensor)
    return copies


def on_the_host(monkeypatch, action):
    with monkeypatch.context() as patch:
        patch.setenv("PULSE_CUDA", "off")
        return action()


def payloads(stream):
    """Each version's objects but its index, which names the writer."""
    folders = sorted((stream / "data").iterdir())
    return [
        [file.read_bytes() for file in sorted(folder.iterdir()) if "index" not in file.name]
        for folder in folders
    ]


@pytest.mark.parametrize("codec", ["context", "values", "values-lz4", "dense"])
@pytest.mark.parametrize("share", [0, 0.01, 0.4, 1])
def test_diff_apply_and_digest_are_the_cpus(codec, share, gpu, monkeypatch):
    before, after = state_at(0), state_at(1, share)
    expected = on_the_host(monkeypatch, lambda: pulse_rl.diff(before, after, codec=codec))
    target = on(gpu, before)
    assert pulse_rl.diff(target, on(gpu, after), codec=codec) == expected
    pulse_rl.apply(expected, target)
    assert bits(target) == bits(after)
    digest = pulse_rl.inspect_patch(expected).digest
    assert pulse_rl.digest(target) == pulse_rl.digest(iter(target.items())) == digest


@pytest.mark.parametrize("mirror_on_gpu", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"transform": pulse_rl.BlockFp8(block=(16, 16))}], ids=["cast", "fp8"]
)
def test_a_stream_is_byte_for_byte_the_cpus(mirror_on_gpu, options, gpu, tmp_path, monkeypatch):
    def publish(stream, device, **more):
        model = language_model(hidden_size=128, intermediate_size=600)
        with pulse_rl.Publisher(stream, buffer_bytes=256 << 10, **options, **more) as publisher:
            for step in range(3):
                nudge(model.cpu(), step)
                publisher.publish(model.to(device), anchor=step == 1)
        return payloads(stream), [version.digest for version in pulse_rl.log(stream)]

    expected = on_the_host(monkeypatch, lambda: publish(tmp_path / "cpu", "cpu"))
    assert len(expected[0]) == 4 and all(expected[0])
    assert publish(tmp_path / "gpu", gpu, mirror_on_gpu=mirror_on_gpu) == expected


@pytest.mark.parametrize("mirror_on_gpu", [False, True])
def test_a_publisher_resumes_with_a_patch_and_follows_tensors_between_devices(
    mirror_on_gpu, gpu, stream, tmp_path
):
    def arrays(step):
        return {"w": state_at(step)["torch.float16"].numpy()}

    with pulse_rl.Publisher(stream) as publisher:
        publisher.publish(arrays(0))
    with pulse_rl.Publisher(stream, mirror_on_gpu=mirror_on_gpu) as publisher:
        for step in range(1, 5):
            tensors = {"w": torch.from_numpy(arrays(step)["w"]).to(gpu)}
            assert not publisher.publish(arrays(step) if step == 3 else tensors).info.full
    assert pulled_bits(stream) == bits(tensors)


def test_a_mirror_in_files_serves_a_gpu_too(gpu, stream, tmp_path):
    for step in range(3):
        with pulse_rl.Publisher(stream, state=tmp_path / "state", dtype=None) as publisher:
            assert publisher.publish(on(gpu, state_at(step))).info.full == (step == 0)
    assert pulled_bits(stream) == bits(state_at(2))
    with pytest.raises(pulse_rl.InvalidArgumentError, match="not both"):
        pulse_rl.Publisher(stream, state=tmp_path / "state", mirror_on_gpu=True)


def test_a_target_on_a_gpu_gives_its_changes_and_tensors_to_a_loader(gpu, stream, publisher_for):
    publisher, worker = publisher_for(dtype=None, sha256=True), on(gpu, state_at(0))
    publisher.publish(state_at(0)).wait()
    subscriber = pulse_rl.Subscriber(stream, target=worker)
    assert sync(subscriber, worker).info.from_seed
    publisher.publish(state_at(1)).wait()
    engine = state_at(0)
    with subscriber.stage() as update:
        assert bits(update.tensors(changed_only=False)) == bits(state_at(1))
        for change in update.changes():
            if isinstance(change, pulse_rl.SparseChange):
                width = change.values.element_size()
                lanes = engine[change.name].view(torch.uint8).view(-1, width)
                lanes[change.indices] = change.values.view(torch.uint8).view(-1, width)
            else:
                engine[change.name] = change.tensor
    assert bits(engine) == bits(state_at(1))


def large(step):
    weights = torch.randn(2 << 20, generator=torch.Generator().manual_seed(0)).mul(0.02).bfloat16()
    for seed in range(step):
        moves = torch.rand(len(weights), generator=torch.Generator().manual_seed(seed)) < 0.01
        weights.view(torch.int16)[moves] += 1
    return {"w": weights}


def bus_share(action):
    before = stand_in.counters().bus_bytes
    action()
    return (stand_in.counters().bus_bytes - before) / large(0)["w"].nbytes


@pytest.mark.parametrize(("mirror_on_gpu", "least", "most"), [(True, 0.03, 0.06), (False, 1, 1.06)])
def test_a_trainer_moves_only_the_changes_or_its_mirror_once(
    mirror_on_gpu, least, most, stand_in_gpu, publisher_for
):
    publisher = publisher_for(mirror_on_gpu=mirror_on_gpu)
    publisher.publish(large(0)).wait()
    assert least < bus_share(lambda: publisher.publish(large(1))) < most
    mirror = stand_in.counters().allocated - stand_in.counters().pinned
    assert (mirror > 0) == mirror_on_gpu


@pytest.mark.parametrize("base", ["mirror", "target", "none"])
def test_a_workers_changes_cross_the_bus_in_stage(base, stand_in_gpu, stream, publisher_for):
    publisher, worker = publisher_for(codec="values" if base == "none" else "context"), large(0)
    options = {"mirror": {}, "target": {"target": worker}, "none": {"base": "none"}}[base]
    publisher.publish(large(0)).wait()
    subscriber = pulse_rl.Subscriber(stream, **options)
    sync(subscriber, worker)
    publisher.publish(large(1)).wait()
    staged = []
    assert 0.03 < bus_share(lambda: staged.append(subscriber.stage())) < 0.06
    launches = stand_in.counters().launches
    assert bus_share(lambda: staged[0].apply_to(worker)) < 0.001
    assert stand_in.counters().launches - launches == 2  # A scatter and a check.
    assert bits(worker) == bits(large(1))


def test_many_small_casts_share_their_launches(stand_in_gpu, publisher_for):
    publisher = publisher_for(dtype="bfloat16", mirror_on_gpu=True)
    masters = {f"w{i}": torch.randn(1000) for i in range(200)}
    publisher.publish(masters)
    for tensor in masters.values():
        tensor[::100] *= 2
    calls = stand_in.counters().calls
    with mock.patch.object(torch, "_foreach_copy_", side_effect=torch._foreach_copy_) as copies:
        assert publisher.publish(masters).info.changed == 2000
    assert stand_in.counters().calls - calls < 15
    assert copies.call_count == 1


@pytest.mark.parametrize("base", ["mirror", "target"])
def test_a_full_gpu_is_slower_and_loses_nothing(base, stand_in_gpu, stream, publisher_for, caplog):
    publisher, worker = publisher_for(mirror_on_gpu=True), large(5)
    subscriber = pulse_rl.Subscriber(stream, **{"target": worker} if base == "target" else {})
    # No room for the kernels' buffers; room for them and no mirror; then none for staged changes.
    for step, free in enumerate([0, 100 << 20, 0]):
        stand_in.limit_memory(free)
        assert publisher.publish(large(step)).info.full == (step == 0)
        sync(subscriber, worker)
        assert bits(worker) == bits(large(step))
    assert "no memory free" in caplog.text
    assert "no room for the whole mirror" in caplog.text


def test_a_cast_with_no_room_for_its_buffer_goes_through_the_host(
    stand_in_gpu, stream, publisher_for
):
    with mock.patch.object(torch, "empty", side_effect=torch.OutOfMemoryError):
        publisher_for(dtype="float16").publish(large(0)).wait()
    assert pulled_bits(stream) == bits({"w": large(0)["w"].half()})


@pytest.mark.parametrize(
    ("fault", "name", "cause"),
    [
        (stand_in.break_kernel, "take_crc", "differs from the CPU's"),
        (stand_in.break_call, "nvrtcCompileProgram", "NVRTC_ERROR_COMPILATION"),
    ],
)
def test_kernels_that_cannot_be_trusted_give_way_to_the_host(
    fault, name, cause, stream, publisher_for, caplog
):
    with stand_in.as_cuda(next(_unmet_devices)):
        fault(name)
        publisher, worker = publisher_for(mirror_on_gpu=True), large(5)
        subscriber = pulse_rl.Subscriber(stream, target=worker)
        for step in range(2):
            publisher.publish(large(step)).wait()
            sync(subscriber, worker)
    assert bits(worker) == bits(large(1))
    (warning,) = (r.getMessage() for r in caplog.records if "kernels" in r.getMessage())
    assert cause in warning


@pytest.mark.parametrize("mirror_on_gpu", [False, True])
def test_a_scan_that_misses_changes_publishes_nothing(
    mirror_on_gpu, stand_in_gpu, stream, publisher_for
):
    publisher = publisher_for(mirror_on_gpu=mirror_on_gpu)
    publisher.publish(large(0)).wait()
    stand_in.break_kernel("scan_chunks")
    with pytest.raises(pulse_rl.CorruptError, match="the next version will be full"):
        publisher.publish(large(1)).wait()
    stand_in.mend()
    assert publisher.publish(large(2)).wait().version == 1
    assert pulled_bits(stream) == bits(large(2))


@pytest.mark.parametrize("base", ["mirror", "target"])
def test_a_scatter_that_misses_changes_is_healed_or_refused(
    base, stand_in_gpu, stream, publisher_for
):
    publisher, worker = publisher_for(), large(0)
    subscriber = pulse_rl.Subscriber(stream, **{"target": worker} if base == "target" else {})
    publisher.publish(large(0)).wait()
    sync(subscriber, worker)
    publisher.publish(large(1)).wait()
    stand_in.break_kernel("scatter_changes")
    if base == "target":
        with pytest.raises(pulse_rl.WrongBaseError):
            sync(subscriber, worker)
        assert subscriber.version is None
    sync(subscriber, worker)
    assert bits(worker) == bits(large(1))


def test_the_setting_is_on_or_off(stand_in_gpu, monkeypatch):
    monkeypatch.setenv("PULSE_CUDA", "off")
    assert bus_share(lambda: pulse_rl.digest(large(0))) == 0
    monkeypatch.setenv("PULSE_CUDA", "0")
    with pytest.raises(pulse_rl.InvalidArgumentError, match="PULSE_CUDA"):
        pulse_rl.digest(large(0))


@pytest.fixture
def later(gpu):
    """Copies a tensor on a side stream, where the copy lands only well after this returns."""
    if gpu == "cuda":

        def copy_later(to, source):
            source = source.cuda()
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(200_000_000)
                to.copy_(source)
            kept.append(source)

        kept = []
        yield copy_later
        return
    waiting = []

    def finish(_device):
        while waiting:
            torch.Tensor.copy_(*waiting.pop())

    with mock.patch.object(devices, "wait_for_device", finish):
        yield lambda to, source: waiting.append((to, source))


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("given_as", [dict, lambda state: iter(state.items())])
def test_publishing_waits_for_every_stream(dtype, given_as, gpu, later, stream, publisher_for):
    publisher, state = publisher_for(dtype=dtype), on(gpu, large(0))
    publisher.publish(state)
    later(state["w"], large(1)["w"])
    publisher.publish(given_as(state)).wait()
    assert pulled_bits(stream) == bits({"w": large(1)["w"].half() if dtype else large(1)["w"]})


def test_every_other_call_waits_too(gpu, later, stream, publisher_for):
    state, old, new = on(gpu, large(5)), large(0)["w"], large(1)["w"]
    patch, digest = pulse_rl.diff({"w": old}, {"w": new}), pulse_rl.digest({"w": old})
    later(state["w"], old)
    assert pulse_rl.digest(state) == digest
    later(state["w"], new)
    assert pulse_rl.diff({"w": old.to(gpu)}, state) == patch
    later(state["w"], old)
    pulse_rl.apply(patch, state)

    publisher_for().publish({"w": old}).wait()
    later(state["w"], old)
    assert pulse_rl.Subscriber(stream, target=state).stage().info.from_seed
    with pulse_rl.Subscriber(stream).stage() as update:
        later(state["w"], new)
        update.apply_to(state)
    devices.wait_for_device(state["w"].device)
    assert bits(state) == bits({"w": old})


def test_diff_waits_for_the_copies_that_it_starts(stand_in_gpu):
    events = []
    contiguous = torch.Tensor.contiguous
    with (
        mock.patch.object(devices, "wait_for_device", lambda _: events.append("wait")),
        mock.patch.object(
            torch.Tensor, "contiguous", lambda t: events.append("copy") or contiguous(t)
        ),
    ):
        pulse_rl.diff({"w": torch.ones(4, 6).T}, {"w": torch.zeros(4, 6).T})
    assert events == ["wait", "copy", "copy", "wait"]


@pytest.mark.parametrize("base", ["mirror", "target"])
def test_a_cuda_graph_serves_each_new_version(base, real_gpu, stream, publisher_for):
    trainer, worker = served(Policy()).cuda(), served(Policy(seed=1)).cuda()
    tokens = torch.arange(64, device="cuda")
    publisher = publisher_for()
    subscriber = pulse_rl.Subscriber(stream, **{"target": worker} if base == "target" else {})
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        worker(tokens)
        with torch.cuda.graph(graph):
            logits = worker(tokens)
        for step in range(3):
            nudge(trainer, step)
            publisher.publish(trainer).wait()
            sync(subscriber, worker)
            graph.replay()
            assert torch.equal(logits, trainer(tokens))


def test_host_arrays_and_gpu_tensors_share_a_model(gpu, stream, publisher_for):
    def mixed(step):
        return on(gpu, state_at(step)) | {"table": np.full(5000, step // 2, np.float32)}

    publisher, worker = publisher_for(dtype=None, mirror_on_gpu=True), mixed(7)
    subscriber = pulse_rl.Subscriber(stream, target=worker)
    for step in range(3):
        sent = publisher.publish(mixed(step))
        sync(subscriber, worker)
        assert pulse_rl.digest(worker) == sent.digest
    assert worker.pop("table").tolist() == [1] * 5000
    assert bits(worker) == bits(state_at(2))
