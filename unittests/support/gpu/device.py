"""NumPy arrays on the device. bfloat16 travels as uint16."""

from dataclasses import dataclass

import harness
import numpy as np

emulator = getattr(harness, "emulator", None)


def dtype_of(values):
    return values.dtype.name.replace("uint16", "bfloat16")


def storage_of(dtype):
    return np.dtype(dtype.replace("bfloat16", "uint16"))


@dataclass(frozen=True)
class Array:
    stream: int
    address: int
    size: int
    dtype: str

    @property
    def span(self):
        return self.address, self.size, self.dtype

    def part(self, begin, size):
        address = self.address + begin * storage_of(self.dtype).itemsize
        return Array(self.stream, address, size, self.dtype)

    def write(self, values):
        values = np.ascontiguousarray(values, storage_of(self.dtype))
        assert values.size == self.size
        harness.upload(self.address, values.ctypes.data, values.nbytes, self.stream)
        return self

    def read(self):
        values = np.empty(self.size, storage_of(self.dtype))
        harness.download(values.ctypes.data, self.address, values.nbytes, self.stream)
        return values


class Device:
    """A stream, and memory that is freed with it."""

    def __init__(self):
        self.stream = harness.create_stream()
        self._buffers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.free_all()
        harness.destroy_stream(self.stream)

    def free_all(self):
        self.synchronize()
        while self._buffers:
            self._buffers.pop().free()

    def synchronize(self):
        harness.synchronize(self.stream)

    def empty(self, size, dtype, offset=0):
        """An `offset` of a few elements breaks the alignment. Nothing lies beyond the end."""
        size = int(size)
        self._buffers.append(harness.Buffer((offset + size) * storage_of(dtype).itemsize))
        return Array(self.stream, self._buffers[-1].address, size, dtype).part(offset, size)

    def zeros(self, size, dtype):
        array = self.empty(size, dtype)
        harness.zero((array.address, array.size * storage_of(dtype).itemsize, "uint8"), self.stream)
        return array

    def put(self, values, offset=0):
        return self.empty(values.size, dtype_of(values), offset).write(values)

    def repeat(self, values, times, offset=0):
        """Far quicker than NumPy could make and upload them."""
        array = self.empty(values.size * times, dtype_of(values), offset)
        filled = array.part(0, values.size).write(values).size
        while count := min(filled, array.size - filled):
            target = array.part(filled, count).address
            harness.copy(target, array.address, count * values.itemsize, self.stream)
            filled += count
        return array


class Counting:
    """What the calling rank asks of the emulated runtime within a `with`."""

    def __enter__(self):
        self._before = emulator.counters()
        return self

    def __exit__(self, *_):
        for name, count in emulator.counters().items():
            setattr(self, name, count - self._before[name])
