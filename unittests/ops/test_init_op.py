import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reference
from support.modes import Session, assert_same, randoms

import paddle_ext

OUTPUTS = """fp32_fused_param fp32_fused_grad fp16_fused_param fp16_fused_grad moment1 moment2
beta1_pow beta2_pow fused_param_offsets fp32_shard_fused_param_offsets
fp16_shard_fused_param_offsets param_info param_order param_out master_param_out grad_out
global_scale step""".split()  # noqa: SIM905


def flat(values, order, offsets):
    buffer = np.zeros(offsets[-1])
    for index, begin in zip(order, offsets, strict=False):
        buffer[begin : begin + values[index].size] = values[index].reshape(-1)
    return buffer


def check_all_outputs(mode, shapes, dtypes, decayed, alignment, rank, nranks):
    weights, grads = randoms(1, dtypes, shapes), randoms(2, dtypes, shapes)
    half = [dtype != "float32" for dtype in dtypes]
    model = reference.layout([w.size for w in weights], half, decayed, alignment, rank, nranks)
    fp32_size, half_size = model["totals"]
    flat_weights, flat_grads = (flat(v, model["order"], model["offsets"]) for v in (weights, grads))
    moments = np.zeros((fp32_size + half_size) // nranks)
    half_dtype = next((dtype for dtype in dtypes if dtype != "float32"), None)
    expected = {
        "fp32_fused_param": [(flat_weights, "float32")],
        "fp32_fused_grad": [(flat_grads[:fp32_size], "float32")] * bool(fp32_size),
        "fp16_fused_param": [(flat_weights[fp32_size:], half_dtype)] * bool(half_size),
        "fp16_fused_grad": [(flat_grads[fp32_size:], half_dtype)] * bool(half_size),
        "moment1": [(moments, "float32")],
        "moment2": [(moments, "float32")],
        "beta1_pow": [([0.5], "float32")],
        "beta2_pow": [([0.75], "float32")],
        "fused_param_offsets": [(model["offsets"], "int32")],
        "fp32_shard_fused_param_offsets": [(model["shards"][0], "int32")],
        "fp16_shard_fused_param_offsets": [(model["shards"][1], "int32")],
        "param_info": [(model["info"], "int32")],
        "param_order": [(model["order"], "int32")],
        "param_out": list(zip(weights, dtypes, strict=True)),
        "master_param_out": [(weight, "float32") for weight in weights],
        "grad_out": list(zip(grads, dtypes, strict=True)),
        "global_scale": [([1], "float32")],
        "step": [([0], "int64")],
    }

    session = Session(mode)
    pairs = zip([*weights, *grads], dtypes * 2, strict=True)
    feed = {f"x{i}": np.asarray(reference.stored(*pair)) for i, pair in enumerate(pairs)}
    tensors, wanted = [], []
    with session.build():
        inputs = [paddle.assign(session.input(name, value)) for name, value in feed.items()]
        state = paddle_ext.distributed_fused_lamb_init(
            inputs[: len(shapes)],
            inputs[len(shapes) :],
            0.5,
            0.75,
            decayed,
            alignment,
            rank,
            nranks,
        )
        assert list(state._fields) == OUTPUTS
        for name, value in state._asdict().items():
            items = [] if value is None else value if isinstance(value, list) else [value]
            assert [list(t.shape) for t in items] == [
                list(np.shape(v)) for v, _ in expected[name]
            ], name
            tensors += items
            wanted += expected[name]
    results = session.fetch(tensors, feed)
    assert [r.dtype.name.replace("uint16", "bfloat16") for r in results] == [d for _, d in wanted]
    assert_same([reference.loaded(result) for result in results], [value for value, _ in wanted])


@pytest.mark.parametrize("mode", ["dygraph", "pir", "old_ir", "translated"])
@settings(max_examples=25)
@given(st.data())
def test_all_outputs_match_the_model(mode, data):
    shapes = data.draw(
        st.lists(st.lists(st.integers(1, 9), max_size=3).map(tuple), min_size=1, max_size=6)
    )
    each = {"min_size": len(shapes), "max_size": len(shapes)}
    half = data.draw(st.sampled_from(["float32", "float16", "bfloat16"]))
    dtypes = data.draw(st.lists(st.sampled_from(["float32", half]), **each))
    decayed = data.draw(st.lists(st.integers(0, 1), **each))
    alignment = data.draw(st.sampled_from([0, 4, 16, 128]))
    nranks = data.draw(st.integers(1, 5))
    check_all_outputs(
        mode, shapes, dtypes, decayed, alignment, data.draw(st.integers(0, nranks - 1)), nranks
    )


@pytest.mark.parametrize("rank", [0, 1])
def test_documented_example(mode, rank):
    check_all_outputs(mode, [(100,), (40,), (10,)], ["float32"] * 3, [0, 1, 1], 128, rank, 2)


@pytest.mark.parametrize("unallocated", [lambda: None, paddle.base.core.eager.Tensor])
def test_tensors_become_views_and_an_unallocated_gradient_zeros(unallocated):
    params = [paddle.ones([3]), paddle.ones([2, 2], "float16")]
    grads = [paddle.ones([3]), unallocated()]
    state = paddle_ext.distributed_fused_lamb_init(params, grads, alignment=16)
    assert state.param_out[0] is params[0]
    assert state.grad_out[1].tolist() == [[0, 0], [0, 0]]
    for value, buffer in enumerate(state[:4], 2):
        buffer.fill_(value)
    views = [params[0], state.master_param_out[1], grads[0], params[1], state.grad_out[1]]
    assert [set(view.flatten().tolist()) for view in views] == [{2}, {2}, {3}, {4}, {5}]


def test_strided_parameter_and_gradient_keep_their_values():
    values = np.arange(6, dtype="f").reshape(2, 3)
    param, grad = paddle.to_tensor(values).T, paddle.to_tensor(2 * values).T
    state = paddle_ext.distributed_fused_lamb_init([param], [grad], alignment=4)
    assert_same([param.numpy(), grad.numpy()], [values.T, 2 * values.T])
    assert state.fp32_fused_grad.tolist() == [0, 6, 2, 8, 4, 10]


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
def test_layout_beyond_two_billion_elements(mode):
    with Session(mode).build():
        params = [
            paddle.static.data("a", [2**16, 2**16 + 1], "float32"),
            paddle.static.data("b", [2**31 + 5], "float16"),
        ]
        state = paddle_ext.distributed_fused_lamb_init(params, None, rank=2, nranks=3)
        fp32, half = -(-(2**32 + 2**16) // 96) * 96, -(-(2**31 + 5) // 192) * 192
        assert list(state.fp32_fused_param.shape) == [fp32 + half]
        assert list(state.fp16_fused_grad.shape) == [half]
        assert list(state.moment1.shape) == [(fp32 + half) // 3]
        assert state.fused_param_offsets.dtype == state.step.dtype  # int64
        assert state.fp16_shard_fused_param_offsets.dtype == state.step.dtype


def test_loss_scale_that_is_already_set_is_kept():
    session = Session("old_ir")
    with session.build():
        state = paddle_ext.distributed_fused_lamb_init([paddle.ones([3])], None)
        block = session.main.global_block()
        scale = paddle.static.create_global_var([1], 128.0, "float32", persistable=True)
        block.ops[-1].desc.set_output("GlobalScale", [scale.name])
    assert [value.item() for value in session.fetch([scale, state.step])] == [128, 0]


ONE = np.ones((2, 3), "f")


@pytest.mark.parametrize(
    ("params", "grads", "options", "error", "message"),
    [
        ([ONE], [ONE], {"beta1": 1.0}, ValueError, "0 <= beta1 < 1, got beta1 = 1"),
        ([ONE], [ONE], {"beta2": -0.5}, ValueError, "got beta2 = -0.5"),
        ([ONE], [ONE], {"beta2": float("nan")}, ValueError, "got beta2 = nan"),
        ([ONE], [ONE], {"alignment": 96}, ValueError, "power of two.*alignment = 96"),
        ([ONE], [ONE], {"alignment": 2}, ValueError, r"\(4 bytes\), got alignment = 2"),
        ([ONE], [ONE], {"rank": 2, "nranks": 2}, ValueError, "got rank = 2, nranks = 2"),
        (
            [ONE],
            [ONE],
            {"apply_weight_decay": [1, 0]},
            ValueError,
            r"len\(apply_weight_decay\) = 2",
        ),
        (
            [ONE],
            [ONE],
            {"apply_weight_decay": [2]},
            ValueError,
            r"decay\[0\] must be 0 or 1, got 2",
        ),
        ([ONE], [ONE, ONE], {}, ValueError, r"len\(grad\) = 2, len\(param\) = 1"),
        ([ONE], [], {}, ValueError, "grad is empty"),
        ([], [], {}, ValueError, "param is empty"),
        (
            [ONE],
            [ONE.T],
            {},
            ValueError,
            r"grad\[0\] has shape \[3, 2\], but param\[0\] has \[2, 3\]",
        ),
        ([ONE], [ONE.astype("d")], {}, TypeError, r"grad\[0\] has dtype float64"),
        ([ONE, ONE[:0]], None, {}, ValueError, r"param\[1\] is empty: its shape is \[0, 3\]"),
        ([ONE.astype("d")], None, {}, TypeError, r"param\[0\] has dtype float64"),
        ([ONE, ONE.astype("i")], None, {}, TypeError, r"param\[1\] has dtype int32"),
        ([ONE.astype("e"), ONE.astype("H")], None, {}, TypeError, "use one half type"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(
    native_mode, params, grads, options, error, message
):
    session = Session(native_mode)
    with session.build():
        params = [session.input(f"p{i}", value) for i, value in enumerate(params)]
        grads = grads and [session.input(f"g{i}", value) for i, value in enumerate(grads)]

        def snapshot():
            return (
                [p.data_ptr() for p in params]
                if session.eager
                else len(session.main.global_block().ops)
            )

        before = snapshot()
        with pytest.raises(error, match=f"distributed_fused_lamb_init: .*{message}"):
            paddle_ext.distributed_fused_lamb_init(params, grads, **options)
        assert snapshot() == before


def test_repeated_parameter_is_refused(native_mode):
    session = Session(native_mode)
    with session.build():
        a, b = session.input("a", ONE), session.input("b", ONE)
        with pytest.raises(ValueError, match=r"param\[2\] repeats param\[0\]"):
            paddle_ext.distributed_fused_lamb_init([a, b, a], None)


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
def test_unknown_dimension_is_refused(mode):
    session = Session(mode)
    with session.build(), pytest.raises(ValueError, match=r"unknown dimension.*\[-1, 3\]"):
        paddle_ext.distributed_fused_lamb_init([session.input("p", ONE, [-1, 3])], None)
