"""Publisher, Subscriber and Puller on NumPy arrays."""

import gc
import json
import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy_weights import blank, raw, weights

import pulse_rl


def load(engine, changes):
    """An engine's own loader."""
    for change in changes:
        if isinstance(change, pulse_rl.SparseChange):
            assert change.shape == engine[change.name].shape
            engine[change.name].reshape(-1)[change.indices] = change.values
        else:
            engine[change.name] = change.tensor


def follow(subscriber, target, **choice):
    with subscriber.stage(timeout=60, **choice) as update:
        update.apply_to(target)
    return update


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("base", ["memory", "file", "target", "none"])
def test_a_worker_follows_from_every_base(base, order, stream, tmp_path, publisher_for):
    target = {name: np.asarray(array, order=order) for name, array in blank(weights()).items()}
    options = {
        "memory": {},
        "file": {"mirror": tmp_path / "mirror"},
        "target": {"target": target},
        "none": {"base": "none"},
    }[base]
    publisher = publisher_for(codec="values" if base == "none" else "context")
    with pulse_rl.Subscriber(stream, **options) as subscriber:
        assert subscriber.version is None
        for step in range(6):
            sent = publisher.publish(weights(step), step=10 * step, metadata={"reward": 0.5})
            sent.wait()
            if step in (2, 3):
                continue  # The worker falls behind.
            update = follow(subscriber, target)
            assert raw(target) == raw(weights(step))
            assert (update.version, update.step, update.digest) == (step, 10 * step, sent.digest)
            assert update.metadata == {"reward": "0.5"}
            assert subscriber.version == step
            assert (update.info.anchor is None) == (step > 0)


@pytest.mark.parametrize("enabled", [True, False])
def test_writing_leaves_the_garbage_collector_as_it_was(stream, publisher_for, request, enabled):
    publisher_for().publish(weights()).wait()
    request.addfinalizer(gc.enable)
    with pulse_rl.Subscriber(stream) as subscriber, subscriber.stage() as update:
        if not enabled:
            gc.disable()
        with pytest.raises(pulse_rl.InvalidArgumentError):
            update.apply_to({"other": np.zeros(1)})
        assert gc.isenabled() == enabled
        update.apply_to(blank(weights()))
        assert gc.isenabled() == enabled


def test_staging_writes_nothing_and_a_worker_is_not_ready_until_it_commits(stream, publisher_for):
    publisher_for().publish(weights()).wait()
    target = blank(weights())
    subscriber = pulse_rl.Subscriber(stream, target=target)
    with subscriber.stage() as update:
        assert raw(target) == raw(blank(weights()))
    assert subscriber.version is None
    with pytest.raises(pulse_rl.InvalidArgumentError, match="has ended"):
        update.apply_to(target)


def test_a_file_mirror_spares_a_restarted_worker_the_anchor(stream, tmp_path, publisher_for):
    publisher = publisher_for()
    for step in range(2):
        publisher.publish(weights(step)).wait()
        target = blank(weights())
        with pulse_rl.Subscriber(stream, mirror=tmp_path / "mirror") as subscriber:
            update = follow(subscriber, target)
        assert raw(target) == raw(weights(step))
    assert (update.info.anchor, update.info.patches) == (None, 1)


@pytest.mark.parametrize("state", [None, "state"])
def test_a_new_publisher_resumes_with_a_patch(state, stream, tmp_path):
    for step in range(3):
        with pulse_rl.Publisher(stream, state=state and tmp_path / state) as publisher:
            publisher.publish(weights(step))
    versions = pulse_rl.log(stream)
    assert [(v.version, v.full, v.changed) for v in versions[1:]] == [
        (1, False, 400),
        (2, False, 400),
    ]


@pytest.mark.parametrize("base", ["mirror", "none"])
def test_changes_come_whole_at_first_and_then_sparse(base, stream, publisher_for):
    publisher, subscriber = publisher_for(codec="values"), pulse_rl.Subscriber(stream, base=base)
    engine = {}
    for step, kinds in enumerate([[pulse_rl.WholeTensor] * 3, [pulse_rl.SparseChange]]):
        publisher.publish(weights(step))
        with subscriber.stage() as update:
            changes = list(update.changes(framework="numpy"))
            load(engine, changes)
        assert list(map(type, changes)) == kinds
        assert raw(engine) == raw(weights(step))
        assert subscriber.version == step


