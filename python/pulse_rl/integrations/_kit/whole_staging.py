"""Gets every tensor of a version from the host's service, and copies them out of its mirror."""

from concurrent.futures import Future
from dataclasses import dataclass

import torch

from pulse_rl import _core
from pulse_rl._arrays import from_bytes, library_shape
from pulse_rl._arrays.dtypes import byte_size
from pulse_rl._arrays.torch_array import torch_dtype
from pulse_rl._errors import StreamReplacedError
from pulse_rl._records import Arrival, TensorInfo
from pulse_rl.integrations._in_place.staging import Stager, Wanted


@dataclass(frozen=True)
class MirroredTensor:
    """Two are equal only if they have the same bytes and the same position."""

    info: TensorInfo
    position: int | None  # Among the slices that were asked for. An empty tensor has none.
    crc: int


@dataclass(frozen=True)
class WholeVersion:
    client: _core.HostClient
    update: _core.SliceUpdate
    arrival: Arrival
    tensors: dict[str, MirroredTensor]

    def copy(self, name: str, device: torch.device | str) -> torch.Tensor | None:
        """None if the host no longer has this version. Otherwise the host now keeps it until the
        client releases it.
        """
        tensor = self.tensors[name]
        dtype, shape = tensor.info.dtype, library_shape(tensor.info)
        if tensor.position is None:
            return torch.empty(shape, dtype=torch_dtype(dtype), device=device)
        if not self.client.hold():
            return None
        mapped = from_bytes(self.update.tensor_of(tensor.position), dtype, "torch")
        copy: torch.Tensor = mapped.view(shape).to(device, copy=True)
        # Had the service died meanwhile, the next could have rewritten a mirror that is in files.
        return copy if self.client.hold() else None


def start_whole(stager: Stager, version: int, digest: str | None) -> Future[WholeVersion]:
    """The slices are the whole tensors. The result is valid until the stager's next job."""

    def stage(client: _core.HostClient) -> WholeVersion | None:
        description = client.describe(version)
        if description is None:
            return None
        found = description.arrival()["digest"]
        if digest not in (None, found):
            raise StreamReplacedError(
                f"version {version} of {stager.source.stream} has the digest {found}, and not "
                f"{digest}; is this the stream that the trainer writes?"
            )
        infos = [
            TensorInfo(name, kind, tuple(shape)) for name, kind, shape in description.tensors()
        ]
        sizes = {number: size for number, size in enumerate(map(byte_size, infos)) if size}
        client.want(description, [(n, [size], [(0, size)]) for n, size in sizes.items()], [])
        staged = stager.stage(client, Wanted(version, digest))
        # If the stream has just been replaced, the service may still give the old one's version.
        if staged is None or staged.update.digest() != found:
            return None
        tensors = {info.name: MirroredTensor(info, None, 0) for info in infos}
        for position, (number, crc) in enumerate(zip(sizes, staged.update.crcs(), strict=True)):
            tensors[infos[number].name] = MirroredTensor(infos[number], position, crc)
        return WholeVersion(client, staged.update, Arrival(**staged.update.arrival()), tensors)

    return stager.submit(version, stage)
