"""The helpers that the passes share."""

import numpy as np
import paddle
import pytest

from paddle_ext import _pir

X = np.arange(4, dtype="float32")


@pytest.fixture
def program():
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(main := paddle.static.Program()):
        yield main


def kinds(program):
    return [_pir.kind(op) for op in _pir.walk(program.global_block())]


def run(program, *fetch):
    return paddle.static.Executor().run(program, {"x": X}, list(fetch))


def test_constants(program):
    x = paddle.static.data("x", [4])
    assert _pir.scalar(paddle.full([2], 3.0)) == 3
    assert _pir.scalar(paddle.full_like(x, 2)) == 2
    assert _pir.scalar(paddle.to_tensor([0.5, 0.5])) == 0.5
    assert _pir.scalar(paddle.to_tensor([0.5, 1.0])) is None
    assert _pir.scalar(x) is None
    assert _pir.integers(x.sum(-1).get_defining_op().operand_source(1)) == [-1]


def test_clone_reads_the_mapped_operands_in_sub_blocks_too(program):
    x = paddle.static.data("x", [4])
    doubled = x + x
    start = program.global_block().num_ops()
    y = paddle.static.nn.cond(x.sum() > 0, lambda: x.sin(), lambda: x.cos())
    ops, mapping = program.global_block().ops[start:], {_pir.key(x): doubled}
    with _pir.inserting_after(ops[-1]):
        _pir.clone(ops, mapping)
    assert kinds(program).count("sin") == 2
    np.testing.assert_allclose(run(program, y, mapping[_pir.key(y)]), np.sin([X, 2 * X]), 1e-6)


def test_erased_values_give_their_replacement_or_an_error(program):
    x = paddle.static.data("x", [4])
    inner = x.exp()
    outer = inner.log()
    y = outer.sin()
    _pir.erase_unused([inner], lambda op: True)
    assert "exp" in kinds(program)  # as it is still used
    _pir.replace(outer, x)
    _pir.erase_unused([outer], lambda op: True)
    assert kinds(program) == ["data", "sin"]
    assert inner.shape == [4]
    assert "exp" in str(inner)
    np.testing.assert_allclose(run(program, outer, y), [X, np.sin(X)], 1e-6)
    with pytest.raises(ValueError, match="result of exp is no longer in the program"):
        run(program, inner, y)
    np.testing.assert_allclose(run(program, outer.cos())[0], np.cos(X), 1e-6)
    with pytest.raises(ValueError, match="result of exp is no longer in the program"):
        run(program, inner.cos())


def test_inserting_needs_no_static_mode():
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(main := paddle.static.Program()):
        x = paddle.static.data("x", [4])
        y = x.sin()
    with _pir.inserting_before(y.get_defining_op()):
        paddle.cos(x)
    assert kinds(main) == ["data", "cos", "sin"]
    assert paddle.in_dynamic_mode()


def test_only_a_pir_program_is_accepted():
    with pytest.raises(TypeError, match=r"got a Linear.*paddle_ext\.to_static"):
        _pir.require_program(paddle.nn.Linear(1, 1), "f")
    with pytest.raises(TypeError, match="old IR"):
        _pir.require_program(paddle.base.framework.Program(), "f")


@pytest.mark.parametrize(
    "arguments_of",
    [lambda loop: loop.block_arguments(), lambda loop: loop.body().args()],
    ids=["of the loop", "of its block"],
)
def test_a_held_argument_stays_itself_when_its_block_grows(program, arguments_of):
    x = paddle.static.data("x", [1])
    (y,) = paddle.static.nn.while_loop(lambda i: i < 3, lambda i: [i + 1], [x])
    loop = y.get_defining_op().as_while_op()
    (held,) = arguments_of(loop)
    identity = _pir.key(held)
    for _ in range(100):
        loop.body().add_arg(x.type())
    assert _pir.key(held) == identity == _pir.key(arguments_of(loop)[0])


def test_a_held_keyword_argument_is_not_taken_for_a_later_one(program):
    block, kind = program.global_block(), paddle.static.data("x", [1]).type()
    block.add_kwarg("first", kind)
    held = block.kwargs()["first"]
    block.erase_kwarg("first")
    block.add_kwarg("second", kind)
    assert block.kwargs()["second"] is not held
