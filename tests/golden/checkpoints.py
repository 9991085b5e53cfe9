"""The weights behind the golden files.

The large pair is not stored, only its patches, so what makes it must never change. It comes from
SHAKE-256 by integer arithmetic, and so from no library's random numbers.
"""

import hashlib

import numpy as np

from harness import write_safetensors

STEPS = 4
# Each kind of lane, as the bytes of an element and the bits of its exponent and mantissa.
LANES = {
    "BF16": (2, 8, 7),
    "F16": (2, 5, 10),
    "F32": (4, 8, 23),
    "F8_E5M2": (1, 5, 2),
    "F8_E4M3": (1, 4, 3),
    "U8": (1, 0, 0),
    "I16": (2, 0, 0),
    "I32": (4, 0, 0),
    "I64": (8, 0, 0),
}


def noise(name, count):
    return np.frombuffer(hashlib.shake_256(name.encode()).digest(8 * count), "<u8").copy()


def weights_at(step, dtype, shape, one_in):
    """As under RL, small weights move more often and further, and every eighth row never moves."""
    size, exponent_bits, mantissa_bits = LANES[dtype]
    count = shape[0] * shape[1]
    bits = noise(dtype, count)
    # Each octave down holds half as many weights.
    depth = sum(((bits >> 40) % (2 << octave) == 0).astype("<u8") for octave in range(9))
    if exponent_bits:
        exponent = (1 << exponent_bits - 1) + 2 - depth
        sign = bits >> 63 << exponent_bits + mantissa_bits
        bits = sign | exponent << mantissa_bits | bits % (1 << mantissa_bits)
    for earlier in range(step):
        draw = noise(f"{dtype} {earlier}", count)
        moves = (draw % (2 * one_in) <= depth) & (np.arange(count) // shape[1] % 8 != 7)
        distance = (1 + (draw >> 32) % (1 + depth * depth)) * moves
        bits = np.where(draw >> 63, bits + distance, bits - distance)
    return dtype, shape, bits.astype(f"<u{size}").tobytes()


def small_tensors(step):
    tensors = {dtype.lower(): weights_at(step, dtype, (4, 16), one_in=20) for dtype in LANES}
    return tensors | {"bf16": weights_at(step, "BF16", (10, 30), one_in=40)}


def write_checkpoints(folder):
    """Step 2 changes a side file and the shards."""
    for step in range(STEPS):
        first = small_tensors(step) | {"empty": ("F32", (3, 0), b"")}
        second = {
            "count": ("I64", (), bytes([step] * 8)),
            "flags": ("U8", (3,), b"abc"),
            "packed": ("F4", (4, 32), weights_at(step, "U8", (4, 16), one_in=20)[2]),
        }
        checkpoint = folder / str(step)
        if step < 2:
            write_safetensors(checkpoint / "model.safetensors", second | first, {"format": "pt"})
            (checkpoint / "notes.txt").write_text("Removed at step 2.\n")
        else:
            write_safetensors(checkpoint / "model.safetensors", first)
            write_safetensors(checkpoint / "head/model.safetensors", second)
        (checkpoint / "config.json").write_text(
            f'{{"model_type": "golden", "stage": {step // 2}}}\n'
        )


def zeros_at(step, dtype, count, new_lanes):
    lanes = np.zeros(count, f"<u{LANES[dtype][0]}")
    if step:
        lanes[list(new_lanes)] = list(new_lanes.values())
    return dtype, (count,), lanes.tobytes()


def corners_at(step):
    """What weights seldom show: the longest gaps and distances, and zeros among padding."""
    tensors = {
        "far_f32": zeros_at(step, "F32", 65_536, {65_535: 0xFFFF_FFFF}),
        "far_u8": zeros_at(step, "U8", 262_144, {262_143: 0x80}),
        "one_class": zeros_at(step, "F8_E4M3", 262_144, {0: 1}),
    }
    for dtype, (size, *_) in LANES.items():
        minus_zero = 1 << 8 * size - 1
        for count in (17, 18, 19):  # The states hold 18 directions.
            new_lanes = {699 - 37 * i: minus_zero if i % 3 == 1 else 1 for i in range(count)}
            tensors[f"zeros_{dtype.lower()}_{count}"] = zeros_at(step, dtype, 700, new_lanes)
    # New tensors are dense: these have Huffman-coded planes, and planes for zstd.
    if step:
        tensors["added"] = weights_at(0, "BF16", (4, 128), one_in=1)
        tensors["ramps"] = "I32", (1024,), (np.arange(1024, dtype="<u4") % 64).tobytes()
    return tensors


def write_large_pair(folder):
    """Large enough for every lane to be coded sparsely, and for a tensor to span chunks."""
    shapes = {dtype: (32, 256) for dtype in LANES if dtype != "I64"} | {"BF16": (600, 500)}
    pair = folder / "old", folder / "new"
    for step, checkpoint in enumerate(pair):
        tensors = {d.lower(): weights_at(step, d, shape, one_in=200) for d, shape in shapes.items()}
        write_safetensors(checkpoint / "model.safetensors", tensors | corners_at(step))
    return pair
