"""A small GPT for the partitioner: unlike in gpt2.py, query, key and value can each be cut."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_ext import sharding


class Block(nn.Layer):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.project = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            linear(normed).reshape([0, 0, self.heads, self.head_width]).transpose([0, 2, 1, 3])
            for linear in (self.query, self.key, self.value)
        )
        scores = paddle.matmul(query * self.head_width**-0.5, key, transpose_y=True)
        attended = paddle.matmul(nn.functional.softmax(scores + mask), value)
        x = x + self.project(attended.transpose([0, 2, 1, 3]).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Layer):  # type: ignore[misc]
    def __init__(self, vocabulary: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.positions = self.create_parameter([context, width])
        self.blocks = nn.LayerList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)
        self.causal_mask = np.triu(np.full((context, context), -1e9, np.float32), 1)

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits of the next token at each position."""
        x = self.embed(tokens) + self.positions
        mask = paddle.assign(self.causal_mask)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def mark_for_tensor_parallelism(model: GPT, axis: str = "mp") -> None:
    """As in Megatron: of each pair of linear layers, one by columns and the next by rows."""
    for block in model.blocks:
        for linear in (block.query, block.key, block.value, block.mlp[1]):
            sharding.constrain(linear.weight, (None, axis))
        for linear in (block.project, block.mlp[3]):
            sharding.constrain(linear.weight, (axis, None))
