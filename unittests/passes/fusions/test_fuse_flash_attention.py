"""On a GPU, which attention goes to Paddle's flash attention. The CPU plays the GPU."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support import amp
from support.norm_graphs import Inputs, kinds, new_program

import paddle_ext
from paddle_ext import _attention, passes

SWAP, LENGTH, SIZE = [0, 2, 1, 3], 9, 8


@pytest.fixture
def fuse_for_gpu(monkeypatch):
    def fuse(program):
        with monkeypatch.context() as patch:
            patch.setattr(paddle, "get_device", lambda: "gpu:0")
            return passes.fuse(program)

    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda: (9, 0))
    return fuse


def attention(q, k, v, mask=lambda scores, length: scores, weigh=F.softmax):
    length = q.shape[1] if q.shape[1] > 0 else paddle.shape(q)[1]
    q, k, v = (x.transpose(SWAP) for x in (q, k, v))
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (weigh(mask(paddle.matmul(q, k, transpose_y=True) * 0.7, length)) @ v).transpose(SWAP)


def with_inputs(declared=LENGTH, keys=LENGTH, size=SIZE, **parts):
    def build(t):
        q = t(2, LENGTH, 4, size, declared=[2, declared, 4, size])
        k, v = (
            t(2, keys, 2, size, declared=[2, -1 if declared < 0 else keys, 2, size]) for _ in "kv"
        )
        return attention(q, k, v, **parts)

    return build


def added(s, n):
    return s + paddle.triu(paddle.full([n, n], -1e9), 1)


def lower(n):
    return paddle.tril(paddle.ones([n, n]))


def heads_first(t):
    q, k, v = t(2, 4, 5, SIZE), t(2, 4, SIZE, 12), t(2, 4, 12, SIZE)
    return F.softmax(q @ k) @ v


def without_heads(t):
    q, k, v = t(2, 5, SIZE), t(2, SIZE, 12), t(2, 12, SIZE)
    return F.softmax(q @ k) @ v


FOUND = {
    "no mask": with_inputs(keys=12),
    "heads first": heads_first,
    "without heads": without_heads,
    "added": with_inputs(mask=added),
    "added at any length": with_inputs(declared=-1, mask=added),
    "scaled": with_inputs(mask=lambda s, n: s + paddle.triu(paddle.ones([n, n]), 1)[None] * -1e9),
    "like the scores": with_inputs(mask=lambda s, n: s + paddle.triu(paddle.full_like(s, -1e9), 1)),
    "filled": with_inputs(mask=lambda s, n: s.masked_fill(lower(n) == 0, -math.inf)),
    "where": with_inputs(
        mask=lambda s, n: paddle.where(lower(n).astype("bool"), s, paddle.full([], -1e9))
    ),
}
LEFT = [
    (with_inputs(weigh=lambda s: F.dropout(F.softmax(s), 0.5)), "other masks than eager"),
    (with_inputs(size=12), "a multiple of 8"),
    (with_inputs(size=16), "no faster"),
    (with_inputs(mask=lambda s, n: s + paddle.triu(paddle.full([n, n], -9.0), 1)), "no mask but"),
    (with_inputs(mask=lambda s, n: s + paddle.triu(paddle.full([n, n], -1e9), 2)), "no mask but"),
    (with_inputs(mask=lambda s, n: s.masked_fill(lower(n).astype("bool"), -1e9)), "no mask but"),
    (with_inputs(mask=lambda s, n: s + paddle.rand([n])), "no mask but"),
    (
        with_inputs(keys=12, mask=lambda s, n: s + paddle.triu(paddle.full([n, 12], -1e9), 1)),
        "as many queries as keys",
    ),
    (
        with_inputs(-1, 12, mask=lambda s, n: s + paddle.triu(paddle.full([n, n + 3], -1e9), 1)),
        "as many queries as keys",
    ),
]


@pytest.fixture
def calls(monkeypatch):
    """Float32 plays a half type, and Paddle's plain ops its flash attention."""
    made, stock = [], F.scaled_dot_product_attention

    def flash(q, k, v, *others):
        made.append(others)
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        return stock(q, k, v, *others)

    monkeypatch.setattr(_attention, "_HALVES", ("float32",))
    monkeypatch.setattr(F, "scaled_dot_product_attention", flash)
    return made


@pytest.mark.parametrize("name", FOUND)
def test_a_spelling_keeps_its_values_and_gradients(name, calls, fuse_for_gpu):
    outcomes = []
    for is_fused in (True, False):
        with new_program() as program:
            out = FOUND[name](inputs := Inputs()) * 1.7
            report = fuse_for_gpu(program) if is_fused else None
            assert len(calls) == 1, report
            wanted = [out, *paddle.static.gradients(out.sin().sum(), inputs.values)]
            outcomes.append(paddle.static.Executor().run(program, inputs.feed, wanted))
    for got, want in zip(*outcomes, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


@pytest.mark.parametrize(("build", "reason"), LEFT)
def test_a_look_alike_is_left(build, reason, calls, fuse_for_gpu):
    with new_program() as program:
        build(Inputs())
        assert reason in fuse_for_gpu(program).skipped[0].reason
    assert not calls


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("casts", [False, True])
def test_under_auto_cast_the_graph_has_paddles_op(
    is_fused, casts, gpu_ops_in_bfloat16, fuse_for_gpu, monkeypatch
):
    monkeypatch.setattr(_attention, "_device", lambda _: "gpu")
    monkeypatch.setattr(F.sdpa, "select_sdp_for_sdpa", lambda _: "flash_attn")
    with new_program() as program:
        t = Inputs()
        q, k, v = t(2, LENGTH, 4, SIZE), t(2, LENGTH, 2, SIZE), t(2, LENGTH, 2, SIZE)
        with amp.auto_cast(enable=casts, dtype="bfloat16"):
            out = (
                attention(q, k, v, added)
                if is_fused
                else paddle_ext.attention(q, k, v, None, 0, True)
            )
        loss = out.astype("float32").sum()
        fuse_for_gpu(program)
        paddle.static.gradients(loss, [q, k, v])
    assert ("flash_attn_grad" in kinds(program), "softmax" in kinds(program)) == (casts, not casts)
