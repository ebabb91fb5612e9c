"""Losses over a sharded vocabulary give one device's values and gradients, and gather no logits."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.partitioned import (
    Feeds,
    assert_same_as_unsharded,
    assert_same_when_ranks_differentiate,
    executor,
    mesh_of,
    new_program,
    simulate,
)

import paddle_ext
from paddle_ext import passes
from paddle_ext.sharding import constrain, partition

MESH, CLASSES, ROWS, WIDTH = mesh_of(dp=2, mp=3), 100, 6, 5


def picked(logits, labels):
    return paddle.take_along_axis(logits, labels.unsqueeze(1), 1, broadcast=False)


def class_weights():
    return paddle.arange(1, CLASSES + 1, dtype="float64")


SPELLINGS = {
    "plain": F.cross_entropy,
    "ignoring a class": lambda x, y: F.cross_entropy(x, y, ignore_index=1),
    "ignoring -100": lambda x, y: F.cross_entropy(x, y - 101 * (y == 1).astype(y.dtype)),
    "weighted": lambda x, y: F.cross_entropy(x, y, class_weights(), reduction="sum"),
    "smoothed": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.125),
    "soft": lambda x, y: F.cross_entropy(
        x, F.one_hot(y, CLASSES).astype(x.dtype) * 2, soft_label=True
    ),
    "classes first": lambda x, y: F.cross_entropy(x.T, y, axis=0, reduction="none"),
    "nll": lambda x, y: F.nll_loss(F.log_softmax(x), y, class_weights(), ignore_index=1),
    "log of softmax": lambda x, y: -picked(F.softmax(x), y).log(),
    "logsumexp": lambda x, y: x.logsumexp(1, keepdim=True) - picked(x, y),
}


def logits_and_labels(feeds, declared=ROWS):
    logits = feeds.add([ROWS, CLASSES], ("dp", "mp"), declared=[declared, CLASSES])
    labels = feeds.add([ROWS], below=CLASSES, declared=[declared])
    feeds["x1"][:4] = [1, 35, 0, CLASSES - 1]  # the second has place 1 on its rank
    return logits, labels


QUICK = ("ignoring a class", "smoothed", "nll", "logsumexp")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in SPELLINGS]
)
def test_paddles_loss_exchanges_a_few_numbers_a_row(name):
    with new_program() as (program, _):
        logits, labels = logits_and_labels(feeds := Feeds())
        loss = SPELLINGS[name](logits, labels).sum()
        feeds["x0"][2, 50] = 90  # so that others are below the CPU kernel's floor
        assert_same_when_ranks_differentiate(program, MESH, loss, feeds, 1e-7)
        gradients = paddle.static.gradients([loss], [logits])
        plan = assert_same_as_unsharded(program, MESH, [loss, *gradients], feeds, 1e-7)
    assert "replicated" not in str(plan)
    among_classes = [call for call in plan.collectives if "mp" in call.axes]
    assert max(call.bytes for call in among_classes) <= 3 * 3 * (ROWS // 2) * 8
    assert len(among_classes) == 1 or name not in ("plain", "ignoring -100", "weighted")


@pytest.mark.parametrize("name", ["ignoring -100", "smoothed"])
def test_a_rank_may_have_only_classes_that_are_ruled_out(name):
    with new_program() as (program, _):
        logits, labels = logits_and_labels(feeds := Feeds(), declared=-1)
        loss = SPELLINGS[name](logits, labels)
        feeds["x0"][:, 60:] = -np.inf
        assert_same_when_ranks_differentiate(program, MESH, loss, feeds, 1e-7)
        gradients = paddle.static.gradients([loss], [logits])
        assert_same_as_unsharded(program, MESH, [loss, *gradients], feeds, 1e-7)


def test_an_ignored_row_may_have_all_classes_ruled_out():
    with new_program() as (program, _):
        logits, labels = logits_and_labels(feeds := Feeds())
        loss = SPELLINGS["ignoring a class"](logits, labels)
        feeds["x0"][0] = -np.inf
        assert_same_when_ranks_differentiate(program, MESH, loss, feeds, 1e-7)
        gradients = paddle.static.gradients([loss], [logits])
        assert_same_as_unsharded(program, MESH, [loss, *gradients], feeds, 1e-7)


OVERFLOWS = {  # the feed, the place in it and the value
    "an ignored row": ("x0", (1, 1), np.inf),
    "all classes": ("x2", slice(None), -np.inf),
    "a weight": ("x1", (0, 99), -np.inf),
    "a row": ("x0", (0, 1), np.nan),
    "a class": ("x2", 99, np.inf),
    "a class to NaN": ("x2", 99, np.nan),
}


@pytest.mark.parametrize("fused", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 2)) for i, n in enumerate(OVERFLOWS)]
)
def test_what_is_not_finite_on_one_device_is_not_finite_on_ranks(name, fused):
    mesh, (feed, place, value) = mesh_of(mp=2), OVERFLOWS[name]
    with new_program() as (program, _):
        feeds = Feeds()
        x = feeds.add([4, WIDTH], None, "float32", declared=[-1, WIDTH])
        weight = feeds.add([WIDTH, CLASSES], (None, "mp"), "float32")
        bias = feeds.add([CLASSES], ("mp",), "float32")
        labels = feeds.add([4], below=CLASSES, declared=[-1])
        feeds["x3"][:], feeds[feed][place] = [2, 0, 60, 70], value
        loss = F.cross_entropy(x @ weight + bias, labels, ignore_index=0, reduction="sum")
        stock = program.clone(mapping := paddle.pir.IrMapping())
        with paddle.static.program_guard(stock):
            total, *leaves = map(mapping.look_up, (loss, x, weight, bias))
            fetches = [total, *paddle.static.gradients([total], leaves)]
        expected = executor().run(stock, feed=feeds, fetch_list=fetches)
        if fused:
            assert len(passes.fuse(program).fused) == 1
        by_ranks = simulate(partition(program, mesh, [loss]), feeds, None, ["x0", "x1", "x2"])
        gradients = paddle.static.gradients([loss], [x, weight, bias])
        found = simulate(partition(program, mesh, [loss, *gradients]), feeds)
    assert not all(np.isfinite(each).all() for each in expected)
    for actual, wanted in zip([*found, *by_ranks], [*expected, *expected[1:]], strict=True):
        assert not np.isfinite(actual[~np.isfinite(wanted)]).any()
    if np.isfinite(expected[0]):
        np.testing.assert_allclose(found[0], expected[0], rtol=1e-5)


@pytest.mark.parametrize("label", [-1, CLASSES])
@pytest.mark.parametrize("name", ["plain", "smoothed", "ours"])
def test_a_label_that_no_rank_has_is_an_error(name, label):
    with new_program() as (program, _):
        logits, labels = logits_and_labels(feeds := Feeds())
        if name == "ours":
            weight = feeds.add([WIDTH, CLASSES], (None, "mp"))
            loss = paddle_ext.linear_cross_entropy(feeds.add([ROWS, WIDTH]), weight, labels)
        else:
            loss = SPELLINGS[name](logits, labels)
        feeds["x1"][0] = label
        with pytest.raises(ValueError, match="100 classes"):
            simulate(partition(program, MESH, [loss]), feeds)


@pytest.mark.parametrize(
    ("rows", "classes", "smoothing", "expected"),
    [
        ("dp", None, 0.1, []),
        (None, "mp", 0.0, ["all_gather", "all_reduce"]),
        ("dp", "mp", 0.1, ["all_gather", "all_reduce"]),
    ],
)
def test_ours_is_cut_by_rows_and_by_classes(rows, classes, smoothing, expected):
    with new_program() as (program, _):
        feeds = Feeds()
        x = feeds.add([4, 150, WIDTH], (rows, None, None), declared=[-1, -1, WIDTH])
        weight, bias = (
            feeds.add([WIDTH, CLASSES], (None, classes)),
            feeds.add([CLASSES], (classes,)),
        )
        labels = feeds.add([4, 150, 1], below=60, declared=[-1, -1, 1])
        feeds["x3"][0, 3:] = -100
        if not smoothing:
            feeds["x2"][60:] = -np.inf
        losses = paddle_ext.linear_cross_entropy(
            x, weight, labels, bias, reduction="none", label_smoothing=smoothing
        )
        loss = losses.sin().sum()
        assert_same_when_ranks_differentiate(program, MESH, loss, feeds)
        gradients = paddle.static.gradients([loss], [x, weight, bias])
        plan = assert_same_as_unsharded(program, MESH, [losses, *gradients], feeds)
    assert "replicated" not in str(plan)
    assert [call.kind for call in plan.collectives if call.axes != ("dp",)] == expected
    assert {call.kind for call in plan.collectives if call.axes == ("dp",)} <= {"all_reduce"}


@pytest.mark.parametrize("fused", [False, True])
def test_a_tied_embedding_stays_in_pieces(fused):
    with new_program() as (program, _):
        feeds = Feeds()
        table = feeds.add([CLASSES, WIDTH], ("mp", None))
        ids, labels = (feeds.add([2, 3], below=CLASSES) for _ in range(2))
        feeds["x0"] *= 6  # so that some are below the CPU kernel's floor
        hidden = constrain(F.embedding(ids, table, padding_idx=3), (None, None, None))
        logits = paddle.matmul(hidden, table, transpose_y=True)
        loss = F.cross_entropy(logits.reshape([-1, CLASSES]), labels.reshape([-1]))
        if fused:
            assert len(passes.fuse(program).fused) == 1
        assert_same_when_ranks_differentiate(program, MESH, loss, feeds)
        gradients = paddle.static.gradients([loss], [table])
        plan = assert_same_as_unsharded(program, MESH, [loss, *gradients], feeds)
    rows = 6 * 8
    assert [(call.kind, call.bytes) for call in plan.collectives] == [
        ("all_reduce", rows * WIDTH),
        ("all_gather", rows * 3 * (4 if fused else 3)),
        ("all_reduce", rows * WIDTH),
    ]
