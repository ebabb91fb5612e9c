"""Remembers which model and text a checkpoint comes from, so that it resumes no other job."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

_FILE = "origin.json"


def of(model: Path, tokens: NDArray[np.int64]) -> dict[str, str]:
    """By content, since files move, and each host may have its own copy."""
    weights = xxhash.xxh3_64()
    with (model / "model.safetensors").open("rb") as stream:
        while chunk := stream.read(1 << 20):
            weights.update(chunk)
    return {"model": weights.hexdigest(), "text": xxhash.xxh3_64_hexdigest(tokens.data)}


def record(output: Path, origin: dict[str, str]) -> None:
    (partial := output / f"{_FILE}.partial").write_text(json.dumps(origin))
    partial.replace(output / _FILE)


def require_same(output: Path, origin: dict[str, str]) -> None:
    if not (file := output / _FILE).exists():
        return
    recorded = json.loads(file.read_text())
    if changed := [part for part in origin if origin[part] != recorded.get(part)]:
        raise ValueError(
            f"{output} has the checkpoint of a run with another {changed[0]}. Give another "
            f"--output, and --model {output / 'model'} if you want to go on from its weights"
        )
