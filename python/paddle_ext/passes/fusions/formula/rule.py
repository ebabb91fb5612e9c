"""The rules of the loaded ops that have a formula, and what they check."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import paddle

from paddle_ext import _dispatch, _paddle, _pir
from paddle_ext._dispatch.static import has_kernel
from paddle_ext._pir.match.checks import Candidate, Refusal, fits
from paddle_ext._pir.match.search import Rule
from paddle_ext._pir.match.terms import Term, rounded
from paddle_ext_codegen.formula import shapes
from paddle_ext_codegen.formula.derivative import derivative
from paddle_ext_codegen.formula.evaluate import scalar
from paddle_ext_codegen.formula.graph import (
    Formula,
    Kind,
    Node,
    node,
    number,
    ordered,
    rebuilt,
)

from .attributes import solve
from .gain import check_gain
from .spellings import Spellings

_OURS = "ext_"
_MOST_FLAGS = 3
# A pattern is matched by recursion, and a step once for each of its uses.
_MOST_DEPTH, _MOST_USES = 40, 2000
_COMPARISONS = ("less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal")
_ATTRIBUTES, _COPIED = "all attributes", "copied inputs"  # no input can have these names

Build = Callable[[tuple[Any, ...], tuple[Any, ...]], Sequence[_pir.Value]]


def loaded_rules() -> list[Rule]:
    """The users' come before ours, and then the longest formula comes first."""
    found = [
        (name, x.formula) for name, x in _dispatch.schemas.items() if x.formula and has_kernel(x)
    ]
    found.sort(key=lambda each: (each[0].startswith(f"pd_op.{_OURS}"), -len(each[1].nodes)))
    return [rule for name, _ in found for rule in _rules_of_op(name)]


@functools.cache
def _rules_of_op(name: str) -> list[Rule]:
    schema = _dispatch.schemas[name]
    assert schema.formula is not None
    if any(each.intermediate for each in schema.outputs):
        return []
    return list(rules(schema.type.removeprefix(_OURS), schema.formula, _dispatch.Op(schema)))


def rules(name: str, formula: Formula, build: Build) -> Iterator[Rule]:
    """One for each setting of its bool attributes. `build` takes inputs and attributes."""
    flags = [key for key, kind in formula.attributes.items() if kind == "bool"]
    if len(flags) > _MOST_FLAGS or _is_too_large(formula):
        return
    for values in itertools.product((False, True), repeat=len(flags)):
        setting = dict(zip(flags, values, strict=True))
        decide = functools.partial(_decided, setting)
        results = {key: rebuilt(value, decide) for key, value in formula.outputs.items()}
        decided = replace(formula, outputs=results)
        if (last := _last_output(decided)) and _is_worth_finding(decided):
            fusion = _Fusion(formula, decided, last, setting, build)
            parts = fusion.spellings.pattern, fusion.replace, fusion.check
            with contextlib.suppress(ValueError):  # the last output may only repeat another
                yield Rule(name, *parts, broadcasts=True, competes=True)


def _last_output(formula: Formula) -> str | None:
    """The one of which all the others are steps."""
    values = set(formula.outputs.values())
    if len(values) < len(formula.outputs) or any(x.kind is Kind.SCALAR for x in values):
        return None
    return next((name for name, x in formula.outputs.items() if values <= {*ordered([x])}), None)


def _with_results(formula: Formula, last: str) -> Node:
    """That output, with a "result" node around each other one, which no regrouping crosses."""
    names = {value: name for name, value in formula.outputs.items() if name != last}
    new: dict[Node, Node] = {}
    for each in formula.nodes:
        step = node(each.op, *(new[arg] for arg in each.args), value=each.value)
        new[each] = node("result", step, value=names[each]) if each in names else step
    return new[formula.outputs[last]]


def _is_too_large(formula: Formula) -> bool:
    depths: dict[Node, int] = {}
    uses: dict[Node, int] = {}
    for each in formula.nodes:
        depths[each] = 1 + max((depths[arg] for arg in each.args), default=0)
        uses[each] = 1 + sum(uses[arg] for arg in each.args)
    return max(depths.values()) > _MOST_DEPTH or max(uses.values()) > _MOST_USES


