"""The spellings of GELU and SwiGLU that the formulas in ops.yaml do not find by themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable

import paddle

from paddle_ext import _dispatch, _ext_ops, _pir
from paddle_ext._dispatch.static import has_kernel
from paddle_ext._pir.match.checks import Candidate, Refusal
from paddle_ext._pir.match.patterns import Pattern, exactly, op, tensor
from paddle_ext._pir.match.search import Rule
from paddle_ext_codegen.formula.parser import parse

from . import formula

_SHORTEST_ROW = 16  # the kernel pays for each row of a packed input
_FACTORED_GELU = "out = 0.5 * x * (1 + tanh(sqrt(2 / pi) * x * (1 + 0.044715 * x * x)))"


def rules() -> list[Rule]:
    return _rules() if has_kernel(_dispatch.schemas["pd_op.ext_gelu"]) else []


@functools.cache
def _rules() -> list[Rule]:
    x, gate, value = tensor("x"), tensor("gate"), tensor("value")
    factored = parse(_FACTORED_GELU, ["x"], {}, ["out"])
    return [
        *formula.rules("gelu_tanh", factored, lambda inputs, _: [_ext_ops.gelu_tanh(*inputs)]),
        _for_one_op(_ext_ops.gelu, op("gelu", x, approximate=exactly(False))),
        _for_one_op(_ext_ops.gelu_tanh, op("gelu", x, approximate=exactly(True))),
        _for_one_op(_ext_ops.swiglu, op("swiglu", gate, value)),
        _for_one_op(_ext_ops.swiglu_packed, op("swiglu", x, None)),
    ]


def _for_one_op(ours: Callable[..., _pir.Value], pattern: Pattern) -> Rule:
    """It competes, since the formula's own rule has refused a match of a single op."""
    return Rule(ours.__name__, pattern, ours, _check, competes=True)


def _check(found: Candidate) -> None:
    if paddle.get_device() != "cpu":
        raise Refusal("it would be no faster: on this device, Paddle's op takes one pass too")
    if found.step("swiglu") is None:
        return
    first, *others = (term.shape for term in found.inputs.values())
    if others and others != [first]:
        raise Refusal(f"its inputs have the shapes {first} and {others[0]}")
    if not others and (not first or first[-1] % 2):
        raise Refusal("its last axis is not known to be even")
    if not others and first[-1] < _SHORTEST_ROW:
        raise Refusal(f"it would be slower: its rows of {first[-1]} are short")
