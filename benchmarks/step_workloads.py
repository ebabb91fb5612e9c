"""The models of training_step.py, with the weights and the batches that every contender gets."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

RATE, DECAY, NORM_EPSILON = 1e-4, 0.01, 1e-5


class Workload(NamedTuple):
    family: str
    words: int
    layers: int
    width: int
    heads: int
    inner: int
    batch: int
    length: int
    dropout: float = 0.0


WORKLOADS = {
    "distilgpt2": Workload("gpt", 50257, 6, 768, 12, 3072, batch=2, length=128),
    "long GPT": Workload("gpt", 1024, 12, 256, 4, 1024, batch=2, length=512),
    "GPT with dropout": Workload("gpt", 1024, 6, 256, 4, 1024, batch=4, length=256, dropout=0.1),
    "Llama": Workload("llama", 32000, 4, 384, 6, 1024, batch=1, length=1024),
}


def initial_weight(name: str, shape: Sequence[int]) -> Any:
    """In Paddle's layout."""
    if len(shape) == 1:
        return np.full(shape, name.endswith("weight"), np.float32)
    values = np.random.default_rng(zlib.crc32(name.encode())).random(tuple(shape), np.float32)
    values -= 0.5
    values *= 0.07
    return values


def batches(workload: Workload) -> Iterator[tuple[Any, Any]]:
    """Tokens, and those that follow them."""
    random = np.random.default_rng(0)
    while True:
        text = random.integers(workload.words, size=(workload.batch, workload.length + 1))
        yield text[:, :-1].copy(), text[:, 1:].copy()


def rotary_tables(workload: Workload) -> tuple[Any, Any]:
    """The cosines and the sines, of shape [length, a head's size]."""
    half = workload.width // workload.heads // 2
    angles = np.outer(np.arange(workload.length), np.tile(1e4 ** (-np.arange(half) / half), 2))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