def test_whole_tensors_are_those_that_changed(stream, publisher_for):
    publisher, subscriber = publisher_for(), pulse_rl.Subscriber(stream)
    publisher.publish(weights(0))
    follow(subscriber, blank(weights()))
    publisher.publish(weights(1))
    with subscriber.stage() as update:
        assert [name for name, _ in update] == ["embed"]
        assert raw(dict(update.tensors(changed_only=False, framework="numpy"))) == raw(weights(1))
        assert update.tensor("positions", framework="numpy").tolist() == list(range(10))
        with pytest.raises(pulse_rl.NotFoundError, match="'bias'"):
            update.tensor("bias")


def test_an_update_says_how_each_tensor_changed(stream, publisher_for):
    publisher, subscriber = publisher_for(), pulse_rl.Subscriber(stream)
    for step, kinds in enumerate([["whole", "whole"], ["sparse", "none"]]):
        publisher.publish(weights(step))
        with subscriber.stage() as update:
            assert [update.change(name) for name in ("embed", "positions")] == kinds
            with pytest.raises(pulse_rl.NotFoundError, match="'bias'"):
                update.change("bias")
            update.commit()


def test_without_a_base_there_are_no_whole_tensors_and_no_context_patches(stream, publisher_for):
    publisher, subscriber = publisher_for(codec="values"), pulse_rl.Subscriber(stream, base="none")
    target = blank(weights())
    publisher.publish(weights(0))
    follow(subscriber, target)
    publisher.publish(weights(1))
    with subscriber.stage() as update:
        with pytest.raises(pulse_rl.InvalidArgumentError, match="no mirror"):
            update.tensors()
        update.apply_to(target)
    publisher.close()
    publisher_for().publish(weights(2))
    with pytest.raises(pulse_rl.PulseError, match="values"):
        subscriber.stage()


@pytest.mark.parametrize("ending", ["raises", "stops early"])
def test_a_loader_that_fails_leaves_the_worker_not_ready_until_it_is_whole(
    ending, stream, publisher_for
):
    publisher, subscriber = publisher_for(), pulse_rl.Subscriber(stream)
    publisher.publish(weights(0))
    follow(subscriber, blank(weights()))
    publisher.publish(weights(1))
    try:
        with subscriber.stage() as update:
            next(update.changes())
            if ending == "raises":
                raise MemoryError
    except MemoryError:
        assert ending == "raises"
    assert subscriber.version is None
    engine = {}
    with subscriber.stage(timeout=60) as update:
        load(engine, update.changes(framework="numpy"))
    assert raw(engine) == raw(weights(1))
    assert subscriber.version == 1


def test_an_old_version_is_chosen_by_number_step_or_pin(stream, tmp_path, publisher_for):
    publisher = publisher_for()
    for step in range(4):
        publisher.publish(weights(step), step=100 + step)
    publisher.flush()
    pulse_rl.pin(stream, 1, "best")
    subscriber, target = pulse_rl.Subscriber(stream), blank(weights())
    for step, choice in [(3, {}), (0, {"version": 0}), (2, {"step": 102}), (1, {"pin": "best"})]:
        follow(subscriber, target, **choice)
        assert raw(target) == raw(weights(step))
    pulse_rl.unpin(stream, "best")
    with pytest.raises(pulse_rl.NotFoundError):
        pulse_rl.pull(stream, tmp_path / "model", pin="best")
    with pytest.raises(pulse_rl.InvalidArgumentError, match="at most one"):
        subscriber.stage(version=1, step=101)


def test_garbage_collection_follows_the_policy_in_the_stream(stream, tmp_path, publisher_for):
    publisher = publisher_for(anchor_every=2, retention=pulse_rl.Retention(versions=2, anchors=1))
    for step in range(7):
        publisher.publish(weights(step))
        publisher.flush()
    assert (
        pulse_rl.collect_garbage(stream, retention=pulse_rl.Retention(versions=None)).patches == []
    )
    planned = pulse_rl.collect_garbage(stream, dry_run=True)
    assert 1 in planned.patches
    assert pulse_rl.collect_garbage(stream).patches == planned.patches
    assert pulse_rl.pull(stream, tmp_path / "model", version=5).digest == pulse_rl.digest(
        weights(5)
    )
    with pytest.raises(pulse_rl.NotFoundError):
        pulse_rl.pull(stream, tmp_path / "model", version=1)


