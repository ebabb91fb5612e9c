"""A stand-in for NCCL, which passes everything through the host."""

import numpy as np

from support.gpu.device import Array


class HostVendor:
    """`exchange` takes this rank's array, and returns every member's."""

    def __init__(self, rank, size, exchange):
        self.rank, self.size, self.exchange = rank, size, exchange
        self.stuck = False  # see PythonVendor in the harness
        self.calls = []

    def _gather(self, name, stream, address, size, dtype="uint8"):
        assert size > 0
        self.calls.append(name)
        return self.exchange(Array(stream, address, size, dtype).read())

    def _total(self, *arguments):
        first, *others = self._gather(*arguments)
        assert first.itemsize >= 4, "NCCL would add these in half precision"
        with np.errstate(over="ignore", invalid="ignore"):
            return sum(others, first)

    def sum(self, stream, source, target, size, dtype):
        require_in_place_or_apart(source, target, size * np.dtype(dtype).itemsize, 1, 0)
        Array(stream, target, size, dtype).write(self._total("sum", stream, source, size, dtype))

    def sum_scatter(self, stream, source, target, size, dtype):
        width = np.dtype(dtype).itemsize
        require_in_place_or_apart(source, target, size * width, self.size, self.rank)
        total = self._total("sum_scatter", stream, source, size * self.size, dtype)
        Array(stream, target, size, dtype).write(np.split(total, self.size)[self.rank])

    def sum_to(self, stream, values, size, dtype, owner):
        total = self._total("sum_to", stream, values, size, dtype)
        if self.rank == owner:
            Array(stream, values, size, dtype).write(total)

    def gather(self, stream, source, target, size, owner):
        parts = self._gather("gather", stream, source, size)
        if self.rank == owner:
            Array(stream, target, size * self.size, "uint8").write(np.concatenate(parts))

    def all_gather(self, stream, source, target, size):
        require_in_place_or_apart(target, source, size, self.size, self.rank)
        parts = self._gather("all_gather", stream, source, size)
        Array(stream, target, size * self.size, "uint8").write(np.concatenate(parts))

    def broadcast(self, stream, buffer, size):
        first = self._gather("broadcast", stream, buffer, size)[0]
        Array(stream, buffer, size, "uint8").write(first)

    def all_to_all(self, stream, source, stride, target, size):
        length = stride * (self.size - 1) + size
        assert source + length <= target or target + size * self.size <= source
        wholes = self._gather("all_to_all", stream, source, length)
        parts = [whole[self.rank * stride :][:size] for whole in wholes]
        Array(stream, target, size * self.size, "uint8").write(np.concatenate(parts))


def require_in_place_or_apart(whole, part, size, parts, own):
    assert part == whole + own * size or part + size <= whole or whole + parts * size <= part
