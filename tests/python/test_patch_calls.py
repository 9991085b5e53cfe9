import ml_dtypes
import numpy as np
import pytest
import torch
from numpy_weights import raw, weights
from safetensors.torch import save_file
from torch_weights import Policy, bits, nudge, served

import pulse_rl

TORCH_DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "float4_e2m1fn_x2"),
        *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    )
    if hasattr(torch, name)
]


def random_bits(seed):
    generator = torch.Generator().manual_seed(seed)
    state = {"scalar": torch.tensor(float(seed)), "empty": torch.zeros(3, 0)}
    for dtype in TORCH_DTYPES:
        top = 2 if dtype == torch.bool else 256
        data = torch.randint(top, (6, 64), dtype=torch.uint8, generator=generator)
        state[f"é/{dtype}"] = data.view(dtype)
    return state


@pytest.mark.parametrize("codec", ["context", "values", "values-lz4", "dense"])
def test_arrays_round_trip(codec):
    patch = pulse_rl.diff(weights(0), weights(1), codec=codec)
    target = weights(0)
    pulse_rl.apply(patch, target)
    assert raw(target) == raw(weights(1))
    info = pulse_rl.inspect_patch(patch)
    assert (info.codec, info.bytes) == (codec, len(patch))
    assert info.digest == pulse_rl.digest(weights(1))


def test_a_patch_counts_its_changes_and_is_small():
    info = pulse_rl.inspect_patch(pulse_rl.diff(weights(0), weights(1)))
    assert (info.changed, info.elements) == (400, 40_074)
    assert info.bytes < info.dense_bytes / 30


def test_every_dtype_has_the_digest_of_its_safetensors_file(tmp_path):
    for seed in (0, 1):
        save_file(random_bits(seed), tmp_path / f"{seed}.safetensors")
    before, after, patch = (tmp_path / name for name in ("0.safetensors", "1.safetensors", "patch"))
    info = pulse_rl.diff_files(before, after, patch)
    assert info == pulse_rl.inspect_patch(patch)
    assert pulse_rl.apply_files(before, patch, before).digest == pulse_rl.digest(random_bits(1))
    assert before.read_bytes() == after.read_bytes()

    target = random_bits(0)
    pulse_rl.apply(pulse_rl.diff(random_bits(0), random_bits(1)), target)
    assert bits(target) == bits(random_bits(1))


def test_numpy_and_torch_agree_whatever_the_strides_and_byte_order():
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    expected = pulse_rl.digest({"w": torch.from_numpy(values)})
    for array in (values, np.asfortranarray(values), values.astype(">f4")):
        assert pulse_rl.digest({"w": array}) == expected
    assert pulse_rl.digest({"w": values[::-1]}) != expected
    assert pulse_rl.digest({"w": values.astype(ml_dtypes.bfloat16)}) == pulse_rl.digest(
        {"w": torch.from_numpy(values).bfloat16()}
    )


def test_a_lazy_conjugate_is_read_by_its_values():
    values = torch.randn(5, dtype=torch.complex64).conj()
    assert pulse_rl.digest({"w": values}) == pulse_rl.digest({"w": values.resolve_conj()})


@pytest.mark.parametrize("layout", [np.asfortranarray, lambda array: array.astype(">f4")])
def test_apply_writes_arrays_of_any_layout(layout):
    old = np.arange(24, dtype=np.float32).reshape(4, 6)
    target = {"w": layout(old)}
    pulse_rl.apply(pulse_rl.diff({"w": old}, {"w": -old}), target)
    assert target["w"].astype("<f4").tobytes() == (-old).tobytes()


@pytest.mark.parametrize(
    "snapshot", [served, lambda m: {k: v.clone() for k, v in m.state_dict().items()}]
)
def test_tied_modules_round_trip(snapshot):
    model, worker = served(Policy()), served(Policy())
    before = snapshot(model)
    nudge(model, 1)
    patch = pulse_rl.diff(before, model)
    for target in (worker, before):
        pulse_rl.apply(patch, target)
        assert bits(target) == bits(model)


def test_a_patch_that_parts_a_tie_is_refused():
    untied, tied = Policy(tied=False), Policy()
    untied.load_state_dict(tied.state_dict())
    before = served(untied)
    nudge(untied, 1)
    target = served(tied)
    with pytest.raises(pulse_rl.InvalidArgumentError, match="untie them"):
        pulse_rl.apply(pulse_rl.diff(before, served(untied)), target)
    assert bits(target) == bits(served(tied))


def test_a_wrong_base_or_a_damaged_patch_changes_nothing():
    patch = pulse_rl.diff(weights(0), weights(1))
    target = weights(2)
    with pytest.raises(pulse_rl.WrongBaseError):
        pulse_rl.apply(patch, target)
    assert raw(target) == raw(weights(2))
    target = weights(0)
    with pytest.raises(pulse_rl.CorruptError):
        pulse_rl.apply(patch[:-1], target)
    assert raw(target) == raw(weights(0))


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        ({"w": [1.0]}, pulse_rl.InvalidArgumentError, "'w' is a list"),
        ({1: np.zeros(1)}, pulse_rl.InvalidArgumentError, "str names"),
        (np.zeros(3), pulse_rl.InvalidArgumentError, "not a ndarray"),
        ("model.safetensors", pulse_rl.InvalidArgumentError, "not a str"),
        ([("w", np.zeros(1))] * 2, pulse_rl.InvalidArgumentError, "two tensors are named 'w'"),
        ({"w": torch.zeros(1, device="meta")}, pulse_rl.InvalidArgumentError, "meta device"),
        ({"w": np.zeros(1, np.complex128)}, pulse_rl.UnsupportedError, "complex128"),
        ({"w": torch.eye(2).to_sparse()}, pulse_rl.UnsupportedError, "sparse"),
    ],
)
def test_what_is_not_weights_is_refused(given, error, cause):
    with pytest.raises(error, match=cause):
        pulse_rl.digest(given)


@pytest.mark.parametrize("target", [np.broadcast_to(np.float32(0), 4), torch.zeros(1).expand(4)])
def test_a_target_that_cannot_be_written_is_refused(target):
    patch = pulse_rl.diff({"w": np.zeros(4, np.float32)}, {"w": np.arange(4, dtype=np.float32)})
    with pytest.raises(pulse_rl.InvalidArgumentError, match="read-only"):
        pulse_rl.apply(patch, {"w": target})
