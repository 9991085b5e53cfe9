"""Bad checkpoints and patches are refused by name, with nothing changed."""

import hashlib
import json
import pickle
import resource
import struct

import pytest
from checkpoint_files import (
    CODECS,
    Workspace,
    entry,
    folder_of,
    framed,
    model,
    read,
    safetensors,
    stepped,
    weights,
    write,
)

GOOD = safetensors({"w": weights(100)})
FOUR = entry("U8", [4], 0, 4)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
GGUF = b"GGUF" + struct.pack("<IQQ", 3, 123, 0)
SHARD = "model-00002-of-00002.safetensors"

# By the words that the error must hold.
BAD_CHECKPOINTS = {
    "limit of 100000000": struct.pack("<Q", 100_000_001) + b"{}",
    "overlap": framed({"a": FOUR, "b": entry("U8", [4], 2, 6)}, bytes(6)),
    "hole": framed({"a": FOUR, "b": entry("U8", [4], 6, 10)}, bytes(10)),
    "duplicate": framed(f'{{"a":{json.dumps(FOUR)},"a":{json.dumps(FOUR)}}}', bytes(4)),
    "trailing": GOOD + b"\0",
    "overflows": framed({"a": entry("F32", [2**32, 2**32], 0, 0)}),
    "unknown dtype": framed({"a": entry("F3", [8], 0, 3)}, bytes(3)),
    "truncated, at": GOOD[:-1],
    "truncated inside its header": GOOD[:20],
    "is empty": b"",
    "Git LFS pointer": {"model.safetensors": LFS_POINTER},
    "HTML": b"<!DOCTYPE html><title>404</title>",
    "pickle or zip": pickle.dumps({"w": [1.0] * 9}, protocol=2),
    "'pytorch_model.bin' is a pickle": {"pytorch_model.bin": b"PK\3\4" + bytes(60)},
    "is a GGUF file;": GGUF,
    "'q4.gguf' is a GGUF file": {"q4.gguf": GGUF},
    f"'{SHARD}', which is missing": {
        name: data for name, data in folder_of(model(), 2).items() if name != SHARD
    },
    "give one checkpoint": {"checkpoint-500/model.safetensors": GOOD},
}


@pytest.fixture
def here(pulse, tmp_path):
    return Workspace(pulse, tmp_path)


def little_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))


@pytest.mark.parametrize("words", BAD_CHECKPOINTS)
def test_a_bad_checkpoint(here, words):
    here.pair(GOOD, GOOD)
    write(here / "bad", BAD_CHECKPOINTS[words])
    here.refuses("diff", "old", "bad", "-o", "patch", saying=words)
    here.refuses("diff", "bad", "new", "-o", "patch", saying=words)
    here.refuses("apply", "bad", "patch", "-o", "out", saying=words)
    here.refuses("verify", "bad", saying=words)


@pytest.mark.parametrize("words", BAD_CHECKPOINTS)
def test_a_bad_checkpoint_is_not_published(here, words):
    here.publish(write(here / "good", GOOD))
    write(here / "bad", BAD_CHECKPOINTS[words])
    here.refuses("publish", "bad", "stream", "--state", "state", saying=words)
    assert here.publish("good")["version"] == 1


def damaged(whole, stride):
    """Cut short, with a bit flipped, with a huge number written in, and with a byte more."""
    for at in [*range(0, len(whole), stride), len(whole) - 1]:
        yield whole[:at]
        yield whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
        yield whole[:at] + b"\xff" * 7 + b"\x7f" + whole[at + 8 :]
    yield whole + b"\0"


