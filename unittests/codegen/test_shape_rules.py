"""InferMeta rules, against the same rules written in Python."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support.modes import Session

from paddle_ext_codegen.spec import shape_rule
from paddle_ext_codegen.spec.errors import Location
from paddle_ext_codegen.spec.model import Text


def expected(x, y, axis, step, keep, more):
    return [
        np.broadcast_shapes(x, y),
        (*x[:axis], *[1] * keep, *x[axis:][1:]),
        ((x[axis] - 7) // -step + 7, max(y[0], 2) * min(len(more), len(x))),
        (*more, more[-1]),
    ]


def run(plugin, mode, feed, declared=None, **attributes):
    """The shapes while the graph is built, and the results."""
    session = Session(mode)
    with session.build():
        inputs = {
            name: session.input(name, v, (declared or {}).get(name)) for name, v in feed.items()
        }
        outputs = plugin.shapes(**{"z": None, **inputs}, **attributes)
        shapes = [tuple(output.shape) for output in outputs]
    return shapes, session.fetch(list(outputs), feed)


@settings(max_examples=40)
@given(
    pair=mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=3, max_side=4),
    mode=st.sampled_from(["dygraph", "pir", "old_ir", "translated"]),
    keep=st.booleans(),
    more=st.lists(st.integers(1, 3), max_size=2).map(lambda rest: [1, *rest]),
    data=st.data(),
)
def test_rules_agree_with_python_whatever_is_unknown(plugin, pair, mode, keep, more, data):
    x, y = pair.input_shapes
    axis = data.draw(st.integers(-len(x), len(x) - 1))
    step = data.draw(st.sampled_from([1, -1, x[-1], -x[-1]]))
    declared = {
        name: [data.draw(st.sampled_from([size, -1])) for size in shape]
        for name, shape in (("x", x), ("y", y))
    }
    feed = {"x": np.zeros(x, "float32"), "y": np.zeros(y, "int64")}
    built, results = run(plugin, mode, feed, declared, axis=axis, step=step, keep=keep, more=more)
    wanted = expected(x, y, axis, step, keep, more)
    assert [result.shape for result in results] == wanted
    dtypes = ["float32", "int64", "int32", "bool" if keep else "float32"]
    assert [result.dtype.name for result in results] == dtypes
    for early, late in zip(built, wanted, strict=True):
        assert all(a in (-1, b) for a, b in zip(early, late, strict=True))


def test_a_size_is_unknown_only_if_it_has_to_be(plugin):
    feed = {"x": np.zeros((2, 1, 3, 4), "f"), "y": np.zeros((2, 5, 3, 4), "f")}
    built, _ = run(plugin, "pir", feed, {"x": [-1, 1, -1, -1], "y": [2, -1, 3, -1]}, axis=1)
    assert built == [(2, -1, 3, -1), (-1, -1, -1), (13, 2), (1, 1)]


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(2, 3), (4,)], {}, r"cannot broadcast shape\(x\) = \[2, 3\] with shape\(y\) = \[4\]"),
        ([(2, 3), (1,), (2,)], {}, r"got shape\(z\) = \[2\], shape\(y\) = \[1\]"),
        ([(2, 3), (3,)], {"step": 2}, r"\[-1\] % step == 0, got shape\(x\) = \[2, 3\], step = 2"),
        ([(2, 3), (3,)], {"step": 0}, r"divides \w+ by zero"),
        ([(2, 3), (3,)], {"axis": 2}, r"shape\(x\)\[2\] does not exist, as shape\(x\) = \["),
        ([(2, 3), (3,)], {"more": [4]}, r"got more = \[4\], shape\(x\) = \[2, 3\]"),
        ([(2, 3), (3,)], {"more": []}, r"more\[0\] does not exist, as more has length 0"),
        ([(2, 3), (3,)], {"more": [1, -2]}, "more has a negative dimension, -2"),
        ([(2, 3), (3,)], {"more": [1] * 9}, "has more than 9 dimensions"),
        ([(2, 3), (3,)], {"more": [1, 2**31 - 1, 2**31 - 1]}, "is too large for a size"),
    ],
)
def test_error_names_the_op_and_the_shapes(plugin, native_mode, shapes, attributes, message):
    feed = {name: np.zeros(shape, "f") for name, shape in zip("xyz", shapes, strict=False)}
    unknown = {name: [-1] * value.ndim for name, value in feed.items()}
    for declared in (None, unknown):
        with pytest.raises(ValueError, match=f"shapes: .*{message}"):
            run(plugin, native_mode, feed, declared, **attributes)


@pytest.mark.parametrize(
    "text",
    [
        "a - (b - c) * -(d + 1) // (2 % e) == (1 if on else 2) + 3",
        "(shape(x) if if else [else, 1])[:-1][lambda] < (a if b else c if d else e)",
        "-inf < --a <= max(1, shape(x)[1:ndim(x) - 1][0])",
    ],
)
def test_rule_prints_as_it_was_written(text):
    assert str(shape_rule.check(Text(Location("ops.yaml", 1), text))) == text
