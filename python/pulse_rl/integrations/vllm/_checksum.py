"""A checksum of tensors that is worked out on their own device, at the speed of its memory."""

import hashlib
from collections.abc import Iterable

import torch

# Prime, so that rows or tiles that change places land in other columns.
_COLUMNS = 509
_WORD_BYTES = 8


def checksum(tensors: Iterable[torch.Tensor]) -> bytes:
    """Tells weights that were zeroed, reloaded or misplaced. It is no defence against forgery."""
    sums = [_column_sums(tensor) for tensor in tensors]
    digest = hashlib.sha256()
    for columns in sums:
        digest.update(columns.cpu().numpy().tobytes())
    return digest.digest()


def _column_sums(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.data.contiguous().reshape(-1).view(torch.uint8)
    if data.storage_offset() % _WORD_BYTES:
        data = data.clone()
    row_bytes = _COLUMNS * _WORD_BYTES
    body = len(data) - len(data) % row_bytes
    last_row = data.new_zeros(row_bytes)
    last_row[: len(data) - body] = data[body:]
    sums = last_row.view(torch.int64)
    if body:
        sums = sums + data[:body].view(torch.int64).view(-1, _COLUMNS).sum(0)
    return sums
