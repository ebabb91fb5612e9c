"""Small transformers in many spellings, and their programs."""

import contextlib
import gc
import threading
import time
from dataclasses import dataclass, field

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from paddle.nn import functional

import paddle_ext

WIDTH, HEADS = 8, 2


class Norm(nn.Layer):
    def __init__(self, spelling, width=WIDTH):
        super().__init__()
        self.spelling, self.weight = spelling, self.create_parameter([width])

    def forward(self, x):
        if self.spelling == "stock":
            return functional.layer_norm(x, x.shape[-1], self.weight)
        if self.spelling == "fused":
            return paddle_ext.rms_norm(x, self.weight)
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Block(nn.Layer):
    """`inside` is applied in the middle of the MLP."""

    def __init__(self, form="pre", norm="stock", dropout=0.0, inside=None, qk_norm=False):
        super().__init__()
        self.form, self.dropout, self.inside = form, dropout, inside or (lambda x: x)
        self.norms = nn.LayerList(Norm(norm) for _ in range(4 if form == "sandwich" else 2))
        self.qk_norm = Norm(norm, WIDTH // HEADS) if qk_norm else None
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.gain = self.create_parameter([WIDTH]) if form == "scaled" else None
        self.extra = nn.Linear(WIDTH, WIDTH) if form in ("adapter", "routed") else None

    def attend(self, x):
        parts = self.qkv(x).reshape([0, 0, HEADS, 3 * WIDTH // HEADS]).transpose([0, 2, 1, 3])
        q, k, v = paddle.split(parts, 3, -1)
        if self.qk_norm is not None:
            q, k = self.qk_norm(q), self.qk_norm(k)
        weights = functional.softmax(paddle.matmul(q, k, transpose_y=True) * 0.5)
        mixed = paddle.matmul(functional.dropout(weights, self.dropout), v)
        return self.project(mixed.transpose([0, 2, 1, 3]).flatten(2))

    def mlp(self, x):
        return functional.dropout(self.down(self.inside(functional.gelu(self.up(x)))), self.dropout)

    def forward(self, x):
        first, second = self.norms[0], self.norms[1]
        if self.form == "post":
            x = first(x + self.attend(x))
            return second(x + self.mlp(x))
        if self.form == "deepnorm":
            x = first(1.5 * x + self.attend(x))
            return second(self.mlp(x) + x * 1.5)
        if self.form == "parallel":
            return x + self.attend(first(x)) + self.mlp(second(x))
        if self.form == "parallel, mlp first":
            return x + self.mlp(second(x)) + self.attend(first(x))
        if self.form == "parallel, one norm":
            normed = first(x)
            return self.attend(normed) + self.mlp(normed) + x
        if self.form == "scaled":
            x = x + 0.5 * self.attend(first(x))
            return x + self.gain * self.mlp(second(x))
        if self.form == "sandwich":
            x = x + self.norms[2](self.attend(first(x)))
            return x + self.norms[3](self.mlp(second(x)))
        if self.form == "adapter":
            attended = self.attend(first(x))
            x = x + (attended + self.extra(attended))
            return x + self.mlp(second(x))
        x = x + self.attend(first(x))
        if self.form == "routed":
            self.gates = functional.softmax(self.extra(x))
            return x + self.gates * self.mlp(second(x))
        return x + self.mlp(second(x))


class Stack(nn.Layer):
    def __init__(self, layers=3, **options):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.LayerList(Block(**options) for _ in range(layers))
        self.norm, self.head = Norm(options.get("norm", "stock")), nn.Linear(WIDTH, 5)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return functional.softmax(self.head(self.norm(x))).square().mean()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def batch(size=2, length=5):
    return np.random.default_rng(0).standard_normal((size, length, WIDTH)).astype("float32")


@dataclass
class Training:
    """Build and run it under `paddle.pir_utils.IrGuard`."""

    main: object
    startup: object
    fetches: list
    scope: object = field(default_factory=paddle.static.Scope)

    @classmethod
    def of(cls, loss_of, shape=(-1, -1, WIDTH), optimizer=None):
        """Fetches the loss, and all gradients unless there is an optimizer."""
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
            loss = loss_of(paddle.static.data("x", shape))
            if optimizer:
                optimizer().minimize(loss)
            pairs = [] if optimizer else paddle.static.append_backward(loss)
        return cls(main, startup, [loss, *(grad for _, grad in pairs if grad is not None)])

    def start(self):
        paddle.seed(0)
        self.scope, self.executor = paddle.static.Scope(), paddle.static.Executor()
        with paddle.static.scope_guard(self.scope):
            self.executor.run(self.startup)
        return self

    def step(self, x):
        with paddle.static.scope_guard(self.scope):
            return [each.tobytes() for each in self.executor.run(self.main, {"x": x}, self.fetches)]

    def count(self, kind):
        return sum(op.name() == f"pd_op.{kind}" for op in self.main.global_block().ops)


@contextlib.contextmanager
def one_thread():
    """Otherwise Paddle's threads race for the generator, wherever random ops are independent."""
    flag = "FLAGS_enable_pir_in_executor_trace_run"
    before = paddle.get_flags(flag)
    paddle.set_flags({flag: True})
    try:
        yield
    finally:
        paddle.set_flags(before)


def settled_bytes():
    """What is allocated, once the thread on which Paddle frees memory has caught up."""
    gc.collect()  # or an earlier test's tensors may go between two readings
    readings = []
    while len(readings) < 10 or len(set(readings[-10:])) > 1:
        time.sleep(0.02)
        readings.append(_allocated())
    return readings[-1]


def _allocated():
    return core.host_memory_stat_current_value("Allocated", 0)


def peak_bytes(step, runs=10):
    """The least of several runs, since a busy machine delays that thread."""
    step()
    return min(_peak_of_one(step) for _ in range(runs))


def _peak_of_one(step):
    """Paddle's own peak misses what several threads add up to, so a thread samples the sum too."""
    seen, done = [], threading.Event()

    def watch():
        while not done.wait(2e-4):
            seen.append(_allocated())

    before = settled_bytes()
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    (watcher := threading.Thread(target=watch)).start()
    try:
        step()
    finally:
        done.set()
        watcher.join()
    return max([core.host_memory_stat_peak_value("Allocated", 0), *seen]) - before
