"""The ops that only a CUDA wheel of Paddle puts into a transformer's graph."""

import ast
import re
from collections import Counter
from pathlib import Path

import numpy as np
import paddle
import paddle.incubate.nn.functional as fused
import paddle.nn.functional as F
import pytest
from support import cuda_wheel
from support.attention_stand_ins import STAND_INS
from support.partitioned import (
    Feeds,
    assert_same_as_unsharded,
    executor,
    gpt_loss,
    mesh_of,
    new_program,
    simulate,
)

import paddle_ext
from paddle_ext._pir import facts
from paddle_ext._pir.dataflow import Graph
from paddle_ext.sharding import constrain, partition
from paddle_ext.sharding.rules import rule_of

pytestmark = pytest.mark.skipif(
    not paddle.__version__.startswith("3.3."), reason="the ops are those of Paddle 3.3"
)

DP_MP, BY_HEADS = mesh_of(dp=2, mp=2), ("dp", None, "mp", None)


@pytest.fixture
def program():
    with new_program() as (main, _), cuda_wheel.imitated():
        yield main


@pytest.fixture
def feeds(program):
    return Feeds()


def with_gradients(feeds, out, inputs):
    return [out, *paddle.static.gradients([out], inputs, [feeds.add(out.shape)])]


def calls(plan):
    return [(call.kind, *call.axes) for call in plan.collectives]


def first_plan_of_the_guide():
    x = constrain(paddle.static.data("x", [8, 16]), ("dp", None))
    up, down = paddle.nn.Linear(16, 64), paddle.nn.Linear(64, 16)
    constrain(up.weight, (None, "mp"))
    constrain(down.weight, ("mp", None))
    return (down(paddle.tanh(up(x))) - x).square().mean()


@pytest.mark.parametrize("optimizer", [paddle_ext.DistributedFusedAdamW, paddle.optimizer.Adam])
@pytest.mark.parametrize("loss", [first_plan_of_the_guide, lambda: gpt_loss(1)[1]])
def test_both_wheels_give_the_same_collectives(loss, optimizer):
    found = []
    for with_cuda in (False, True):
        with new_program() as (program, _), cuda_wheel.imitated(with_cuda):
            plan = partition(program, DP_MP, [loss()], optimizer=optimizer())
            assert ("linear_v2" in plan.stage("rules")) == with_cuda
            assert "replicated" not in str(plan)
            found.append(Counter((c.kind, c.axes, c.bytes) for c in plan.collectives))
    assert found[0] == found[1]


@pytest.mark.parametrize("bias", [[5], [1]])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "cuts", [("dp", "mp", None), (None, "dp", "mp"), (None, ("mp", "dp"), None)]
)
def test_a_linear_layer_adds_its_bias_once(program, feeds, cuts, transposed, bias):
    order = slice(None, None, -1 if transposed else 1)
    inputs = [
        feeds.add([3, 7], cuts[:2]),
        feeds.add([7, 5][order], cuts[1:][order]),
        feeds.add(bias),
    ]
    out = (paddle.compat.nn.functional.linear if transposed else F.linear)(*inputs)
    plan = assert_same_as_unsharded(program, DP_MP, with_gradients(feeds, out, inputs), feeds)
    assert {kind for kind, *_ in calls(plan)} == {"all_reduce"}


@pytest.mark.parametrize("statistic", [paddle.var, paddle.std])
@pytest.mark.parametrize(("axis", "expected"), [(-1, []), (1, [("all_gather", "mp")])])
def test_a_variance_needs_only_its_own_axis_whole(program, feeds, statistic, axis, expected):
    x = feeds.add([3, 5, 4], ("dp", "mp", None))
    out = statistic(x, axis, keepdim=axis < 0)
    plan = assert_same_as_unsharded(program, DP_MP, with_gradients(feeds, out, [x]), feeds)
    assert calls(plan) == expected


def flash_3(q, k, v):
    scale = q.shape[-1] ** -0.5
    options = (scale, False, -1, -1, 0.0, 1, False, False, 0)
    return paddle._C_ops.flash_attn_v3(q, k, v, *[None] * 4, *options)[0]


