"""Builds checkpoints byte by byte, with no safetensors library, and takes them through `pulse`."""

import json
import math
import struct

import numpy as np

CODECS = ["context", "values", "values-lz4", "dense"]
INDEX = "model.safetensors.index.json"
BITS = {
    "F4": 4,
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0"], 8),
    **dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["I16", "U16", "F16", "BF16"], 16),
    **dict.fromkeys(["I32", "U32", "F32"], 32),
    **dict.fromkeys(["C64", "F64", "I64", "U64"], 64),
}


def noise(dtype, shape, seed=0):
    """A tensor, which here is (dtype, shape, bytes)."""
    return dtype, shape, np.random.default_rng(seed).bytes(math.prod(shape) * BITS[dtype] // 8)


def weights(count, seed=0):
    values = np.random.default_rng(seed).normal(0, 0.02, count).astype("<f4")
    return "BF16", [count], (values.view("<u4") >> 16).astype("<u2").tobytes()


def stepped(tensors, seed=1):
    """The tensors with the low bit flipped in a few bytes of each."""
    random = np.random.default_rng(seed)
    result = {}
    for name, (dtype, shape, data) in tensors.items():
        values = np.frombuffer(data, np.uint8).copy()
        if data:
            values[random.integers(len(data), size=1 + len(data) // 200)] ^= 1
        result[name] = dtype, shape, values.tobytes()
    return result


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def framed(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + data


def safetensors(tensors, metadata=None, spell=json.dumps):
    """A file with its data in the order given."""
    header = {} if metadata is None else {"__metadata__": metadata}
    data = b""
    for name, (dtype, shape, values) in tensors.items():
        header[name] = entry(dtype, shape, len(data), len(data) + len(values))
        data += values
    return framed(spell(header), data)


def model():
    return {f"layers.{i}.weight": weights(30_000, seed=i) for i in range(6)}


def folder_of(tensors, shards=1):
    """A tree, which here maps relative paths to bytes, as transformers would save it."""
    tree = {"config.json": b'{"model_type": "test"}\n'}
    if shards == 1:
        return tree | {"model.safetensors": safetensors(tensors)}
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    where = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        tree[file] = safetensors({name: tensors[name] for name in tensors if where[name] == file})
    return tree | {INDEX: json.dumps({"weight_map": where}, indent=2).encode()}


def write(path, content):
    """Writes bytes as a file, or a tree as a folder."""
    if isinstance(content, bytes):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    else:
        for name, data in content.items():
            write(path / name, data)
    return path


def read(path):
    if path.is_file():
        return path.read_bytes()
    files = (file for file in path.rglob("*") if file.is_file() and file.name != ".pulse.json")
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


class Workspace:
    """The `pulse` fixture together with the folder that it runs in."""

    def __init__(self, pulse, root):
        self.pulse = pulse
        self.root = root

    def __truediv__(self, name):
        return self.root / name

    def ok(self, *words, **settings):
        return self.pulse.json(*words, **settings)

    def refuses(self, *words, saying="", **settings):
        """Checks that the command fails cleanly, and changes nothing."""
        before = self.contents()
        assert saying in self.pulse.fails(*words, **settings)
        assert self.contents() == before

    def contents(self):
        """Less a publisher's state, and the downloads that a pull keeps for its next try."""
        return {
            name: data
            for name, data in read(self.root).items()
            if not name.startswith("state/") and ".pulse/scratch/" not in name
        }

    def publish(self, checkpoint, *words, **settings):
        return self.ok("publish", checkpoint, "stream", "--state", "state", *words, **settings)

    def pair(self, old, new):
        """Writes `old`, `new` and the `patch` between them."""
        write(self / "old", old)
        write(self / "new", new)
        return self.ok("diff", "old", "new", "-o", "patch")
