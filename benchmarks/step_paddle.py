"""The training steps of training_step.py in Paddle. The models use none of our ops."""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from typing import Any

import paddle
from common import ROOT, example
from paddle import Tensor, nn
from step_workloads import (
    DECAY,
    NORM_EPSILON,
    RATE,
    Trainer,
    Workload,
    initial_weight,
    rotary_tables,
)

import paddle_ext


class RMSNorm(nn.Layer):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([width])

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + NORM_EPSILON) * self.weight


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + paddle.concat([-x[..., half:], x[..., :half]], axis=-1) * sin


class LlamaBlock(nn.Layer):  # type: ignore[misc]
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, inner = workload.width, workload.inner
        self.heads, self.size = workload.heads, width // workload.heads
        self.ln_1, self.ln_2 = RMSNorm(width), RMSNorm(width)
        self.q, self.k, self.v, self.o = (
            nn.Linear(width, width, bias_attr=False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(width, inner, bias_attr=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias_attr=False)

    def forward(self, x: Tensor, mask: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.ln_1(x)
        q, k, v = (
            linear(normed).reshape([0, 0, self.heads, self.size]).transpose([0, 2, 1, 3])
            for linear in (self.q, self.k, self.v)
        )
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        scores = paddle.matmul(q * self.size**-0.5, k, transpose_y=True)
        attended = paddle.matmul(nn.functional.softmax(scores + mask), v)
        x = x + self.o(attended.transpose([0, 2, 1, 3]).flatten(2))
        normed = self.ln_2(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Layer):  # type: ignore[misc]
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.wte = nn.Embedding(workload.words, workload.width)
        self.h = nn.LayerList(LlamaBlock(workload) for _ in range(workload.layers))
        self.ln_f = RMSNorm(workload.width)
        self.head = nn.Linear(workload.width, workload.words, bias_attr=False)
        self.cos, self.sin = map(paddle.to_tensor, rotary_tables(workload))

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        length, x = tokens.shape[1], self.wte(tokens)
        mask = paddle.triu(paddle.full([length, length], -1e9), 1)
        for block in self.h:
            x = block(x, mask, self.cos, self.sin)
        return nn.functional.cross_entropy(self.head(self.ln_f(x)), following)


class LibraryModel(nn.Layer):  # type: ignore[misc]
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        sys.path.append(str(ROOT / "unittests"))
        from support.paddlenlp_models import FAMILIES

        (family,) = (each for each in FAMILIES if each.name == workload.family)
        self.model = replace(family, config=workload.library_config()).language_model()

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=following)[0]


def build(workload: Workload) -> nn.Layer:
    if workload.is_from_library:
        model = LibraryModel(workload)
    elif workload.family == "llama":
        model = Llama(workload)
    else:
        gpt2 = example("gpt2")
        sizes = workload.words, workload.length, workload.width, workload.heads, workload.layers
        model = gpt2.GPT2(gpt2.Config(*sizes, NORM_EPSILON), workload.dropout)
    for name, parameter in model.named_parameters():
        name = re.sub(r"^model\.(llama\.|qwen2\.|bert\.)?", "", name)
        parameter.set_value(initial_weight(name, parameter.shape))
    return model


def trainer(workload: Workload, options: dict[str, Any] | None) -> Trainer:
    """With `options` for `paddle_ext.to_static`, or None for stock Paddle."""
    model = build(workload)
    adamw = paddle.optimizer.AdamW if options is None else paddle_ext.DistributedFusedAdamW
    optimizer = adamw(RATE, parameters=model.parameters(), weight_decay=DECAY)
    if options is not None:
        model = paddle_ext.to_static(model, **options)
    return stepping(model, optimizer)


def stepping(model: nn.Layer, optimizer: Any) -> Trainer:
    def update(loss: Tensor) -> float:
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return Trainer(
        lambda *batch: model(*map(paddle.to_tensor, batch)),
        update,
        lambda: paddle.base.core.host_memory_stat_current_value("Allocated", 0),
    )
