"""A safetensors file, written from and read into live memory, with a checksum for each tensor.

The safetensors library copies each tensor on the way in and out, and has no checksums.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from paddle_ext._host import Array

_DTYPES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "uint16": "BF16",  # see _host.numpy_dtype
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
_LENGTH_BYTES = 8
_CHUNK = 1 << 19  # is hashed while it is still in cache
QUIET_SECONDS = 2.0


class Progress(tqdm):  # type: ignore[type-arg]
    """The bar of a long save or load."""

    # By default tqdm starts a thread, and shares its lock with forks, which a kill leaves locked.
    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self, what: str, total_bytes: int, rank: int) -> None:
        super().__init__(
            desc=what,
            total=total_bytes,
            unit="B",
            unit_scale=True,
            delay=QUIET_SECONDS,
            mininterval=1,
            disable=rank != 0,
        )


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _bytes_of(values: Array) -> Array:
    return values.reshape(-1).view(np.uint8)


def write(path: Path, tensors: Mapping[str, Array], progress: Progress) -> dict[str, Any]:
    """Returns the record that a Reader needs. The data is on the disk by then."""
    header, size = {}, 0
    # Widest first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    for key, values in ordered:
        if (dtype := _DTYPES.get(values.dtype.name)) is None:
            raise ValueError(f"'{key}' has dtype {values.dtype}, which safetensors cannot hold")
        offsets = [size, size + values.nbytes]
        header[key] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        size += values.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text

    checksums = {}
    with path.open("xb", buffering=_CHUNK) as file:
        file.write(head)
        for key, values in ordered:
            data, digest = _bytes_of(np.ascontiguousarray(values)), xxhash.xxh3_64()
            for begin in range(0, data.size, _CHUNK):
                chunk = data[begin : begin + _CHUNK].data
                digest.update(chunk)
                progress.update(file.write(chunk))
            checksums[key] = digest.hexdigest()
        file.flush()
        os.fsync(file.fileno())
    return {"size": len(head) + size, "header": [len(head), checksum(head)], "tensors": checksums}


class Reader:
    def __init__(
        self, path: Path, record: Mapping[str, Any], progress: Progress, held: ExitStack
    ) -> None:
        self._path, self._progress = path, progress
        self._checksums: Mapping[str, str] = record["tensors"]
        self._start, header_checksum = record["header"]
        self._file = held.enter_context(path.open("rb", buffering=0))
        head = os.pread(self._file.fileno(), self._start, 0)
        if checksum(head) != header_checksum:
            raise ValueError(f"{path} is corrupt: its header does not match the manifest")
        self._header = json.loads(head[_LENGTH_BYTES:])

    def size_of(self, key: str) -> int:
        begin, end = self._header[key]["data_offsets"]
        return int(end - begin)

    def verify(self, key: str) -> None:
        begin, end = self._header[key]["data_offsets"]
        digest, buffer = xxhash.xxh3_64(), np.empty(min(_CHUNK, end - begin), np.uint8)
        for at in range(begin, end, _CHUNK):
            chunk = buffer[: end - at]
            self._fill(chunk, at)
            digest.update(chunk.data)
        if digest.hexdigest() != self._checksums[key]:
            raise ValueError(f"{self._path} is corrupt: '{key}' does not match its checksum")

    def read_into(self, key: str, first: int, target: Array) -> None:
        """Fills the contiguous `target` with the tensor's elements from `first` on."""
        at = self._header[key]["data_offsets"][0] + first * target.itemsize
        self._fill(_bytes_of(target), at)

    def _fill(self, target: Array, at: int) -> None:
        done = 0
        while done < target.size:
            count = os.preadv(self._file.fileno(), [target[done:].data], self._start + at + done)
            if count == 0:
                raise ValueError(f"{self._path} is truncated")
            done += count
            self._progress.update(count)
