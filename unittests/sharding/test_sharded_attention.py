"""The partitioner divides attention by batch and heads."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.partitioned import Feeds, assert_same_as_unsharded, mesh_of, new_program, simulate

import paddle_ext
from paddle_ext import _attention
from paddle_ext.sharding import partition

MESH, BY_HEADS = mesh_of(dp=2, mp=2), ("dp", None, "mp", None)


@pytest.mark.parametrize(
    ("key_heads", "mask", "key_axis", "expected"),
    [
        (6, [3, 1, 4, 5], 2, set()),
        (2, [6, 1, 5], 1, set()),
        (1, [4, 5], 2, {"all_reduce"}),  # the one head's gradients
        (3, [5], 2, {"all_gather"}),  # or a group would be torn apart
    ],
)
def test_it_is_cut_by_batch_and_heads(key_heads, mask, key_axis, expected):
    with new_program() as (program, _):
        feeds = Feeds()
        shape = [3, 5, key_heads, 2] if key_axis == 2 else [3, key_heads, 5, 2]
        inputs = [feeds.add([3, 4, 6, 2], BY_HEADS, "float32")]
        inputs += [feeds.add(shape, None, "float32") for _ in "kv"]
        added = feeds.add(mask, None, "float32")
        added.stop_gradient = True
        out = _attention.tiled(inputs, added, 0.0, (2, key_axis, key_axis, 2), causal=True)
        gradients = paddle.static.gradients([out], inputs, [feeds.add(out.shape, None, "float32")])
        plan = assert_same_as_unsharded(program, MESH, [out, *gradients], feeds, 1e-5)
    assert {each.kind for each in plan.collectives} == expected
    assert "replicated" not in str(plan)


def test_each_piece_draws_a_mask_that_its_replicas_and_its_gradient_share():
    with new_program() as (program, _):
        feeds = Feeds()
        q, k, v = (feeds.add([2, 4, 2, 4], ("dp", None, None, None), "float32") for _ in "qkv")
        out = paddle_ext.attention(q, k, v, dropout_p=0.5)
        (v_grad,) = paddle.static.gradients([out], [v], [feeds.add(out.shape, None, "float32")])
        for name in ("x0", "x1", "x2"):
            feeds[name][1] = feeds[name][0]
        plan = partition(program, MESH, [out, v_grad])
        result, v_grad = simulate(plan, feeds)
    assert not plan.collectives
    assert not np.allclose(result[0], result[1])
    # With one mask, the result is linear in v.
    assert (v_grad * feeds["x2"]).sum() == pytest.approx((result * feeds["x3"]).sum(), rel=1e-4)


def tiled_keys(x, groups):
    batch, length, (heads, size) = paddle.shape(x)[0], paddle.shape(x)[1], x.shape[2:]
    return x.unsqueeze(3).tile([1, 1, 1, groups, 1]).reshape([batch, length, heads * groups, size])


def expanded_keys(x, groups):
    batch, length, (heads, size) = paddle.shape(x)[0], paddle.shape(x)[1], x.shape[2:]
    x = x.unsqueeze(3).expand([batch, length, heads, groups, size])
    return x.reshape([batch, length, heads * groups, size])


def by_hand(repeat):
    def attend(q, k, v):
        k, v = (repeat(each, q.shape[2] // k.shape[2]) for each in (k, v))
        q, k, v = (each.transpose([0, 2, 1, 3]) for each in (q, k, v))
        return (F.softmax(paddle.matmul(q, k, transpose_y=True)) @ v).transpose([0, 2, 1, 3])

    return attend


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 2), (9, 3)])
@pytest.mark.parametrize(
    "attend",
    [
        by_hand(tiled_keys),
        by_hand(expanded_keys),
        by_hand(lambda x, groups: x.repeat_interleave(groups, 2)),
        F.scaled_dot_product_attention,
        paddle_ext.attention,
    ],
)
def test_a_block_with_open_sizes_is_cut_by_its_groups_of_heads(attend, heads, key_heads):
    with new_program() as (program, _):
        feeds = Feeds()
        x = feeds.add([4, 3, 5], ("dp", None, None), "float32", declared=[-1, -1, 5])
        weights = [
            feeds.add([5, 2 * n], (None, "mp"), "float32") for n in (heads, *[key_heads] * 2)
        ]
        joined = attend(*((x @ w).reshape([0, 0, w.shape[1] // 2, 2]) for w in weights))
        sizes = [paddle.shape(x)[0], paddle.shape(x)[1], -1]
        weights.append(feeds.add([2 * heads, 5], ("mp", None), "float32"))
        out = joined.reshape([0, 0, -1] if attend is paddle_ext.attention else sizes) @ weights[3]
        gradients = paddle.static.gradients([out.sin().mean()], [x, *weights])
        plan = assert_same_as_unsharded(program, MESH, [out, *gradients], feeds, 1e-4)
    assert "replicated" not in str(plan)
    if key_heads == 2:
        assert [call.kind for call in plan.collectives if "mp" in call.axes] == ["all_reduce"] * 2
        assert {call.kind for call in plan.collectives} == {"all_reduce"}


@pytest.mark.parametrize(
    ("spec", "last"), [(("dp", None, None, None), 8), ((None, None, "mp", None), -1)]
)
def test_traced_sizes_that_do_not_suit_the_pieces_are_an_error(spec, last):
    with new_program() as (program, _):
        feeds = Feeds()
        x = feeds.add([2, 6, 4, 2], spec, declared=[-1, -1, 4, 2])
        sizes = paddle.shape(feeds.add([3, 4 if last > 0 else 2], declared=[-1, -1]))
        plan = partition(program, MESH, [x.reshape([sizes[0], sizes[1], last])])
        with pytest.raises(
            ValueError, match=r"reshape at .* cannot give a sharded tensor the shape"
        ):
            simulate(plan, feeds)
