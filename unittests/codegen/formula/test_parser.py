"""What a formula may say, and where each mistake in one is reported."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.random_formulas import random_formula

from paddle_ext_codegen.formula.derivative import derivative
from paddle_ext_codegen.formula.evaluate import evaluate
from paddle_ext_codegen.formula.parser import parse
from paddle_ext_codegen.formula.shapes import output_shapes
from paddle_ext_codegen.spec import yaml_file
from paddle_ext_codegen.spec.errors import SpecError


def problem(text, inputs="x", attributes=None, locate=None):
    with pytest.raises(SpecError) as failure:
        parse(text, inputs, attributes or {}, ["out"], locate)
    (only,) = failure.value.problems
    return only


# Each error is to point at what follows the @.
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("out = x * @sigmod(x)", "did you mean 'sigmoid'?"),
        ("gate = x\nout = x * @gat", "did you mean 'gate'?"),
        ("out = @relu(x)", "write where(x > 0, x, 0)"),
        ("out = @expm1(x)", "has no 'expm1'"),
        ("a, b = @split(x, 2)", "a part per name"),
        ("out = x > @0 & x < 1", "(a < b) & (c < d)"),
        ("out = x / @x.shape[-1]", "cannot read a size"),
        ("out = @sum(x, axis=0)", "always takes the last axis"),
        ("out = @where(x > 0, x)", "write where(condition, x, y)"),
        ("out = where(@x, x, 0)", "'x' is not a condition"),
        ("out = sum(@mean(x))", "already one number for each row"),
        ("out = @x if x > 0 else 0", "write where(condition, x, y)"),
        ("out = @x[0]", "split(x)"),
        ("out = @x % 2", "the operators are"),
        ("out = @np.exp(x)", "by its bare name"),
        ("out = x * @'é'", "use numbers, names"),
        ("out = @split(x)", "a step of its own"),
        ("out = x / @0", "divides by zero"),
        ("out = x * @1e999", "too large"),
        ("@import math", "expected a step"),
        ("out = x\n@out += 1", "expected a step"),
        ("out = x\n@out = out + 1", "line 1 defines 'out' too"),
        ("@x = x * 2\nout = x", "is an argument"),
        ("@spare = exp(x)\nout = x", "no output depends on 'spare'"),
        ("@spare = 2\nout = x * 2", "no output depends on 'spare'"),
        ("@result = x", "no step gives the output 'out'"),
        ("@out = 2", "depends on no tensor"),
        ("a, b = split(x)\nout = 1 + @a * x", "1/2 and 1 times the length of 'x'"),
        ("a, b, c, d, e = split(@x)\nf, g, h, i = split(a)\nout = f", "limit of 16 pieces"),
        ("out = @(x +", "never closed"),
    ],
)
def test_mistake_is_named_at_its_place(text, message):
    found, before = problem(text.replace("@", "")), text.partition("@")[0].split("\n")
    assert message in found.message
    assert (found.where.line, found.where.column) == (len(before), len(before[-1]))


def test_place_is_that_in_the_spec_file(tmp_path):
    path = tmp_path / "ops.yaml"
    path.write_text("doc : a\ncompute : |\n  a = x  # größer\n\n  out = a   * oops\n", "utf-8")
    scalar = yaml_file.load(path).pairs()[1][1].scalar()
    assert problem(scalar.value, locate=scalar.locate).where[:3] == (str(path), 5, 14)


def test_a_named_constant_is_used_even_if_it_is_folded_away():
    formula = parse("n = 3\nhalf = 0.5\nk = -half\nout = 4 * k * x ** n", "x", {}, ["out"])
    assert evaluate(formula, {"x": 2.0})["out"] == -16


def test_unused_and_unsuitable_arguments():
    assert "no output depends on 'y'" in problem("out = x", "xy").message
    assert "cannot take 'str mode'" in problem("out = x", "x", {"mode": "str"}).message
    assert "rename the argument" in problem("out = x * lambda", "x", {"lambda": "float"}).message


def test_a_number_as_a_default_spells_it():
    assert "without a suffix" in problem("out = 0.5f * x").message


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("softplus", lambda x: np.logaddexp(x, 0)),
        ("sign", np.sign),
        ("var", np.var),
        ("amin", np.amin),
    ],
)
def test_the_suggested_spelling_is_the_function(name, expected):
    spelling = problem(f"out = {name}(x)").message.partition("; write ")[2]
    x = np.array([-1000.0, -1, 0, 2, 1000])
    found = evaluate(parse(f"out = {spelling}", "x", {}, ["out"]), {"x": x})
    np.testing.assert_allclose(found["out"], expected(x))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("out = " + "-" * 60 + "x", "limit of 48 levels"),
        ("out = " + "x + " * 4000 + "x", "limit of 48 levels"),
        ("out = " + "-" * 16000 + "x", "limit of 48 levels"),
        ("t0 = x\n" + "".join(f"t{i + 1} = sin(t{i})\n" for i in range(300)), "limit of 256"),
    ],
    ids=range(4),
)
def test_limits(text, message):
    assert message in problem(text).message


def test_conditions_may_be_chained_joined_and_used_as_numbers():
    text = "out = (0 < x <= 2) + 10 * (x == 3 or not x >= 0) + 100 * ((x > 1) & ~(x != 2))"
    found = evaluate(parse(text, "x", {}, ["out"]), {"x": np.arange(-1.0, 4)})
    np.testing.assert_array_equal(found["out"], [10, 0, 1, 101, 10])


@pytest.mark.parametrize(
    ("text", "x", "y", "expected"),
    [
        ("out = x * y", (), (), ()),
        ("out = x * y", (0, 1), (3,), (0, 3)),
        ("out = x * sum(y)", (2, 3), (5,), (2, 3)),
        ("a, b = split(x)\nout = a * b * y", (2, 6), (2, 1), (2, 3)),
        ("a, b = split(x)\nout = a * b * y", (2, 5), (1,), "'x' is 5, but must be 4"),
        ("out = concat(x, y)", (2,), (3,), "'x' is 2, but must be 3"),
        ("out = x * y * sum(x)", (2, 1), (3,), "'x' is 1, but must be 3"),
    ],
)
def test_shapes(text, x, y, expected):
    formula = parse(text, "xy", {}, ["out"])
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            output_shapes(formula, {"x": x, "y": y})
    else:
        assert output_shapes(formula, {"x": x, "y": y}) == {"out": expected}


@settings(max_examples=200)
@given(
    st.integers(0, 50),
    st.integers(0, 400),
    st.integers(0, 4),
    st.text("x1(),=*<~&.\n _é\0", max_size=3),
)
def test_a_damaged_formula_is_read_or_refused(seed, position, length, inserted):
    case = random_formula(seed)
    position %= len(case.text)
    text = case.text[:position] + inserted + case.text[position + length :]
    try:
        formula = parse(text, case.inputs, case.attributes, case.outputs)
    except SpecError as failure:
        assert ": error: " in str(failure)  # noqa: PT017
    else:
        assert list(derivative(formula).outputs) == [f"{name}_grad" for name in case.inputs]
