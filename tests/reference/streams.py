"""A plain reader of a folder stream, from docs/reference/format.md. `openssl` checks signatures."""

import json
import struct
import subprocess
import tempfile
from pathlib import Path

from .codecs import ByteReader, crc64, require
from .patches import apply_index, read_blob, sha256


def check_signature(message, signature, key_file):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "message").write_bytes(message)
        Path(folder, "signature").write_bytes(signature)
        command = ["openssl", "pkeyutl", "-verify", "-pubin", "-rawin", "-inkey", key_file]
        command += ["-in", "message", "-sigfile", "signature"]
        verdict = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    require(verdict.returncode == 0, "wrong signature")


def read_base_table(data):
    """Yields each tensor's name, type, CRC and SHA-256."""
    reader = ByteReader(data)
    require(reader.take(8) == b"PULSEBM\x01", "not the table of a base")
    for _ in range(reader.varint()):
        name, dtype = read_blob(reader).decode(), read_blob(reader).decode()
        shape = [reader.varint() for _ in range(reader.varint())]
        yield name, (dtype, shape), struct.unpack("<Q", reader.take(8))[0], reader.take(32)
        read_blob(reader)


class Stream:
    def __init__(self, folder, key_file, seed=None):
        """`seed` is a Checkpoint with the tensors of the stream's base model."""
        self.folder, self.key_file, self.seed = folder, key_file, seed

    def record(self, key, kind):
        data = (self.folder / key).read_bytes()
        record = json.loads(data)
        needs_base = "base_model" in record or (record.get("data") or {}).get("on_base")
        opening = b'{"pulse":"%s","format":%d,' % (
            kind.encode(),
            2 if needs_base or kind == "base-copy" else 1,
        )
        require(data.startswith(opening), "not such a record")
        require(sha256(data[: data.rindex(b',"checksum"')]).hex() == record["checksum"], "damaged")
        if kind != "base-copy":
            signed = data[: data.rindex(b',"signature"')]
            check_signature(signed, bytes.fromhex(record["signature"]), self.key_file)
        return record | {"hash": sha256(data).hex()}

    def manifest(self, version):
        return self.record(f"versions/{version:012}.json", "manifest")

    def apply(self, base, payload):
        def read(name, expected):
            data = (self.folder / "data" / payload["folder"] / name).read_bytes()
            require(sha256(data) == expected, f"{name} is damaged")
            return data

        pieces = enumerate(payload["index"])
        index = b"".join(read(f"index-{n}", bytes.fromhex(piece["sha256"])) for n, piece in pieces)
        return apply_index(base, index, read, self.base_model() if payload.get("on_base") else None)

    def base_model(self):
        """From the seed, the stream's own copy, or the neighbour that it is a fork of."""
        model = self.manifest(0)["base_model"]
        key = f"base/{model['table']['sha256']}"
        table = (self.folder / key).read_bytes()
        require(sha256(table).hex() == model["table"]["sha256"], "the table is damaged")
        if self.seed is not None:
            source = self.seed
        elif (self.folder / f"{key}.json").exists():
            source = self.apply(None, self.record(f"{key}.json", "base-copy")["data"])
        else:
            require(model["kind"] == "stream", "the base is not at hand")
            parent = Stream(self.folder.parent / model["name"], self.key_file)
            require(
                parent.manifest(model["version"])["hash"] == model["manifest"], "another parent"
            )
            source = parent.restore(model["version"])
        tensors = {}
        for name, kind, crc, expected in read_base_table(table):
            found_kind, data = source.typed_data()[name]
            require((found_kind, crc64(data), sha256(data)) == (kind, crc, expected), "wrong base")
            tensors[name] = kind, data
        return tensors

    def crcs(self, version):
        """None if the version has no list."""
        manifest = self.manifest(version)
        if not manifest.get("crcs"):
            return None
        data = (self.folder / "crcs" / manifest["data"]["folder"]).read_bytes()
        require(data.startswith(b"PULSECR\x01"), "not a list of CRCs")
        return [crc for (crc,) in struct.iter_unpack("<Q", data[8:])]

    def restore(self, version):
        manifest, anchor_key = self.manifest(version), f"anchors/{version:012}.json"
        if manifest["base"] is None:
            result = self.apply(None, manifest["data"])
        elif manifest["anchor_started"] == version and (self.folder / anchor_key).exists():
            anchor = self.record(anchor_key, "anchor")
            require(anchor["manifest"] == manifest["hash"], "another version's anchor")
            result = self.apply(None, anchor["data"])
        else:
            require(self.manifest(version - 1)["hash"] == manifest["previous"], "another history")
            result = self.apply(self.restore(version - 1), manifest["data"])
        state = {"digest": result.digest().hex(), "files": result.files_hash().hex()}
        require(state == manifest["target"], "wrong result")
        return result