@pytest.mark.parametrize("codec", CODECS)
def test_a_damaged_patch(here, codec):
    tensors = {"w": weights(150)}
    write(here / "old", safetensors(tensors))
    write(here / "new", safetensors(stepped(tensors)))
    here.ok("diff", "old", "new", "-o", "patch", "--codec", codec)
    here.ok("apply", "old", "patch", "-o", "out", "--threads", "1", preexec_fn=little_memory)
    whole = read(here / "patch")
    for patch in damaged(whole, stride=len(whole) // 10 | 1):
        write(here / "patch", patch)
        for words in (["info", "patch"], ["apply", "old", "patch", "-o", "old", "--threads", "1"]):
            here.refuses(*words, saying="patch", preexec_fn=little_memory)


def with_index(patch, edit):
    """The patch with an edited index, and a checksum that is right."""
    (size,) = struct.unpack("<Q", patch[-40:-32])
    index = edit(patch[-40 - size : -40])
    body = patch[: -40 - size] + index + struct.pack("<Q", len(index))
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize(
    ("path", "words"), [(b"../x", "leads out"), (b".x/y", "starts with a dot")], ids=str
)
def test_a_patch_that_names_a_path_outside_the_checkpoint(here, path, words):
    here.pair({"m.safetensors": GOOD}, {"m.safetensors": GOOD, "ab/c": b"text"})
    patch = with_index(read(here / "patch"), lambda index: index.replace(b"ab/c", path))
    write(here / "patch", patch)
    here.refuses("apply", "old", "patch", "-o", "out", saying=words)


def test_a_patch_whose_index_claims_huge_sizes(here):
    here.pair(GOOD, safetensors(stepped({"w": weights(100)}), {"step": "1"}))
    whole = read(here / "patch")
    (size,) = struct.unpack("<Q", whole[-40:-32])
    refused = 0
    for at in range(size):
        huge = with_index(whole, lambda i, at=at: i[:at] + b"\xff" * 5 + b"\x7f" + i[at + 1 :])
        write(here / "patch", huge)
        words = ["apply", "old", "patch", "-o", f"out{at}", "--threads", "1"]
        done = here.pulse(*words, status=None, preexec_fn=little_memory)
        # A few numbers only describe the step, and do not change the result.
        if done.returncode == 0:
            assert read(here / f"out{at}") == read(here / "new")
        else:
            assert done.returncode == 1 and "'patch'" in done.stderr, done.stderr
            refused += 1
    assert refused > size - 10


def test_a_damaged_manifest(here):
    here.pair(folder_of(model()), folder_of(stepped(model())))
    here.publish("old")
    here.ok("pull", "stream", "out")
    here.publish("new")
    manifest = here / "stream/versions/000000000001.json"
    whole = read(manifest)
    # Only a few, since a reader waits and tries again each time.
    for text in list(damaged(whole, stride=len(whole) // 2))[3:5]:
        write(manifest, text)
        here.refuses("pull", "stream", "out", "--version", "1")
    write(manifest, whole)
    here.ok("pull", "stream", "out")
    assert read(here / "out") == read(here / "new")


def test_a_file_that_is_not_a_patch(here):
    here.pair(GOOD, GOOD)
    here.refuses("info", "new", saying="not a PULSE patch")
    here.refuses("apply", "patch", "old", "-o", "out", saying="is a PULSE patch")
    here.refuses("apply", "old", "absent", "-o", "out", saying="absent")


@pytest.mark.parametrize("codec", CODECS[:-1])
def test_the_wrong_base(here, codec):
    old = model()
    here.pair(folder_of(old), folder_of(stepped(old)))
    here.ok("diff", "old", "new", "-o", "patch", "--codec", codec)
    name = next(iter(old))
    others = [
        folder_of(old | stepped({name: old[name]}, seed=7)),
        folder_of(old | {name: ("F16", *old[name][1:])}),
        folder_of(old | {"more": weights(1)}),
        folder_of(old) | {"config.json": b"{}"},
        folder_of(old) | {"tokenizer.json": b"{}"},
    ]
    for number, other in enumerate(others):
        base = write(here / f"other{number}", other)
        here.refuses("apply", base, "patch", "-o", base, code="wrong_base")
    here.refuses("apply", "old", "patch", "patch", "-o", "out", code="wrong_base")
    here.ok("apply", "old", "patch", "-o", "old")
    here.refuses("apply", "old", "patch", "-o", "old", saying="already")


def test_an_output_never_replaces_an_input(here):
    here.pair(GOOD, safetensors({}))
    here.refuses("diff", "old", "new", "-o", "new", saying="also an input", status=2)
    here.refuses("apply", "old", "patch", "-o", "patch", saying="also an input", status=2)
