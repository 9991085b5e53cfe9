"""Makes checkpoints to sync, and compares what arrives."""

import hashlib
import json
import struct

import numpy as np


def write_safetensors(path, tensors, metadata=None):
    """`tensors` maps each name to (dtype, shape, bytes)."""
    header = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name, (dtype, shape, data) in tensors.items():
        end = offset + len(data)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, _, data in tensors.values():
            file.write(data)


def write_run(folder, steps, *, seed=0, rows=256, layers=3):
    """Returns `steps` checkpoint folders, of 2 KiB a row in each layer.

    The weights are BF16. At each step 1% of them move to a neighbouring value, as under RL.
    """
    random = np.random.default_rng(seed)
    shape = (rows, 1024)
    masters = random.standard_normal((layers, *shape), dtype=np.float32) * 0.02
    weights = (masters.view(np.uint32) >> 16).astype(np.uint16)
    checkpoints = [folder / str(step) for step in range(steps)]
    for checkpoint in checkpoints:
        tensors = {
            f"layers.{index}.weight": ("BF16", shape, layer.tobytes())
            for index, layer in enumerate(weights)
        }
        write_safetensors(checkpoint / "model.safetensors", tensors, {"format": "pt"})
        (checkpoint / "config.json").write_text(json.dumps({"num_hidden_layers": layers}))
        moved = random.choice(weights.size, weights.size // 100, replace=False)
        weights.reshape(-1)[moved] += random.choice(np.array([1, 0xFFFF], np.uint16), moved.size)
    return checkpoints


def files_of(folder):
    """The SHA-256 of each file by its relative path, less PULSE's record of a pulled folder."""
    assert folder.is_dir(), f"there is no folder {folder}"
    return {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.name != ".pulse.json"
    }


def flip_bit(path, offset=None):
    """Damages a file in place, by default in its middle."""
    offset = path.stat().st_size // 2 if offset is None else offset
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