def _decided(flags: Mapping[str, bool], value: Node) -> Node:
    """Without the branches and the arithmetic that Python would do while it traces."""

    def is_known(each: Node) -> bool:
        return all(leaf.op not in ("input", "attribute") for leaf in ordered([each]))

    if value.op == "where" and is_known(value.args[0]):
        chosen = value.args[1 if scalar(value.args[0], flags) else 2]
        # The op broadcasts it against the other branch, which a trace would not.
        return chosen if _length_givers(chosen) == _length_givers(value) else value
    return number(scalar(value, flags)) if is_known(value) and not value.is_condition else value


def _length_givers(value: Node) -> set[Node]:
    """The rows whose last axes broadcast to its own."""
    if value.op in ("input", "part", "concat"):
        return {value}
    return {row for arg in value.args if value.kind is Kind.ROW for row in _length_givers(arg)}


def _is_worth_finding(formula: Formula) -> bool:
    """Paddle's own ops keep nothing for the gradient of a linear formula, where ours would."""
    steps = [each for each in formula.nodes if each.args and each.kind is not Kind.SCALAR]
    if len(steps) < 2 or len(_inputs_of(formula)) < len(formula.inputs):
        return False
    if any(each.is_condition and each.kind is Kind.SCALAR for each in formula.nodes):
        return False
    return not _inputs_of(derivative(formula)).isdisjoint(formula.inputs)


def _inputs_of(formula: Formula) -> set[str]:
    return {each.value for each in formula.nodes if each.op == "input"}


class _Fusion:
    def __init__(
        self, whole: Formula, decided: Formula, last: str, flags: Mapping[str, bool], build: Build
    ) -> None:
        self._whole, self._formula, self._flags, self._build = whole, decided, flags, build
        self._last, self.spellings = last, Spellings(_with_results(decided, last))
        gradients = derivative(replace(decided, outputs={last: decided.outputs[last]}))
        self._only_compared = [
            name
            for name in decided.inputs
            if not _has_seed(gradients.outputs[f"{name}_grad"], whole)
        ]

    def replace(self, /, **found: Any) -> Any:
        found |= {name: paddle.assign(found[name]) for name in found[_COPIED]}
        built = self._build(tuple(found[name] for name in self._whole.inputs), found[_ATTRIBUTES])
        others = dict(zip(self._whole.outputs, built, strict=True))
        last = others.pop(self._last)
        return (last, others) if others else last

    def check(self, found: Candidate) -> dict[str, Any]:
        for pattern, step in found.roles:
            if pattern in self.spellings.parts:
                _check_part(step, *self.spellings.parts[pattern])
        self._check_last_axes({name: found.inputs[name].shape for name in self._whole.inputs})
        for name, step in found.results.items():
            self._check_rows(name, step, found)
        for step in found.data:
            _check_step(step, found)
            if _pir.kind(step.op) in (*_COMPARISONS, "minimum", "maximum"):
                self._check_bounds(step, found)
        for name in self._only_compared:
            if not found.inputs[name].value.stop_gradient:
                raise Refusal(f"its {name} is only compared, but would get a gradient of zeros")
        check_gain(self._formula, found)
        numbers = {self.spellings.scalars[name]: x for name, x in found.constants.items()}
        values = {**solve(numbers, self._whole.attributes, found.output.dtype), **self._flags}
        return {
            _ATTRIBUTES: tuple(values.get(name, 1) for name in self._whole.attributes),
            _COPIED: [
                name for name in self._whole.inputs if _needs_copy(found.inputs[name], found)
            ],
        }

    def _check_rows(self, output: str, step: Term, found: Candidate) -> None:
        """All of the op's outputs have the same rows, whatever an unknown size turns out to be."""
        own = self._formula.sources[self._formula.outputs[output]]
        for name in (name for name in self._whole.inputs if name not in own):
            if not fits(found.inputs[name].shape[:-1], step.shape[:-1]):
                raise Refusal(f"its {name} may have more rows than its {output}")

    def _check_bounds(self, step: Term, found: Candidate) -> None:
        """Many halves equal a rounded bound, and the op would put those on one side of its own."""
        own = [each.value for each in self._formula.nodes if each.op == "number"]
        exact = {rounded(each, "float32") for each in (*own, *found.constants.values())}
        for bound in (each for each in step.operands if each.head == "constant"):
            if bound.dtype.endswith("16") and bound.details not in exact:
                raise Refusal(f"it compares with a number that {bound.dtype} has rounded")

    def _check_last_axes(self, given: Mapping[str, list[int]]) -> None:
        """The op must accept them, whatever an unknown one turns out to be."""
        formula, last = self._whole, {name: (shape or [1])[-1] for name, shape in given.items()}
        for name in [name for name in last if last[name] < 0]:
            size = formula.inputs[name].size
            related = {other for other, length in formula.inputs.items() if length.size == size}
            long = {other for other in related if last[other] != 1}
            is_cut = any(its == size and pieces > 1 for its, pieces in formula.lengths.values())
            if is_cut or any(x[0] in related and not long <= set(x) for x in formula.unstretched):
                raise Refusal(f"the last axis of its {name} is unknown")
            last[name] = max(2, *(last[other] for other in related))
        try:
            shapes.sizes(formula, {name: [length] for name, length in last.items()})
        except ValueError as misfit:
            raise Refusal(f"the op does not take these shapes: {misfit}") from None


