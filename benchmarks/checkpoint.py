"""Save and load beside a plain write and read of the same bytes. Set TMPDIR to choose the disk."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import numpy as np
from common import bert_base, median_ms, parameters, print_table

import paddle_ext


def main(folder: Path) -> None:
    optimizer = paddle_ext.DistributedFusedLamb(parameters=parameters(bert_base()))
    optimizer.step()
    checkpoint, plain = folder / "checkpoint", folder / "plain"
    optimizer.save(checkpoint)
    size = sum(file.stat().st_size for file in checkpoint.rglob("*.safetensors"))
    data = np.random.default_rng(0).integers(0, 256, size, np.uint8)

    def write(path: Path) -> Path:
        with path.open("wb") as file:
            file.write(data.data)
            os.fsync(file.fileno())
        return path

    def read_in_place() -> None:
        with plain.open("rb") as file:
            file.readinto(data.data)

    times = median_ms(
        {
            "save": lambda: optimizer.save(checkpoint),
            "write and fsync over the old file": lambda: write(plain),
            "the same to a new file, then rename": lambda: write(folder / "new").replace(plain),
            "load": lambda: optimizer.load(checkpoint),
            "read": plain.read_bytes,
            "read into existing memory": read_in_place,
        },
        rounds=4,
    )
    rows = ([name, f"{ms:.0f}", f"{size / ms / 1e6:.2f}"] for name, ms in times.items())
    title = f"Checkpoint of BERT-base shapes ({size / 1e9:.2f} GB; reads come from the page cache)"
    print_table(title, ["", "ms", "GB/s"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