@pytest.mark.parametrize(
    ("backend", "key_heads", "mask", "expected"),
    [
        ("flash_attn", 6, None, set()),
        ("flash_attn", 6, [3, 1, 4, 5], set()),
        ("flash_attn", 2, [1, 6, 4, 5], set()),
        ("flash_attn", 1, None, {("all_reduce", "mp")}),  # the one head's gradients
        ("flash_attn", 3, None, {("all_gather", "mp")}),  # or a group would be torn apart
        ("mem_efficient", 6, [3, 6, 4, 5], set()),
        ("flash_3", 2, None, set()),
    ],
)
def test_attention_is_cut_by_batch_and_heads(gpu_ops, backend, key_heads, mask, expected):
    def build(attend):
        feeds = Feeds()
        inputs = [feeds.add([3, 4, 6, 2], BY_HEADS)]
        inputs += [feeds.add([3, 5, key_heads, 2]) for _ in range(2)]
        options = {"attn_mask": feeds.add(mask)} if mask else {}
        wanted = [*inputs, *options.values()] if backend == "mem_efficient" else inputs
        return feeds, with_gradients(feeds, attend(*inputs, **options), wanted)

    def on_a_gpu(*inputs, **options):
        is_3 = backend == "flash_3"
        return flash_3(*inputs) if is_3 else cuda_wheel.attention(backend, *inputs, **options)

    with new_program() as (program, _):
        feeds, fetches = build(F.scaled_dot_product_attention)
        wanted = executor().run(program, feed=feeds, fetch_list=fetches)
    with new_program() as (program, _):
        plan = partition(program, DP_MP, build(on_a_gpu)[1])
        for actual, values in zip(simulate(plan, feeds, STAND_INS), wanted, strict=True):
            np.testing.assert_allclose(actual, values, atol=1e-6)  # the scales are float32
    assert set(calls(plan)) == expected
    assert "replicated" not in str(plan)


@pytest.mark.parametrize("of_gradients", [("dp", None, None, None), (None, None, "dp", None)])
def test_attentions_gradient_sees_the_dropout_of_its_forward(gpu_ops, program, feeds, of_gradients):
    """Also where the marks would make another cut cheaper for it. Replicas along mp must agree."""
    q, k, v = (feeds.add([2, 4, 2, 4], ("dp", None, None, None)) for _ in range(3))
    out = constrain(cuda_wheel.attention("flash_attn", q, k, v, dropout_p=0.5), of_gradients)
    seed = feeds.add(out.shape, of_gradients)
    grads = [constrain(g, of_gradients) for g in paddle.static.gradients([out], [q, k, v], [seed])]
    for name in ("x0", "x1", "x2"):
        feeds[name][1] = feeds[name][0]
    plan = partition(program, DP_MP, [out, *grads])
    result, _, _, v_grad = simulate(plan, feeds, STAND_INS)
    assert "replicated" not in str(plan)
    assert not np.allclose(result[0], result[1])
    # With one mask, the result is linear in v.
    assert (v_grad * feeds["x2"]).sum() == pytest.approx((result * feeds["x3"]).sum())


def test_attention_that_takes_no_seed_is_replicated_with_its_gradient(gpu_ops, program, feeds):
    inputs = [feeds.add([2, 4, 2, 8], BY_HEADS) for _ in range(3)]
    out = cuda_wheel.attention("mem_efficient", *inputs, dropout_p=0.5)
    plan = partition(program, DP_MP, with_gradients(feeds, out, inputs))
    assert "memory_efficient_attention runs replicated: it is random" in str(plan)
    (gradient,) = re.findall(r".*= memory_efficient_attention_grad.*", plan.stage("lowering"))
    assert not re.search(r"[(,](dp|mp)", gradient)


def rotated(feeds, key_heads):
    q, k = feeds.add([2, 4, 4, 8], BY_HEADS), feeds.add([2, 4, key_heads, 8])
    tables = {name: feeds.add([1, 4, 1, 8]).detach() for name in ("sin", "cos")}
    ids = feeds.add([2, 4], below=4)
    out = fused.fused_rotary_position_embedding(q, k, **tables, position_ids=ids)
    return out[0] * out[1].sum(2, keepdim=True) if key_heads == 1 else out[0], [q, k][
        : 3 - key_heads
    ]


def normed(feeds, norm):
    x, scale = feeds.add([4, 6, 8], ("dp", None, None), "float32"), feeds.add([8], None, "float32")
    return norm(x, scale)[0].astype("float64"), [x, scale]


def masked(feeds, softmax):
    x = feeds.add([2, 2, 32, 32], ("dp", "mp", None, None))
    return softmax(x, feeds.add([2, 1, 32, 32])), [x]


def with_sparse_mask(feeds):
    inputs = [feeds.add([2, 4, 2, 8], BY_HEADS) for _ in range(3)]
    rows = feeds.add([2, 1, 4, 1], below=4).astype("int32")
    options = (None, 0.1, True, False, False, "")
    return paddle._C_ops.flashmask_attention(*inputs, rows, *options)[0], inputs


def with_epilogue(feeds):
    inputs = [feeds.add([4, 6], ("dp", "mp")), feeds.add([6, 8]), feeds.add([8])]
    return fused.fused_linear(*inputs), inputs