def test_only_a_trusted_key_is_accepted(stream, tmp_path, publisher_for):
    trainer, other = pulse_rl.keygen(tmp_path / "trainer.key"), pulse_rl.keygen(tmp_path / "other")
    publisher_for(key=tmp_path / "trainer.key").publish(weights()).wait()
    assert pulse_rl.Subscriber(stream, trust=[other, trainer]).stage().info.signer
    with pytest.raises(pulse_rl.UntrustedError):
        pulse_rl.Subscriber(stream, trust=other).stage()
    with pytest.raises(pulse_rl.InvalidArgumentError, match="names no key"):
        pulse_rl.Subscriber(stream, trust=[])


def test_a_puller_reports_each_version_once(stream, tmp_path, publisher_for):
    (tmp_path / "vocab.txt").write_text("a\nb\n")
    config = b'\xef\xbb\xbf{"model_type": "x"}\r\n'
    publisher = publisher_for(side_files=[tmp_path / "vocab.txt", {"config.json": config}])
    with pulse_rl.Puller(stream, tmp_path / "model") as puller:
        with pytest.raises(pulse_rl.NotFoundError):
            puller.pull()
        for step in range(2):
            publisher.publish(weights(step)).wait()
            assert puller.pull().version == puller.newest_version == step
            assert puller.pull() is None
    assert (tmp_path / "model" / "config.json").read_bytes() == config
    assert pulse_rl.Subscriber(stream).stage().side_files()["vocab.txt"] == b"a\nb\n"

    with pulse_rl.Publisher(tmp_path / "copy") as copier:
        assert copier.publish_checkpoint(tmp_path / "model").digest == pulse_rl.digest(weights(1))


def test_a_cast_is_written_into_a_given_config(stream, publisher_for):
    config = b'\xef\xbb\xbf{"model_type": "x", "torch_dtype": "float32"}\r\n'
    publisher_for(dtype="bfloat16", side_files={"config.json": config}).publish(weights())
    update = pulse_rl.Subscriber(stream).stage()
    assert json.loads(update.side_files()["config.json"])["torch_dtype"] == "bfloat16"
    assert [info.dtype for info in update.layout] == ["BF16", "BF16", "I64"]


def test_an_iterator_may_reuse_its_memory_and_name_its_ties(stream, publisher_for):
    def export():
        reused = np.empty(300_000, np.int32)
        for value in range(4):
            reused[:] = value
            yield f"module.layer{value}", reused

    publisher_for(buffer_bytes=256 << 10).publish(export(), aliases={"head": "layer2"})
    update = pulse_rl.Subscriber(stream).stage()
    assert {name: set(tensor.tolist()) for name, tensor in update} == {
        f"layer{v}": {v} for v in range(4)
    }
    assert update.aliases == {"head": "layer2"}


def test_an_iterator_that_fails_or_is_used_up_publishes_nothing(stream, publisher_for):
    def export():
        yield "embed", weights(5)["embed"]
        raise KeyError("norm")

    publisher = publisher_for()
    publisher.publish(weights(0))
    with pytest.raises(KeyError):
        publisher.publish(export())
    with pytest.raises(pulse_rl.InvalidArgumentError, match="used up"):
        publisher.publish(iter([]))
    assert publisher.publish(weights(1)).wait().version == 1
    target = blank(weights())
    follow(pulse_rl.Subscriber(stream), target)
    assert raw(target) == raw(weights(1))


def test_an_iterator_is_drained_past_a_bad_tensor(publisher_for):
    pairs = iter([("bad", "text"), *weights().items()])
    with pytest.raises(pulse_rl.InvalidArgumentError, match="'bad'"):
        publisher_for().publish(pairs)
    assert next(pairs, None) is None


def test_a_second_trainer_is_refused_unless_it_takes_over(stream):
    first = pulse_rl.Publisher(stream)
    first.publish(weights(0)).wait()
    with pulse_rl.Publisher(stream) as stray, pytest.raises(pulse_rl.FencedError, match="running"):
        stray.publish(weights(5))
    assert first.publish(weights(0)).wait().version == 1
    with pulse_rl.Publisher(stream, takeover=True) as second:
        second.publish(weights(1))
    with pytest.raises(pulse_rl.FencedError), first:
        first.publish(weights(2))
    assert pulse_rl.log(stream)[-1].digest == pulse_rl.digest(weights(1))


