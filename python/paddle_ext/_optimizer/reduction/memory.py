"""Runs of elements on a device. Working on them needs neither Paddle's Python state nor the GIL."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import paddle
import xxhash

from paddle_ext import _devices, _host, _native

from ..buffers.config import StateConfig

WIDTHS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4}


@dataclass(frozen=True)
class Memory:
    address: int
    size: int
    dtype: str
    gpu: int | None
    holder: Any  # keeps it allocated

    @staticmethod
    def of(tensor: Any) -> Memory:
        """The tensor is contiguous."""
        dtype, gpu = _host.dtype_name(tensor.dtype), _devices.gpu_of(tensor.place)
        return Memory(tensor.data_ptr(), int(tensor.size), dtype, gpu, tensor)

    @property
    def nbytes(self) -> int:
        return self.size * WIDTHS[self.dtype]

    @property
    def span(self) -> tuple[int, int, str]:
        return self.address, self.size, self.dtype

    def part(self, begin: int, size: int) -> Memory:
        return replace(self, address=self.address + begin * WIDTHS[self.dtype], size=size)

    def like_on_host(self) -> Memory:
        """New, and not initialised."""
        block = paddle._C_ops.empty([self.nbytes], paddle.uint8, paddle.CPUPlace())
        return Memory(block.data_ptr(), self.size, self.dtype, None, block)

    def assign(self, source: Memory) -> None:
        _native.copy(self.gpu, self.span, source.span)

    def add(self, term: Memory) -> None:
        _native.add(self.gpu, self.span, term.span)

    def zero(self) -> None:
        _native.zero(self.gpu, self.address, self.nbytes)

    def digest(self) -> bytes:
        """On the host."""
        values = (ctypes.c_char * self.nbytes).from_address(self.address)
        return xxhash.xxh3_128_digest(memoryview(values))


class Place(NamedTuple):
    """Where a trained parameter lies in the flat buffers."""

    group: str  # as the names of its buffers begin
    begin: int
    size: int


def places_of(config: StateConfig, handles: Mapping[str, Any]) -> list[Place]:
    offsets = _host.view(handles["fused_param_offsets"]).tolist()
    starts = dict(zip(_host.view(handles["param_order"]).tolist(), offsets, strict=False))
    fp32_size = offsets[sum(not param.half for param in config.trained)]
    return [
        Place("fp16" if p.half else "fp32", starts[i] - fp32_size * p.half, int(p.handle.size))
        for i, p in enumerate(config.trained)
    ]
