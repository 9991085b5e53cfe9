"""Every kind of checkpoint comes back byte for byte, under every codec and through a stream."""

import itertools
import json
import struct

import pytest
from checkpoint_files import (
    BITS,
    CODECS,
    INDEX,
    Workspace,
    folder_of,
    model,
    noise,
    read,
    safetensors,
    stepped,
    weights,
    write,
)


def two_steps(tensors, **options):
    return [safetensors(tensors, **options), safetensors(stepped(tensors), **options)]


def every_dtype():
    return two_steps({dtype: noise(dtype, [12, 67], seed) for seed, dtype in enumerate(BITS)})


def special_floats():
    """Each of the zeros, smallest values, largest, infinities and NaNs turns into each other."""
    steps = [{}, {}]
    formats = {"F8_E5M2": ("B", 2), "F16": ("H", 10), "BF16": ("H", 7), "F32": ("I", 23)}
    for dtype, (code, mantissa) in (formats | {"F8_E4M3": ("B", 3), "F64": ("Q", 52)}).items():
        sign = 1 << BITS[dtype] - 1
        infinity = sign - (1 << mantissa)
        values = [0, 1, infinity - 1, infinity, infinity + 1, sign - 1]
        pairs = list(itertools.product(values + [sign | value for value in values], repeat=2))
        # Mostly unchanged, or the codecs would store the tensor whole.
        filler = noise(dtype, [20_000])[2]
        for tensors, side in zip(steps, zip(*pairs, strict=True), strict=True):
            data = struct.pack(f"<{len(side)}{code}", *side)
            tensors[dtype] = dtype, [20_000 + len(side)], data + filler
    return [safetensors(tensors) for tensors in steps]


def only_a_zeros_sign():
    return [safetensors({"w": ("BF16", [2], b"\0\0\0" + top)}) for top in (b"\0", b"\x80")]


def odd_shapes_and_names():
    tensors = {
        "scalar": noise("F32", []),
        "a.b/../c": noise("BF16", [0]),
        "": noise("I64", [3, 0]),
        '重み "é"\n😀': noise("F16", [1, 5, 1]),
    }
    raw = two_steps(tensors, spell=lambda header: json.dumps(header, ensure_ascii=False))
    return [*raw, safetensors(tensors)]


def no_tensors():
    empty = safetensors({})
    return [empty, safetensors({}, {"step": "1"}), safetensors({"w": weights(9)}), empty]


def unaligned():
    tensors = {"three": noise("U8", [3]), "w": weights(300_001), "x": noise("F32", [999])}
    odd, even = (lambda header, n=n: json.dumps(header).ljust(n) for n in (1001, 1002))
    return [*two_steps(tensors, spell=odd), safetensors(tensors, spell=even)]


def loose_headers():
    first = model()
    second = dict(reversed(stepped(first).items()))
    return [
        safetensors(first, {"step": "9"}),
        safetensors(second, {"step": "10"}, lambda h: json.dumps(h, indent=3, sort_keys=True)),
        safetensors(first, None, lambda h: f" {json.dumps(h, separators=(',', ':'))}\r\n  "),
    ]


def tensors_come_and_go():
    old = {name: weights(60_000, seed) for seed, name in enumerate("abcde")}
    new = stepped(old)
    del new["a"]
    new["b"] = "BF16", [300, 200], new["b"][2]
    new["c"] = "F16", *new["c"][1:]
    new["d"] = weights(70_000)
    new["f"] = noise("I32", [500])
    return [safetensors(old), safetensors(new)]


def nothing_changes():
    return [safetensors(model())] * 2


def everything_changes():
    return [
        safetensors({"w": weights(400_000, seed), "n": noise("U16", [99_999], seed)})
        for seed in (1, 2)
    ]


def reshards():
    first = model()
    second = stepped(first)
    return [folder_of(first, 3), folder_of(second, 1), folder_of(stepped(second, 2), 2)]