def _needs_copy(x: Term, found: Candidate) -> bool:
    """A split copies its input, so the caller may change that before the backward pass."""
    if found.output.value.stop_gradient or not found.is_exposed(x):
        return False
    readers = [op for op in x.value.all_used_ops() if op.id() in found.ops]
    return all(_pir.kind(op) in ("split", "split_with_num") for op in readers)


def _has_seed(gradient: Node, formula: Formula) -> bool:
    seeds = [f"{name}_grad" for name in formula.outputs]
    return any(each.value in seeds for each in ordered([gradient]))


def _check_part(step: Term, index: int, count: int) -> None:
    shape = step.operands[0].shape
    if (length := shape[-1]) < 0:
        raise Refusal("it cuts a last axis that is unknown")
    size = length // count
    if step.head == "split":
        sections = step.attribute("sections")
        is_right = isinstance(sections, list) and [size if n < 0 else n for n in sections] == (
            [size] * count
        )
    else:
        axes, starts, ends = map(step.attribute, ("axes", "starts", "ends"))
        is_right = (
            axes in ([-1], [len(shape) - 1])
            and isinstance(starts, list)
            and isinstance(ends, list)
            and range(length)[starts[0] : ends[0]] == range(index * size, (index + 1) * size)
        )
    if not is_right:
        raise Refusal(f"its {step.head} does not cut the last axis as the formula does")


def _check_step(step: Term, found: Candidate) -> None:
    kind = _pir.kind(step.op)
    if not found.output.value.stop_gradient:
        if kind == "clip":
            raise Refusal("clip passes the whole gradient at its bound, and maximum only half")
        if kind in ("maximum", "minimum", "max") and not _paddle.SHARES_TIES:
            raise Refusal(f"this Paddle's {kind} does not share the gradient of a tie")
    if kind in ("softmax", "log_softmax") and paddle.get_device() == "cpu":
        # So it is finite where the definition gives NaN or -inf, as for a row that is all masked.
        raise Refusal(f"on the CPU, Paddle's {kind} limits how far a value is below the largest")
    if kind not in (*_COMPARISONS, "minimum", "where"):
        return
    inside = [*found.inputs.values(), *found.steps]
    others = [each.shape for each in step.operands if each.head != "constant"]
    for each in (x for x in step.operands if x.head == "constant" and x not in inside):
        is_alike = _pir.kind(each.op) == "full_like" and each.shape in others
        is_alike = is_alike and step.terms.of(each.op.operand_source(0)) in inside
        if not (is_alike or any(fits(each.shape, other) for other in others)):
            raise Refusal(f"a constant of shape {each.shape} may enlarge the result")
