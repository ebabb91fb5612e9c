"""`break`, `continue`, `return` and `else` mean in a trace and an export what they do in Python."""

import importlib.util
import itertools
import random

import paddle
import pytest
from paddle.static import InputSpec

import paddle_ext

pytestmark = pytest.mark.filterwarnings("ignore")

LOOPS = [
    "for i in range(3):",
    "for i in range(t % 4):",
    "for i in range(5, 0, -2):",
    "for i in {4: 0, 7: 0}:",
    "for i, _ in zip((1, 2), 'ab'):",
    "for _, i in enumerate([2, 5, 1]):",
]
MODULE = """
import contextlib
import itertools
import paddle

def f(t):
    i, turns = 0, itertools.cycle([2, 3, 4, 3, 5])  # so a test that is repeated shows
{}
    return t * 10 + i

def model(x):
    return x + paddle.to_tensor([f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)])
"""


def random_source(seed):
    draw, numbers = random.Random(seed), itertools.count(1)

    def block(depth, in_loop):
        lines = [line for _ in range(draw.randint(1, 2)) for line in statement(depth, in_loop)]
        return ["    " + line for line in lines]

    def perhaps(header, depth, in_loop):
        return [header, *block(depth, in_loop)] if draw.random() < 0.4 else []

    def statement(depth, in_loop):
        step, test = f"t = (t * 3 + i + {next(numbers)}) % 1009", "if t % next(turns):"
        leave = draw.choice(["return t // (t % 3 + 1)", *["break", "break", "continue"] * in_loop])
        if not depth:
            return draw.choice([[step], [step, leave], [test, "    " + leave, step]])
        inner, counter = depth - 1, f"n{next(numbers)}"
        match draw.choice(["if", "with", "try", "for", "for", "while"]):
            case "if":
                return [test, *block(inner, in_loop), *perhaps("else:", inner, in_loop), step]
            case "with":
                return ["with contextlib.nullcontext():", *block(inner, in_loop), step]
            case "try":
                lines = ["try:", "    t // (t % 3)", *block(inner, in_loop), "except Exception:"]
                lines += [*block(inner, in_loop), *perhaps("else:", inner, in_loop)]
                return [*lines, "finally:", "    t += 7"]
            case "for":
                header = [draw.choice(LOOPS)]
            case _:
                header = [f"{counter} = 0", f"while {counter} < 3:", f"    {counter} += 1"]
        return [*header, *block(inner, True), *perhaps("else:", inner, in_loop), step]

    return MODULE.format("\n".join(block(2, False)))


@pytest.mark.parametrize("seed", range(25))
def test_a_random_function_is_traced_as_python_runs_it(seed, tmp_path):
    (path := tmp_path / "drawn.py").write_text(random_source(seed))
    spec = importlib.util.spec_from_file_location("drawn", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    converted, x = paddle_ext.to_static(module.model), paddle.zeros([8], "int64")
    assert converted(x).tolist() == module.model(x).tolist()
    assert [each.not_traced for each in converted.reports] == [None]


def breaks_an_inner_loop(t):
    for _ in range(2):
        count = t * 0
        while count < 3:
            count, t = count + 1, t + 1
            if t > 4:
                break
        t = t * 2
    return t


def has_an_else(t):
    count = t * 0
    while count < 2:
        count, t = count + 1, t + 1
        if t > 4:
            break
    else:
        t = t * 100
    return t


def keeps_its_counter(t):
    i = t * 0
    for i in range(t - 2):
        if i > 1:
            break
    return t * 10 + i


def leaves_an_endless_loop(t):
    numbers = itertools.count()
    for number in numbers:
        if number == 3:
            break
    return t + next(numbers)


def first_that_divides(numbers):
    for number in numbers:
        try:
            if number < 5:
                return 12 // number
        except ZeroDivisionError:
            pass
    return None


def returns_from_a_loop(t):
    numbers = iter([7, 0, 3, 100, 200])
    return t * first_that_divides(numbers) + next(numbers)


def returns_early(t):
    if t > 4:
        return t * 2
    if t < 0:
        return t - 7
    return t + 1


@pytest.mark.parametrize(
    "function",
    [
        breaks_an_inner_loop,
        has_an_else,
        keeps_its_counter,
        leaves_an_endless_loop,
        returns_from_a_loop,
        returns_early,
    ],
)
def test_later_calls_and_the_export_take_each_way(function, tmp_path):
    converted, path = paddle_ext.to_static(function), str(tmp_path / "model")
    paddle.jit.save(converted, path, [InputSpec([], "int64")])
    loaded = paddle.jit.load(path)
    for t in map(paddle.to_tensor, range(-3, 7)):
        assert int(converted(t)) == int(loaded(t)) == int(function(t))
    assert [each.not_traced for each in converted.reports] == [None, None]  # export, calls