OVER_DP = [("all_reduce", "dp")]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda feeds: rotated(feeds, 2), []),
        (lambda feeds: normed(feeds, lambda x, scale: F.rms_norm(x, [8], scale)), OVER_DP),
        (lambda feeds: normed(feeds, fused.fused_rms_norm_ext), OVER_DP),
        (lambda feeds: masked(feeds, paddle.incubate.softmax_mask_fuse), []),
        (lambda f: masked(f, lambda x, _: paddle.incubate.softmax_mask_fuse_upper_triangle(x)), []),
        (with_sparse_mask, []),
        (with_epilogue, [("all_reduce", "mp"), *OVER_DP * 2]),
    ],
    ids=["rotary", "rms", "rms_ext", "mask", "triangle", "flashmask", "epilogue"],
)
def test_a_fused_op_needs_only_the_sums_of_its_formula(gpu_ops, program, feeds, build, expected):
    plan = partition(program, DP_MP, with_gradients(feeds, *build(feeds)))
    assert calls(plan) == expected
    assert "replicated" not in str(plan)


def test_a_single_rotated_head_of_keys_is_not_summed(gpu_ops, program, feeds):
    plan = partition(program, DP_MP, with_gradients(feeds, *rotated(feeds, 1)))
    assert not re.search("partial.* = fused_rotary", plan.stage("lowering"))


# The functions that ask for CUDA or a GPU and then choose other ops, with the ops that they may.
CHOICES = {
    "linear": "linear_v2",
    "var": "var",
    "std": "std",
    "nansum": "nansum",
    "min": "min_with_index",
    "max": "max_with_index",
    "_math_attention": "fused_softmax_mask_upper_triangle",
    "_select_sdp": "flash_attn flash_attn_v3 flash_attn_qkvpacked memory_efficient_attention",
    "check_cuda_is_available": "flash_attn memory_efficient_attention",
    "check_all_tensors_on_device": "flash_attn memory_efficient_attention",
}
# The others only pin, move or locate memory.
NO_CHOICE = """arange device_id empty empty_like eye full full_like rand randn randperm tensor
    _memcpy _to_tensor_non_static _transform"""


def test_every_branch_on_cuda_in_a_transformers_functions_is_known():
    asks = re.compile(r"""is_compiled_with_cuda\(|is_gpu_place\(|["'](gpu|cpu)["'] (not )?in """)
    root, found = Path(paddle.__file__).parent, set()
    for folder in ("nn/functional", "nn/layer", "nn/attention", "tensor", "compat"):
        for file in (root / folder).rglob("*.py"):
            if file.stem == "conv" or not asks.search(text := file.read_text()):
                continue
            functions = (n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.FunctionDef))
            for function in functions:
                code = function.body[ast.get_docstring(function) is not None :]
                if any(asks.search(ast.unparse(statement)) for statement in code):
                    found.add(function.name)
    assert found == {*CHOICES, *NO_CHOICE.split()}


def test_which_of_those_ops_are_not_handled(gpu_ops, program, feeds):
    x, q = feeds.add([4, 8]), feeds.add([2, 32, 2, 8])
    results = [
        F.linear(x, feeds.add([8, 8]), feeds.add([8])),
        x.var(-1),
        x.std(-1),
        paddle._C_ops.nansum(x, [1], paddle.float64, False),
        paddle.incubate.softmax_mask_fuse_upper_triangle(feeds.add([2, 2, 32, 32])),
        cuda_wheel.attention("flash_attn", q, q, q, dropout_p=0.1),
        cuda_wheel.attention("mem_efficient", q, q, q),
        flash_3(q, q, q),
        paddle._C_ops.flash_attn_qkvpacked(
            q.unsqueeze(2).tile([1, 1, 3, 1, 1]), None, None, 0.0, False, False, False, ""
        )[0],
        paddle.compat.min(x, 1).values,
        paddle.compat.max(x, 1).values,
    ]
    paddle.static.gradients([paddle.add_n([result.sum() for result in results])], [x, q])
    chosen = set(" ".join(CHOICES.values()).split())
    nodes = [n for n in Graph(program.global_block().ops).nodes if n.forward_kind in chosen]
    assert {node.forward_kind for node in nodes} == chosen
    replicated = {node.forward_kind for node in nodes if rule_of(node).note}
    assert replicated == {"flash_attn_qkvpacked", "min_with_index", "max_with_index"}
    kept = {node.kind for node in nodes if not node.is_gradient and not facts.is_pure(node.op)}
    assert kept == replicated | {"flash_attn", "flash_attn_v3", "memory_efficient_attention"}
