"""A rotary embedding that pairs neighbouring columns, on the CPU. Formulas find the other kind."""

from __future__ import annotations

from paddle_ext import _ext_ops, _pir
from paddle_ext._pir import lists
from paddle_ext._pir.match.checks import Candidate, Refusal
from paddle_ext._pir.match.patterns import ANYTHING, Pattern, Step, either, op, tensor
from paddle_ext._pir.match.search import Rule
from paddle_ext._pir.match.terms import SHAPES, Term

_COLUMNS = ("even columns", "odd columns")
_MERGE = "merge"

_x, _cosine, _sine = tensor("x"), tensor("cosine"), tensor("sine")
_even, _odd = (Step("strided_slice", (_x,), role) for role in _COLUMNS)


def _interleaved(even: Pattern, odd: Pattern) -> Pattern:
    pairs = op("stack", [even, odd], axis=-1)
    return either(Step("flatten", (pairs,), _MERGE), Step("reshape", (pairs, ANYTHING), _MERGE))


def _check(found: Candidate) -> None:
    x, cosine, sine = (found.inputs[name] for name in ("x", "cosine", "sine"))
    if (width := x.shape[-1]) < 2 or width % 2:
        raise Refusal("its last axis is not known to be even")
    if found.output.dtype not in ("float32", "float64"):
        raise Refusal(f"it is in {found.output.dtype}")
    if not found.output.value.stop_gradient and not all(
        table.value.stop_gradient for table in (cosine, sine)
    ):
        raise Refusal("its tables need a gradient")
    for pattern, step in found.roles:
        if pattern.role in _COLUMNS and _columns(step) != range(
            _COLUMNS.index(pattern.role), width, 2
        ):
            raise Refusal(f"a slice does not take the {pattern.role}")
        if pattern.role == _MERGE and not _restores_shape(step, x):
            raise Refusal("its pairs may not return to their input's shape")
    columns = width if found.output.behind_copies().head == "+" else width // 2
    sizes = zip(cosine.shape[-2::-1], x.shape[-2::-1], strict=False)
    if not (
        cosine.shape == sine.shape
        and cosine.shape[-1:] == [columns]
        and len(cosine.shape) <= len(x.shape)
        and all(own in (1, size) or (own == -1 and size != 1) for own, size in sizes)
    ):
        raise Refusal(f"tables of shapes {cosine.shape} and {sine.shape} do not fit {x.shape}")


def _columns(step: Term) -> range | None:
    shape = step.operands[0].shape
    axes, *bounds = map(step.attribute, ("axes", "starts", "ends", "strides"))
    if axes not in ([-1], [len(shape) - 1]) or not all(isinstance(each, list) for each in bounds):
        return None
    return range(shape[-1])[slice(*(each[0] for each in bounds))]


def _restores_shape(merge: Term, x: Term) -> bool:
    """A reshape might swap two unknown sizes."""
    if merge.shape != x.shape:
        return False
    unknown = [axis for axis, size in enumerate(x.shape) if size < 0]
    if merge.head == "flatten" or len(unknown) < 2:
        return True
    sizes, terms = merge.op.operand_source(1), merge.terms
    if fixed := terms.integers(sizes):
        return sum(fixed[axis] != 0 for axis in unknown) < 2
    if (maker := terms.of(sizes).behind_copies()).head in SHAPES:
        return maker.operands[0].behind_copies() is x.behind_copies()
    given = lists.items(maker.op.operand_source(0) if maker.head == "stack" else sizes)
    found = [terms.of(each).behind_copies() for each in given]
    return len(found) == len(x.shape) and all(
        found[axis].head == "size"
        and found[axis].details[0] == [axis]
        and found[axis].operands[0].behind_copies() is x.behind_copies()
        for axis in unknown
    )


def _replace(x: _pir.Value, cosine: _pir.Value, sine: _pir.Value) -> _pir.Value:
    return _ext_ops.rotary_interleaved(x, cosine, sine)


RULE = Rule(
    "rotary_interleaved",
    either(
        _x * _cosine + _interleaved(-_odd, _even) * _sine,
        _interleaved(_even * _cosine - _odd * _sine, _odd * _cosine + _even * _sine),
    ),
    _replace,
    _check,
    broadcasts=True,
)
