"""Streams that build on a model which workers already have."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from safetensors import deserialize

from harness import files_of, flip_bit, write_run, write_safetensors
from servers.model_hub import ContentServer, ModelHub
from servers.static import StaticServer

DENSE = 3 * 256 * 2048
MODEL = "hf://org/model"


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def tensors_of(checkpoint):
    found = deserialize((checkpoint / "model.safetensors").read_bytes())
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in sorted(found)}


def write_shards(folder, tensors):
    for number, name in enumerate(tensors, 1):
        file = folder / f"model-{number:05}-of-{len(tensors):05}.safetensors"
        write_safetensors(file, {name: tensors[name]})
    return folder


def rewrite_base(stream, **fields):
    """As whoever can write to an unsigned stream could."""
    for path in (stream / "versions").iterdir():
        manifest = json.loads(path.read_text())
        del manifest["checksum"]
        manifest["base_model"] |= fields
        body = json.dumps(manifest, separators=(",", ":"))[:-1]
        path.write_text(f'{body},"checksum":"{hashlib.sha256(body.encode()).hexdigest()}"}}\n')


@pytest.fixture
def content():
    with ContentServer() as server:
        yield server


@pytest.fixture
def hub(content):
    with ModelHub(content) as server:
        yield server


@pytest.fixture
def machine(hub, tmp_path):
    """The settings of a machine with a Hugging Face cache of its own."""
    unset = dict.fromkeys(
        ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"), ""
    )
    common = unset | {"HF_ENDPOINT": hub.url, "PULSE_STORE_ATTEMPTS": "2"}
    return lambda name, **more: common | {"HF_HOME": str(tmp_path / f"home-{name}")} | more


def test_no_part_of_the_base_is_stored_or_downloaded(pulse, publish, run, tmp_path):
    (first,) = publish(run[:1], "--base", run[0])
    publish(run[1:6])  # The state folder remembers where the base is.
    assert (first["on_base"], first["full"], first["changed"]) == (True, True, 0)
    assert stored_bytes(tmp_path / "s") < DENSE / 10
    log = pulse.lines("log", "s")
    assert any(entry["anchor_on_base"] for entry in log[1:])
    assert "built on the checkpoint '0'" in pulse("log", "s").stdout

    got = pulse.json("pull", "s", "out", "--seed", run[0])
    assert got["anchor"] > 0 and got["from_seed"] and got["downloaded_bytes"] < DENSE / 20
    assert files_of(tmp_path / "out") == files_of(run[5])
    # A worker that has a version needs the base no more.
    publish(run[6:], "--anchor")
    assert pulse.json("pull", "s", "out")["anchor"] is None
    pulse("gc", "s", "--keep-versions", 1, "--keep-anchors", 1)
    assert pulse.json("verify", "s", "--seed", run[0])["restored"] == 1


def test_a_folder_that_holds_the_base_is_brought_forward(pulse, publish, run, tmp_path):
    publish(run[1:3], "--base", run[0])
    write_shards(tmp_path / "model", tensors_of(run[0]))
    assert pulse.json("pull", "s", "model")["from_seed"]
    assert files_of(tmp_path / "model") == files_of(run[2])


@pytest.mark.parametrize("base", ["checkpoint", "distant parent"])
def test_a_folder_keeps_a_base_that_it_could_not_get_again(pulse, publish, run, tmp_path, base):
    if base == "distant parent":
        pulse("publish", run[0], "far/parent")
    publish(run[:3], "--base", run[0] if base == "checkpoint" else "far/parent@0")
    write_shards(tmp_path / "model", tensors_of(run[0]))
    assert ".model.base" in pulse("pull", "s", "model").stderr
    # Version 0 has the base's weights in other files, and is then kept in its place.
    for version in (0, 2, 1, 0, 2, 1):
        pulse("pull", "s", "model", "--version", version)
        assert files_of(tmp_path / "model") == files_of(run[version])
    assert stored_bytes(tmp_path / ".model.base") < DENSE * 1.1


def test_a_base_that_cannot_be_kept_is_not_replaced(pulse, publish, run, tmp_path):
    publish(run[1:2], "--base", run[0])
    other_disk = Path("/dev/shm")
    if not other_disk.is_dir() or other_disk.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir=other_disk) as elsewhere:
        (tmp_path / "model").mkdir()
        weights = tmp_path / "model/model.safetensors"
        weights.symlink_to(shutil.copy(run[0] / weights.name, elsewhere))
        assert "with this one as the seed" in pulse.fails("pull", "s", "model", code="io")
        assert weights.is_symlink()
        pulse("pull", "s", "out", "--seed", "model")


def test_a_pull_never_replaces_the_publishers_own_base(pulse, publish, run, tmp_path):
    publish(run[:2], "--base", shutil.copytree(run[0], tmp_path / "base"))
    for version in (0, 1):
        assert "another folder" in pulse.fails("pull", "s", "base", "--version", version, status=2)
    assert files_of(tmp_path / "base") == files_of(run[0])
    pulse("pull", "s", shutil.copytree(tmp_path / "base", tmp_path / "copy"))


def test_a_missing_or_different_base_is_an_error_that_says_what_is_needed(
    pulse, publish, run, tmp_path
):
    publish(run[1:3], "--base", run[0])
    message = pulse.fails("pull", "s", "out", code="wrong_base")
    expected = hashlib.sha256(tensors_of(run[0])["layers.0.weight"][2]).hexdigest()
    assert "the checkpoint '0'" in message and expected in message and "pulse detach" in message
    flip_bit(shutil.copytree(run[0], tmp_path / "other") / "model.safetensors")
    message = pulse.fails("pull", "s", "out", "--seed", "other", code="wrong_base")
    assert "1 of its 3 tensors" in message and "has other weights" in message
    assert not (tmp_path / "out").exists()
    assert "cannot be found" in pulse.fails("verify", "s")
    assert "another base" in pulse.fails(
        "publish", run[3], "s", "--base", run[7], code="wrong_base"
    )
    # A copy of some version does without the base.
    pulse("pull", "s", "out", "--seed", run[1])
    assert files_of(tmp_path / "out") == files_of(run[2])


def test_a_base_that_is_no_use_is_refused_or_left_out(pulse, run, tmp_path):
    write_safetensors(
        tmp_path / "f32/model.safetensors", {"layers.0.weight": ("F32", [1], b"1234")}
    )
    message = pulse.fails("publish", run[0], "s", "--base", "f32", code="wrong_base")
    assert "F32 [1] there and BF16 [256, 1024] here" in message
    assert "hf://ORG/NAME" in pulse.fails(
        "publish", run[0], "s", "--base", "org/typo", code="not_found"
    )
    for name in ("hf://org/../x", "hf://a/b/c", "hf://org/model@", "hf://org/model@../x", "hf://"):
        assert "hf://ORG/NAME" in pulse.fails("publish", run[0], "s", "--base", name, status=2)
    assert not (tmp_path / "s/versions").exists()

    (unrelated,) = write_run(tmp_path / "unrelated", 1, seed=5)
    assert "the base is not used" in pulse("publish", run[0], "s", "--base", unrelated).stderr
    assert json.loads((tmp_path / "s/versions/000000000000.json").read_text())["format"] == 1
    pulse("pull", "s", "out")


def test_anchors_stand_alone_once_the_base_does_not_pay_or_is_gone(pulse, run, tmp_path):
    (unrelated,) = write_run(tmp_path / "unrelated", 1, seed=5)
    for stream, last in (("far", unrelated), ("gone", run[2]), ("full", run[2])):
        shutil.copytree(run[0], tmp_path / "base", dirs_exist_ok=True)
        pulse("publish", run[1], stream, "--base", "base")
        if stream == "gone":
            shutil.rmtree(tmp_path / "base")
        pulse(
            "publish", last, stream, "--base", "base", "--full" if stream == "full" else "--anchor"
        )
        pulse("publish", run[3], stream, "--base", run[0], "--anchor")
        assert [entry["anchor_on_base"] for entry in pulse.lines("log", stream)] == [
            True,
            False,
            False,
        ]
        pulse("pull", stream, f"{stream}-out", "--version", 1)
        assert files_of(tmp_path / f"{stream}-out") == files_of(last)


def test_a_restarted_publisher_finds_the_base_and_sends_a_patch(pulse, publish, run, tmp_path):
    publish(run[1:3], "--base", run[0])
    assert not pulse.json("publish", run[3], "s", "--base", run[0], "--state", "new")["full"]
    without = pulse.json("publish", run[4], "s", "--state", "newer")
    assert without["full"] and not without["on_base"]
    assert pulse.json("verify", "s", "--seed", run[0])["restored"] == 4


def test_detach_makes_every_version_restorable_without_the_base(pulse, publish, run, tmp_path):
    pulse("keygen", "key")
    publish(run[1:4], "--base", run[0], "--key", "key")
    assert "publish --full" in pulse.fails("detach", "s", code="wrong_base")
    assert "on the parent first" in pulse.fails("publish", run[4], "fork", "--base", "s")
    write_safetensors(tmp_path / "s/data/base-left/part-0-0", {})
    assert pulse.json("detach", "s", "--seed", run[0])["uploaded_bytes"] > DENSE / 2
    assert pulse.json("detach", "s")["uploaded_bytes"] == 0
    pulse("gc", "s")
    pulse("pull", "s", "out", "--version", 0, "--trust", "key.pub")
    assert files_of(tmp_path / "out") == files_of(run[1])
    assert pulse.json("pull", "s", "near", "--seed", run[0])["downloaded_bytes"] < DENSE / 20

    (part,) = tmp_path.glob("s/data/base-*/part-0-0")
    flip_bit(part)
    assert "pulse detach" in pulse.fails("verify", "s", "--seed", run[0])
    assert pulse.json("detach", "s", "--seed", run[0])["uploaded_bytes"] > 0
    assert pulse.json("verify", "s")["restored"] == 3


def test_a_base_with_other_tensors_is_used_for_those_that_match(pulse, publish, run, tmp_path):
    tensors = tensors_of(run[0])
    tensors["extra"] = tensors.pop("layers.2.weight")
    (sent,) = publish(run[1:2], "--base", write_shards(tmp_path / "base", tensors))
    assert sent["on_base"] and DENSE / 6 < sent["bytes"] < DENSE / 3
    del tensors["extra"]
    write_safetensors(tmp_path / "seed/model.safetensors", tensors)
    pulse("pull", "s", "out", "--seed", "seed")
    assert files_of(tmp_path / "out") == files_of(run[1])


@pytest.mark.parametrize(
    "change",
    ["missing", *(pytest.param(n, marks=pytest.mark.slow) for n in ("extra", "different"))],
)
def test_a_seed_of_a_version_is_used_for_the_tensors_that_match(pulse, large_run, tmp_path, change):
    for checkpoint in large_run[:3]:
        pulse("publish", checkpoint, "s")
    tensors = tensors_of(large_run[1])
    if change == "extra":
        tensors["head"] = ("U8", [2], b"ab")
    elif change == "missing":
        del tensors["layers.0.weight"]
    else:
        tensors["layers.0.weight"] = tensors["layers.1.weight"]
    got = pulse.json("pull", "s", "out", "--seed", write_shards(tmp_path / "seed", tensors))
    assert got["from_seed"] and got["patches"] == 1
    assert got["downloaded_bytes"] < got["dense_bytes"] * (0.02 if change == "extra" else 0.45)
    assert files_of(tmp_path / "out") == files_of(large_run[2])


def test_a_worker_gets_the_base_from_its_cache_or_its_own_hub(
    pulse, run, hub, content, machine, tmp_path
):
    commit = hub.push("org/model", write_shards(tmp_path / "base", tensors_of(run[0])))
    hub.token = "secret"
    sent = pulse.json("publish", run[1], "s", "--base", MODEL, env=machine("t", HF_TOKEN="secret"))
    assert sent["base"] == f"{MODEL}@{commit}" and sent["bytes"] < DENSE / 20
    hub.push("org/model", run[5])  # The branch moves on, and the stream stays with its commit.
    pulse("publish", run[2], "s", "--base", MODEL, "--anchor", env=machine("t", HF_HUB_OFFLINE="1"))

    assert "HF_TOKEN" in pulse.fails("pull", "s", "out", env=machine("w"), code="wrong_base")
    hub.reset()
    offline = machine("w", HF_HUB_OFFLINE="ON")
    assert "offline" in pulse.fails("pull", "s", "out", env=offline, code="wrong_base")
    assert not hub.requests

    (tmp_path / "home-w").mkdir(exist_ok=True)
    (tmp_path / "home-w/token").write_text("secret\r\n")
    assert pulse.json("pull", "s", "out", env=machine("w"))["downloaded_bytes"] > DENSE
    assert content.requests and not any("authorization" in r.headers for r in content.requests)
    assert pulse.json("pull", "s", "again", env=offline)["downloaded_bytes"] < DENSE / 20
    assert files_of(tmp_path / "out") == files_of(tmp_path / "again") == files_of(run[2])

    # Only the file that is damaged in the cache is downloaded again.
    snapshot = tmp_path / f"home-w/hub/models--org--model/snapshots/{commit}"
    flip_bit(min(snapshot.iterdir()))
    content.reset()
    pulse("pull", "s", "third", "--seed", MODEL, env=machine("w"))
    assert len(content.requests) == 1 and files_of(snapshot) == files_of(tmp_path / "base")
    # Another commit with the same weights does as well.
    snapshot.rename(snapshot.with_name("0" * 40))
    pulse("pull", "s", "fourth", env=offline)


def test_what_the_hub_sends_is_verified_and_a_broken_download_goes_on(
    pulse, run, hub, content, machine, tmp_path
):
    commit = hub.push("org/model", run[0])
    pulse("publish", run[1], "s", "--base", f"{MODEL}@{commit}", env=machine("t"))
    files = hub.commits["org/model", commit]
    blob = files["model.safetensors"]
    right = content.blobs[blob]

    content.blobs[blob] = (run[4] / "model.safetensors").read_bytes()
    assert "SHA-256 that the Hub lists" in pulse.fails("pull", "s", "out", env=machine("w"))
    files["model.safetensors"] = hub.commits["x", hub.push("x", run[4])]["model.safetensors"]
    assert "has other weights" in pulse.fails("pull", "s", "out", env=machine("w"))

    files["model.safetensors"], content.blobs[blob] = blob, right
    (tmp_path / f"home-w/hub/models--org--model/blobs/{blob}.pulse.incomplete").write_bytes(
        right[:999]
    )
    pulse("pull", "s", "out", env=machine("w"))
    assert content.requests[-1].headers["range"].startswith("bytes=999-")
    assert files_of(tmp_path / "out") == files_of(run[1])


def test_a_hub_that_is_down_is_waited_for_only_by_those_who_need_it(pulse, run, hub, machine):
    hub.push("org/model", run[0])
    pulse("publish", run[1], "s", "--base", MODEL, env=machine("t"))
    down = hub.inject("503")
    quick = {"PULSE_STORE_BACKOFF": "0.002", "PULSE_STORE_PATIENCE": "0.1"}
    assert pulse.json("publish", run[2], "s", "--state", "new", env=machine("new", **quick))["full"]
    follower = pulse.start(
        "pull", "s", "out", "--version", 0, "--follow", "--json", env=machine("w", **quick)
    )
    follower.wait_for(lambda: "the Hub at" in follower.stderr)
    assert down.fired
    hub.reset()
    follower.wait_for_version(0)


def test_a_seed_may_be_a_name_on_the_hub(pulse, publish, run, hub, machine, tmp_path):
    publish(run[:3])
    hub.push("org/model", run[0])
    got = pulse.json("pull", "s", "out", "--seed", MODEL, env=machine("w"))
    assert got["from_seed"] and got["downloaded_bytes"] < DENSE / 20
    assert "hf://org/model" in pulse.fails(
        "pull", "s", "new", "--seed", "org/model", code="not_found"
    )


def test_a_fork_reads_its_parent_whose_gc_keeps_that_version(pulse, publish, run, tmp_path):
    publish(run[:5], "--anchor-every", 2)
    pulse("pin", "s", 1, "good")
    pulse("publish", run[2], "fork", "--base", "s@good")
    pulse("unpin", "s", "good")
    pulse("publish", run[3], "fork", "--base", "s@1", "--anchor", "--state", "restarted")
    pulse("publish", run[4], "second", "--base", "fork")
    assert stored_bytes(tmp_path / "fork") + stored_bytes(tmp_path / "second") < DENSE / 10
    assert "another base" in pulse.fails("publish", run[3], "fork", "--base", "s@2", "--takeover")

    keep_little = "--keep-versions", 1, "--keep-anchors", 1
    assert pulse.json("gc", "s", *keep_little)["patches"] == [2, 3, 4]
    with StaticServer(tmp_path) as server:
        pulse("pull", f"{server.url}/second", "out")
    assert files_of(tmp_path / "out") == files_of(run[4])

    # The pin outlasts `detach`, for the replicas that do not have the copy yet.
    (pin,) = pulse.json("status", "s")["pins"]
    assert pin in pulse("detach", "fork").stderr and pin in pulse("status", "fork").stdout
    assert pulse.json("gc", "s", *keep_little)["patches"] == []
    pulse("unpin", "s", pin)
    assert pulse.json("gc", "s", *keep_little)["patches"] == [0, 1]
    assert pulse.json("verify", "second")["ok"]


def test_each_fork_has_its_own_pin_unless_it_does_not_use_the_parent(pulse, publish, run, tmp_path):
    publish(run[:1])
    (unrelated,) = write_run(tmp_path / "unrelated", 1, seed=5)
    write_safetensors(tmp_path / "adapter/model.safetensors", {"a": ("U8", [1], b"1")})
    pulse("publish", unrelated, "far", "--base", "s@0")
    pulse("publish", run[1], "full", "--base", "s@0", "--full")
    pulse.fails("publish", "adapter", "refused", "--base", "s@0", code="wrong_base")
    assert not pulse.json("status", "s")["pins"]
    pulse("publish", run[1], "fork", "--base", "s@0")
    (tmp_path / "fork").rename(tmp_path / "moved")
    pulse("publish", run[2], "fork", "--base", "s@0")
    assert len(pulse.json("status", "s")["pins"]) == 2


def test_a_parent_elsewhere_is_read_only_if_the_worker_names_it(pulse, publish, run, tmp_path):
    publish(run[:2])
    assert "as their seed" in pulse("publish", run[2], "deep/fork", "--base", "s@1").stderr
    assert str(tmp_path) not in (tmp_path / "deep/fork/versions/000000000000.json").read_text()
    assert "does not lie beside" in pulse.fails("pull", "deep/fork", "out", code="wrong_base")
    for number, seed in enumerate(("s", run[1])):
        pulse("pull", "deep/fork", number, "--seed", seed)
        assert files_of(tmp_path / f"{number}") == files_of(run[2])


def test_a_fork_in_a_bucket(pulse, remote, run, tmp_path):
    fork = f"{remote.location}-fork"
    pulse("publish", run[0], remote.location, **remote.direct)
    remote.proxy.inject("403", "PUT", "pins/")
    unpinned = "publish", run[1], "--base", f"{remote.location}@0"
    for place in (fork, "elsewhere"):
        error = pulse.fails(*unpinned, place, code="denied", **remote.proxied)
        assert "would break the fork" in error
    assert pulse.json("publish", run[1], fork, "--base", f"{remote.location}@0", **remote.direct)[
        "on_base"
    ]
    pulse("pull", fork, "out", **remote.direct)
    assert files_of(tmp_path / "out") == files_of(run[1])


def test_a_read_only_parent_is_forked_through_a_pulled_folder(pulse, publish, run, tmp_path):
    publish(run[:1])
    with StaticServer(tmp_path / "s") as parent:
        error = pulse.fails("publish", run[1], "fork", "--base", f"{parent.url}@0", code="denied")
        assert "name the folder as the base" in error
        pulse("pull", parent.url, "base")
        assert pulse.json("publish", run[1], "fork", "--base", "base")["on_base"]
    pulse("pull", "fork", "out", "--seed", "base")
    assert files_of(tmp_path / "out") == files_of(run[1])


def test_a_stream_cannot_name_another_address(pulse, publish, run, hub, machine, tmp_path):
    publish(run[:1])
    pulse("publish", run[1], "fork", "--base", "s@0")
    shutil.copytree(tmp_path / "fork", tmp_path / "deep/fork")
    with StaticServer(tmp_path) as other, StaticServer(tmp_path / "fork") as alone:
        # At the top of a host, a neighbour would be another host.
        rewrite_base(tmp_path / "fork", name="127.0.0.1")
        assert "does not lie beside" in pulse.fails("pull", alone.url, "out", code="wrong_base")
        address = f"{other.url}/s"
        forgeries = [
            {"name": name} for name in ("../s", "..", str(tmp_path / "s"), address, "%2e%2e")
        ]
        on_hub = {"kind": "hub", "name": "org/model", "revision": "a" * 40}
        forgeries += [on_hub | {"name": name} for name in ("../x", address, "a/b?c", "@x/y")]
        forgeries += [on_hub | {"revision": revision} for revision in ("main", "../" * 13 + "a")]
        readers = []
        for number, fields in enumerate(forgeries):
            stream = shutil.copytree(tmp_path / "deep/fork", tmp_path / f"deep/{number}")
            rewrite_base(stream, **fields)
            readers.append(pulse.start("pull", stream, f"out-{number}", env=machine("w")))
        for reader in readers:
            assert reader.wait() == 1 and "is missing or impossible" in reader.stderr
        assert not other.requests and not hub.requests
    # A checkpoint's name is never opened.
    rewrite_base(tmp_path / "fork", kind="checkpoint", name=str(run[0]))
    pulse.fails("pull", "fork", "out", code="wrong_base")