def test_a_recreated_stream_is_refused(stream):
    subscriber, target = pulse_rl.Subscriber(stream), blank(weights())
    with pulse_rl.Publisher(stream) as publisher:
        publisher.publish(weights(0))
    follow(subscriber, target)
    shutil.rmtree(stream)
    with pulse_rl.Publisher(stream) as publisher:
        publisher.publish(weights(1))
        publisher.publish(weights(2))
    with pytest.raises(pulse_rl.StreamReplacedError):
        subscriber.stage(timeout=60)


def test_a_wait_times_out_or_is_stopped_from_another_thread(stream):
    subscriber = pulse_rl.Subscriber(stream, poll=0.01)
    with pytest.raises(TimeoutError):
        subscriber.stage(timeout=0)
    started = threading.Event()
    with ThreadPoolExecutor() as pool:
        # It waits for ever, so this thread goes on only if the GIL is released.
        waiting = pool.submit(lambda: (started.set(), subscriber.stage()))
        started.wait()
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        subscriber.close()
        assert isinstance(waiting.exception(60), pulse_rl.CancelledError)
    with pytest.raises(pulse_rl.InvalidArgumentError, match="closed"):
        subscriber.stage()


def test_the_library_speaks_through_logging(stream, caplog, publisher_for):
    publisher_for().publish(weights()).wait()
    with caplog.at_level(logging.INFO, "pulse_rl"):
        pulse_rl.Subscriber(stream).stage()
    assert any(r.name == "pulse_rl" and "authenticated" in r.message for r in caplog.records)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"codec": "gzip"}, ValueError, "'gzip'"),
        ({"dtype": "float8_e4m3fn"}, ValueError, "BlockFp8"),
        ({"threads": -1}, ValueError, "threads"),
        ({"buffer_bytes": 10}, ValueError, "at least"),
        ({"key": "absent.key"}, pulse_rl.NotFoundError, "absent.key"),
        ({"side_files": "absent"}, pulse_rl.NotFoundError, "absent"),
    ],
)
def test_bad_options_are_refused_at_construction(options, error, cause, stream):
    with pytest.raises(error, match=cause) as raised:
        pulse_rl.Publisher(stream, **options)
    assert isinstance(raised.value, pulse_rl.PulseError)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stream_id": ""}, "stream_id is empty"),
        ({"base": "file"}, "not 'file'"),
        ({"mirror": False}, 'base="none"'),
        ({"base": "target"}, "needs a target"),
        ({"base": "none", "target": {}}, "no other base"),
        ({"base": "none", "mirror": "folder"}, "keeps no mirror"),
        ({"target": {}, "mirror": "folder"}, "not both"),
    ],
)
def test_a_subscribers_options_must_agree(options, cause, stream):
    with pytest.raises(pulse_rl.InvalidArgumentError, match=cause):
        pulse_rl.Subscriber(stream, **options)


def test_a_closed_puller_frees_its_folder_although_its_error_is_still_held(stream, tmp_path):
    with pulse_rl.Publisher(stream) as publisher:
        publisher.publish({"w": np.ones(8, np.float32)})
    with pulse_rl.Puller(stream, tmp_path / "pulled") as puller:
        puller.pull()
        with pytest.raises(pulse_rl.NotFoundError) as held:
            puller.pull(version=5)
    assert pulse_rl.pull(stream, tmp_path / "pulled").version == 0
    assert held.value.__traceback__ is not None


def test_a_closed_subscriber_frees_its_mirror_although_its_error_is_still_held(stream, tmp_path):
    with pulse_rl.Publisher(stream) as publisher:
        publisher.publish({"w": np.ones(8, np.float32)})
    with pulse_rl.Subscriber(stream, mirror=tmp_path / "mirror") as subscriber:
        subscriber.stage().commit()
        with pytest.raises(pulse_rl.TimedOutError) as held:
            subscriber.stage(timeout=0)
    with pulse_rl.Subscriber(stream, mirror=tmp_path / "mirror") as second:
        assert second.stage(timeout=0).info.downloaded_bytes == 0
    assert held.value.__traceback__ is not None
