"""Runs PULSE's CUDA path with no GPU: PyTorch's CPU tensors are taken for CUDA tensors, and the
library built from this folder for the driver. NumPy arrays stay on the host.
"""

import ctypes
import functools
import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

DEVICE_BIT = 1 << 62
_BUILT = Path(__file__).parents[2] / "build/release/bin/libcuda_stand_in.so"
_BUNDLED = Path(__file__).with_name(_BUILT.name)
LIBRARY = _BUNDLED if _BUNDLED.exists() else _BUILT


class Counters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            *("uploaded", "downloaded", "launches", "transfers"),
            *("compiles", "allocated", "pinned"),
        )
    ]

    @property
    def bus_bytes(self):
        return self.uploaded + self.downloaded

    @property
    def calls(self):
        return self.launches + self.transfers


@functools.cache
def _library():
    return ctypes.CDLL(str(LIBRARY))


def counters():
    found = Counters()
    _library().stand_in_counters(ctypes.byref(found))
    return found


def limit_memory(free_bytes):
    _library().stand_in_limit_memory(ctypes.c_uint64(free_bytes))


def break_kernel(name):
    _library().stand_in_break_kernel(name.encode())


def break_call(name):
    _library().stand_in_break_call(name.encode())


def mend():
    _library().stand_in_mend()


@contextmanager
def another_device():
    """Tensors are on a device that C++ cannot reach, as Apple's or AMD's."""
    from pulse_rl._arrays import torch_array

    with mock.patch.object(torch_array, "on_host", lambda tensor: False):
        yield


@contextmanager
def as_cuda(ordinal=0):
    """A device is tested once in a process, so a test that breaks one takes a number of its own."""
    from pulse_rl._arrays import devices

    with ExitStack() as stack:
        stack.enter_context(another_device())
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=cache))
        stack.enter_context(
            mock.patch.multiple(
                devices,
                cuda_ordinal=lambda tensor: ordinal,
                cuda_address=lambda tensor: tensor.data_ptr() | DEVICE_BIT,
                cuda_libraries=lambda: (str(LIBRARY), str(LIBRARY)),
            )
        )
        stack.callback(mend)
        yield