def side_files_and_subfolders():
    first = folder_of(model(), 2)
    vae = {"layers.0.weight": weights(999)}
    extras = {"vae/model.safetensors": safetensors(vae), "old/a b é.txt": b"x", "empty": b""}
    second = first | {
        "vae/model.safetensors": safetensors(stepped(vae)),
        "old": b"a file where a folder was",
        "config.json": b'\xef\xbb\xbf{"model_type": "test"}\r\n',
        INDEX: b"\xef\xbb\xbf" + first[INDEX].replace(b"\n", b"\r\n"),
    }
    return [first | extras, second, first | extras]


HISTORIES = [
    every_dtype,
    special_floats,
    only_a_zeros_sign,
    odd_shapes_and_names,
    no_tensors,
    unaligned,
    loose_headers,
    tensors_come_and_go,
    nothing_changes,
    everything_changes,
    reshards,
    side_files_and_subfolders,
]


@pytest.fixture
def here(pulse, tmp_path):
    return Workspace(pulse, tmp_path)


def write_history(here, history):
    suffix = ".safetensors" if isinstance(history[0], bytes) else ""
    return [write(here / f"step{i}{suffix}", step) for i, step in enumerate(history)]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("make", HISTORIES)
def test_diff_and_apply(here, make, codec):
    history = make()
    steps = write_history(here, history)
    patches = []
    for old, new in itertools.pairwise(steps):
        patches.append(f"{new.stem}.patch")
        made = here.ok("diff", old, new, "-o", patches[-1], "--codec", codec)
        info = here.ok("info", patches[-1])
        assert (info["codec"], info["bytes"]) == (codec, (here / patches[-1]).stat().st_size)
        applied = here.ok("apply", old, patches[-1], "-o", f"out-{new.name}")
        assert read(here / f"out-{new.name}") == read(new)
        assert made["digest"] == info["digest"] == applied["digest"]
    here.ok("apply", steps[0], *patches, "-o", steps[0])
    assert read(steps[0]) == history[-1]


@pytest.mark.parametrize("make", HISTORIES)
def test_verify_gives_the_digests_that_a_patch_names(here, make):
    old, new = write_history(here, make())[:2]
    made = here.ok("diff", old, new, "-o", "patch")
    assert here.ok("verify", old)["digest"] == made["base_digest"]
    assert here.ok("verify", new)["digest"] == made["digest"]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("make", HISTORIES)
def test_publish_and_pull(here, make, codec):
    trees = [{"model.safetensors": step} if isinstance(step, bytes) else step for step in make()]
    for step, tree in zip(write_history(here, trees), trees, strict=True):
        here.publish(step, "--codec", codec)
        here.ok("pull", "stream", "follower")
        assert read(here / "follower") == tree
    here.ok("pull", "stream", "newcomer")
    assert read(here / "newcomer") == trees[-1]
    assert here.ok("verify", "follower")["version"] == len(trees) - 1
    assert here.ok("verify", "stream")["restored"] == len(trees)


def test_lone_files_with_a_name_for_each_step_are_patched(here):
    history = two_steps(model())
    sizes = [here.publish(step)["bytes"] for step in write_history(here, history)]
    here.ok("pull", "stream", "out")
    assert list(read(here / "out").values()) == [history[-1]]
    assert sizes[1] < sizes[0] / 20


@pytest.mark.parametrize("codec", CODECS[:-1])
@pytest.mark.parametrize("make", [tensors_come_and_go, nothing_changes, everything_changes])
def test_a_patch_is_never_much_larger_than_an_anchor(here, make, codec):
    old, new = write_history(here, make())
    anchor = here.ok("diff", old, new, "-o", "anchor", "--codec", "dense")["bytes"]
    size = here.ok("diff", old, new, "-o", "patch", "--codec", codec)["bytes"]
    assert size <= (1024 if make is nothing_changes else anchor * 1.02 + 1024)


@pytest.mark.parametrize("make", [reshards, loose_headers, unaligned])
def test_moving_tensors_about_keeps_patches_small(here, make):
    steps = write_history(here, make())
    anchor = here.publish(steps[0])["bytes"]
    for old, new in itertools.pairwise(steps):
        assert here.ok("diff", old, new, "-o", "patch")["bytes"] < anchor / 20
        assert here.publish(new)["bytes"] < anchor / 20
