"""The notation of sharding rules, and the checkpoint's arithmetic on pieces."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_ext._optimizer.checkpoint import recut
from paddle_ext_codegen.spec import sharding_rule
from paddle_ext_codegen.spec.errors import Location, SpecError


def read(text):
    return sharding_rule.read(text, Location("ops.yaml", 7), ["x", "y"], ["out"], {"axis"})


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("(i,k),(k,j)->(i,j);sum(k)", "x(i, k), y(k, j) -> out(i, j); sum(k)"),
        ("y(*a:axis, *_) -> out(*a)", "x(*_), y(*a:axis, *_) -> out(*a)"),
        ("x(*a), y() -> out(); max(*a)", "x(*a), y() -> out(); max(a)"),
    ],
)
def test_a_rule_prints_back_in_the_ops_order(text, canonical):
    assert str(read(text)) == canonical
    assert sharding_rule.parse(canonical) == read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x(i)", "needs one '->'"),
        ("x[i] -> out(i)", "expected a tensor"),
        ("x(2) -> out()", "expected a factor"),
        ("xx(i) -> out(i)", "did you mean 'x'"),
        ("(i) -> (i)", "has 1 inputs, but the op has 2"),
        ("x(i), (i) -> out(i)", "has no name"),
        ("x(i), x(i) -> out(i)", "repeats 'x'"),
        ("x(i, i) -> out(i)", "repeats 'i'"),
        ("x(*i) -> out(i)", r"has a \* only in places"),
        ("x(*a, *b) -> out(*a, *b)", "nothing says where"),
        ("x(*a:axes, *_) -> out(*a)", "did you mean 'axis'"),
        ("x(i, k) -> out(i)", "lacks the factor 'k'"),
        ("x(i) -> out(i, j)", "no input has the factor 'j'"),
        ("x(i) -> out(); mean(i)", "unknown reduction 'mean'"),
        ("x(i) -> out(i); sum(k)", "unknown factor 'k'"),
    ],
)
def test_a_mistake_is_explained_at_its_line(text, message):
    with pytest.raises(SpecError, match=f"ops.yaml:7: error: .*{message}"):
        read(text)


@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_stretches_of_two_boxes_share_what_numpy_says(data, shape):
    whole = np.arange(np.prod(shape)).reshape(shape)

    def interval(size):
        return tuple(sorted(data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2))))

    def stretch():
        box = tuple(map(interval, shape))
        flat = whole[tuple(slice(*ends) for ends in box)].ravel()
        begin, end = interval(flat.size)
        return recut.Stretch(box, begin, end), flat[begin:end]

    (held, source), (wanted, expected) = stretch(), stretch()
    target, shared = np.full_like(expected, -1), np.isin(expected, source)
    recut.copy_shared(source, held, target, wanted)
    np.testing.assert_array_equal(target, np.where(shared, expected, -1))
    assert recut.count_shared(held, wanted) == shared.sum()
