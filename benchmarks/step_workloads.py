"""The models of training_step.py, with the weights and the batches that every contender gets."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

RATE, DECAY, NORM_EPSILON = 1e-4, 0.01, 1e-5


@dataclass(frozen=True)
class Trainer:
    forward: Callable[[Any, Any], Any]  # from a batch to its loss
    update: Callable[[Any], float]  # the rest of the step, which returns the loss as a number
    allocated: Callable[[], int]  # the bytes that are in use now

    def __call__(self, *batch: Any) -> float:
        return self.update(self.forward(*batch))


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
    key_heads: int | None = None
    is_tied: bool = True

    @property
    def is_from_library(self) -> bool:
        """Its code is PaddleNLP's, and that of transformers in PyTorch."""
        return self.family in ("Bert", "Llama", "Qwen2")

    def library_config(self) -> dict[str, Any]:
        """Both libraries use these names."""
        config = {
            "vocab_size": self.words,
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "intermediate_size": self.inner,
            "max_position_embeddings": self.length,
            "tie_word_embeddings": self.is_tied,
            "use_cache": False,
        }
        if self.family == "Bert":
            rates = ("hidden_dropout_prob", "attention_probs_dropout_prob")
            return config | dict.fromkeys(rates, self.dropout)
        return config | {"num_key_value_heads": self.key_heads, "rms_norm_eps": NORM_EPSILON}

    def operations(self) -> float:
        """Floating-point operations in the matrix products of a step, without masked scores."""
        keys = self.width // self.heads * (self.key_heads or self.heads)
        mlp = (2 if self.family in ("gpt", "Bert") else 3) * self.inner
        attended = self.length if self.family == "Bert" else self.length / 2
        layer = 2 * self.width + 2 * keys + mlp + 2 * attended
        head = self.words + self.width * (self.family == "Bert")
        return 6 * self.batch * self.length * self.width * (self.layers * layer + head)


WORKLOADS = {
    "distilgpt2": Workload("gpt", 50257, 6, 768, 12, 3072, batch=2, length=128),
    "long GPT": Workload("gpt", 1024, 12, 256, 4, 1024, batch=2, length=512),
    "GPT with dropout": Workload("gpt", 1024, 6, 256, 4, 1024, batch=4, length=256, dropout=0.1),
    "Llama": Workload("llama", 32000, 4, 384, 6, 1024, batch=1, length=1024, is_tied=False),
    "PaddleNLP's BERT": Workload("Bert", 30522, 4, 512, 8, 2048, batch=4, length=128, dropout=0.1),
    "PaddleNLP's Llama": Workload("Llama", 16000, 4, 512, 8, 1376, 2, 256, 0, 8, is_tied=False),
    "PaddleNLP's Qwen2": Workload("Qwen2", 16000, 4, 448, 7, 2432, 1, 512, key_heads=1),
    "SmolLM2-135M": Workload("Llama", 49152, 30, 576, 9, 1536, 1, 128, key_heads=3),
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
    """Tokens, and those that follow them. None is 0, which BERT takes for padding."""
    random = np.random.default_rng(0)
    while True:
        text = random.integers(1, workload.words, size=(workload.batch, workload.length + 1))
        yield text[:, :-1].copy(), text[:, 1:].copy()


def rotary_tables(workload: Workload) -> tuple[Any, Any]:
    """The cosines and the sines, of shape [length, a head's size]."""
    half = workload.width // workload.heads // 2
    angles = np.outer(np.arange(workload.length), np.tile(1e4 ** (-np.arange(half) / half), 2))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
