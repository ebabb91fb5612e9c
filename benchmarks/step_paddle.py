"""The training steps of training_step.py in Paddle. The models use none of our ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import paddle
from common import example
from paddle import Tensor, nn
from step_workloads import DECAY, NORM_EPSILON, RATE, Workload, initial_weight, rotary_tables

import paddle_ext
from paddle_ext import _ext_ops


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


def build(workload: Workload) -> nn.Layer:
    if workload.family == "llama":
        model = Llama(workload)
    else:
        gpt2 = example("gpt2")
        sizes = workload.words, workload.length, workload.width, workload.heads, workload.layers
        model = gpt2.GPT2(gpt2.Config(*sizes, NORM_EPSILON), workload.dropout)
    for name, parameter in model.named_parameters():
        parameter.set_value(initial_weight(name, parameter.shape))
    return model


def training_step(workload: Workload, options: dict[str, Any] | None) -> Callable[..., float]:
    """With `options` for `paddle_ext.to_static`, or None for stock Paddle."""
    model = build(workload)
    adamw = paddle.optimizer.AdamW if options is None else paddle_ext.DistributedFusedAdamW
    optimizer = adamw(RATE, parameters=model.parameters(), weight_decay=DECAY)
    if options is not None:
        model = paddle_ext.to_static(model, **options)
    return stepping(model, optimizer)


def stepping(model: nn.Layer, optimizer: Any) -> Callable[..., float]:
    def step(tokens: Any, following: Any) -> float:
        loss = model(paddle.to_tensor(tokens), paddle.to_tensor(following))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return step


def products_alone(workload: Workload) -> Callable[..., float]:
    """The three matrix products of each linear layer. There is no loss."""
    model, rows = build(workload), workload.batch * workload.length
    weights = [x.weight for x in model.sublayers() if isinstance(x, nn.Linear)]
    weights += [model.wte.weight.T.contiguous()] * (workload.family == "gpt")
    weights = [each.detach() for each in weights]
    activations = {size: paddle.rand([rows, size]) for each in weights for size in each.shape}

    def step(*_: Any) -> float:
        for weight in weights:
            x, gradient = (activations[size] for size in weight.shape)
            _ext_ops.product(x, weight)
            _ext_ops.product(gradient, weight, transpose_y=True)
            _ext_ops.product(x, gradient, transpose_x=True)
        return math.nan

    return step
