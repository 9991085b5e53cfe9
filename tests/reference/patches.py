"""A plain reader of the patch format, from docs/reference/format.md."""

import bisect
import hashlib
import itertools
import json
import struct
from dataclasses import dataclass, field

import zstandard

from .codecs import ByteReader, crc64, decode_group, require

CHUNK_BYTES = 262_144
HAS_BASE, WEIGHTS_ONLY, HAS_SHA256, ON_BASE_MODEL = 1, 4, 8, 16


def sha256(data):
    return hashlib.sha256(data).digest()


def checksum(data):
    blocks = (data[at : at + 2**20] for at in range(0, len(data), 2**20))
    return sha256(b"".join(sha256(block) if len(block) == 2**20 else block for block in blocks))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def blob(text):
    return varint(len(text.encode())) + text.encode()


def read_blob(reader):
    return reader.take(reader.varint())


def header_size(file):
    return 8 + struct.unpack_from("<Q", file)[0]


@dataclass
class Checkpoint:
    table: dict = field(default_factory=dict)
    data: dict = field(default_factory=dict)

    @classmethod
    def from_files(cls, files):
        checkpoint = cls(dict(files))
        for path in checkpoint.weight_files():
            checkpoint.table[path] = files[path][: header_size(files[path])]
        for name, (path, entry) in checkpoint.tensors().items():
            begin, end = entry["data_offsets"]
            checkpoint.data[name] = files[path][header_size(files[path]) :][begin:end]
        return checkpoint

    def weight_files(self):
        return sorted(
            (path for path in self.table if path.endswith(".safetensors")), key=str.encode
        )

    def tensors(self):
        """Each tensor's file and header entry, in name order."""
        found = {}
        for path in self.weight_files():
            for name, entry in json.loads(self.table[path][8:]).items():
                if name != "__metadata__":
                    in_folder = path[: path.rfind("/") + 1] + name
                    found[f"{path}:{name}" if in_folder in found else in_folder] = path, entry
        return {name: found[name] for name in sorted(found, key=str.encode)}

    def types(self):
        return {
            name: (entry["dtype"], entry["shape"]) for name, (_, entry) in self.tensors().items()
        }

    def typed_data(self):
        return {name: (kind, self.data[name]) for name, kind in self.types().items()}

    def files(self):
        files = dict(self.table)
        in_file_order = sorted(self.tensors().items(), key=lambda item: item[1][1]["data_offsets"])
        for name, (path, _) in in_file_order:
            files[path] += self.data[name]
        return files

    def digest(self):
        rows = (
            blob(name)
            + blob(dtype)
            + b"".join(map(varint, [len(shape), *shape]))
            + struct.pack("<Q", crc64(self.data[name]))
            for name, (dtype, shape) in self.types().items()
        )
        return sha256(b"".join(rows))

    def files_hash(self):
        rows = (
            blob(path) + bytes([path.endswith(".safetensors")]) + sha256(self.table[path])
            for path in sorted(self.table, key=str.encode)
        )
        return sha256(b"".join(rows))


def edit_table(table, reader):
    for _ in range(reader.varint()):
        path, kind = read_blob(reader).decode(), reader.varint()
        require(kind <= 2 and (path in table) == (kind != 1), "an edit does not fit")
        old = table.pop(path, b"")
        if kind != 0:
            prefix = zstandard.ZstdCompressionDict(old, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
            table[path] = zstandard.ZstdDecompressor(prefix if old else None).decompress(
                read_blob(reader)
            )


def read_groups(reader, read_part):
    """Yields each group's codec, payload and spans."""
    end = 0
    for _ in range(reader.varint()):
        name = read_blob(reader).decode()
        part = ByteReader(read_part(name, reader.take(32) if name else None)[8:])
        for _ in range(reader.varint()):
            codec, payload, spans = reader.take(1)[0], part.take(reader.varint()), []
            for _ in range(reader.varint()):
                jump = reader.varint()
                begin = end - (jump + 1) // 2 if jump % 2 else end + jump // 2
                end = begin + reader.varint()
                spans.append((begin, end))
            yield codec, payload, spans


def cut(spans, sizes):
    """Yields each chunk's tensor, and its range there."""
    names, starts = list(sizes), [0, *itertools.accumulate(sizes.values())]
    for position, end in spans:
        while position < end:
            tensor = bisect.bisect_right(starts, position) - 1
            offset = position - starts[tensor]
            size = min(min(end, starts[tensor + 1]) - position, CHUNK_BYTES - offset % CHUNK_BYTES)
            yield names[tensor], slice(offset, offset + size)
            position += size


def apply_index(base, index, read_part, base_model=None):
    """`read_part(name, hash)` gives a part's bytes, with its magic.

    `base_model` has the type and the bytes of each tensor of a stream's base model, by name.
    """
    reader = ByteReader(index)
    require(reader.take(8) == b"PULSEIX\x01", "not an index of format 1")
    flags, _ = reader.take(2)
    state_size = 32 if flags & WEIGHTS_ONLY else 64
    if flags & HAS_BASE:
        require(
            (base.digest() + base.files_hash()).startswith(reader.take(state_size)), "wrong base"
        )
    else:
        base = Checkpoint()
    state = reader.take(state_size)
    weights_hash = reader.take(32) if flags & HAS_SHA256 else None
    for _ in range(4):
        reader.varint()

    new = Checkpoint(dict(base.table))
    edit_table(new.table, reader)
    require(bool(flags & ON_BASE_MODEL) == (base_model is not None), "not what its record says")
    types = new.types()
    old_tensors = base.typed_data() if base_model is None else base_model
    offsets = {name: entry["data_offsets"] for name, (_, entry) in new.tensors().items()}
    sizes = {name: end - begin for name, (begin, end) in offsets.items()}
    new.data = {name: bytearray(size) for name, size in sizes.items()}
    for codec, payload, spans in read_groups(reader, read_part):
        chunks = list(cut(spans, sizes))
        shapes = [(types[name][0], part.stop - part.start) for name, part in chunks]
        old = [
            bytes(old_tensors[name][1][part])
            if name in old_tensors and old_tensors[name][0] == types[name]
            else None
            for name, part in chunks
        ]
        for (name, part), decoded in zip(
            chunks, decode_group(codec, payload, shapes, old), strict=True
        ):
            new.data[name][part] = decoded
    require((new.digest() + new.files_hash()).startswith(state), "wrong result")
    require(weights_hash in (None, sha256(b"".join(new.data.values()))), "wrong SHA-256")
    return new


def apply_patch(base, patch):
    require(
        patch[:8] == b"PULSEPT\x01" and checksum(patch[:-32]) == patch[-32:], "not a whole patch"
    )
    body = len(patch) - 40 - struct.unpack("<Q", patch[-40:-32])[0]
    return apply_index(base, patch[body:-40], lambda name, expected: patch[:body])
