"""What every fusion must check, so that it gives the same values and the same gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from paddle_ext import _pir

from ..facts import is_gradient, is_random
from ..partitioned import MARK
from ..writes import lasts
from .matcher import Match
from .patterns import Step
from .terms import DETACHES, KINDS, SHAPES, Term, holds, is_float

# These read no tensor's values.
CONSTANT_KINDS = frozenset(
    {
        *("full", "full_int_array", "full_like", "full_batch_size_like", "full_with_tensor"),
        *("assign_value", "assign_value_", "numel", *SHAPES),
    }
)
_ELEMENTWISE = frozenset({*KINDS, "copy"})
_REDUCES = ("last axis", "trailing axes")


class Refusal(Exception):
    """Its message is the reason that the report gives."""


class AfterBackward(Refusal):
    pass


class Candidate:
    """A match, as a rule's check sees it. Making one, and `verify`, raise `Refusal`."""

    def __init__(self, match: Match, keep: set[int]) -> None:
        self.output, self._match, self._keep = match.steps[-1], match, keep
        self.inputs: dict[str, Term] = {}  # by name, as are the next three
        self.constants: dict[str, Any] = {}
        self.results: dict[str, Term] = {}  # the steps that `result` declares
        self.tensors: list[str] = []  # those of the inputs that `tensor` declares
        self.steps = list(dict.fromkeys((*self._bind(), *match.steps)))
        self.ops = {step.op.id(): step.op for step in self.steps if step.op is not None}
        self.ops |= {op.id(): op for step in self.steps for op in step.helpers}
        self.roles = match.roles
        self.spared: set[int] = set()  # other readers of its steps, which the rule will redirect
        # The rule may name a half dtype that the steps compute in, and to which its op rounds too.
        self.rounds_to: str | None = None
        # The steps that only count elements carry no gradient, and anyone may share them.
        self._counts: set[Term] = set()
        for step in self.steps:
            is_derived = step.operands and self._counts.issuperset(step.operands)
            if is_derived or step.head in ("numel", "size"):
                self._counts.add(step)
        self.data = [s for s in self.steps if s.op is not None and s not in self._counts]
        for name in self.tensors:
            self._absorb_upcast(name)
        self._reductions = {step: x.role for x, step in match.roles if x.role in _REDUCES}
        self.reduced_axes = self._count_axes()  # how many trailing ones `mean` and `total` take

    def verify(self, broadcasts: bool) -> None:
        for pattern, step in self._match.roles:
            if pattern.role == "average":
                self._check_divisor(step)
            elif pattern.role == "op":
                _check_all_named(pattern, step.op)
        # A part that stands twice in a pattern may have matched two ops.
        if sum(map(is_random, self.ops.values())) > 1:
            raise Refusal("it has more than one random op")
        self._check_constants()
        if not broadcasts and len(self.tensors) > 1:
            self._check_same_shapes()
        self._check_users()
        for name, term in self.results.items():
            self._check_result(name, term)
        self._check_gradients()
        self.dtype = self._working_dtype()
        # A later write counts too: the new op's gradient may read an input where the old did not.
        for name, term in (*self.inputs.items(), *(("length", x) for x in self._counts if x.op)):
            if term.value is None:
                raise Refusal(f"its {name} is not a tensor")
            key = _pir.key(term.value)  # its uses may be as many as the program's layers
            readers = [op for op in self.ops.values() if key in map(_pir.key, op.operands_source())]
            if term in self.steps or not readers:  # a step is made anew, without the write
                readers = list(self.ops.values())
            if writer := term.terms.writes.after(term.value, readers):
                role = "input" if name in self.tensors else name
                raise Refusal(f"{_pir.kind(writer)} changes its {role} in place")

    def require_columns(self, name: str, whole: list[int], axis: int) -> None:
        """That input must have one element for each that shape `whole` has from `axis` on."""
        shape, columns = self.inputs[name].shape, whole[axis:]
        wanted = [1] * (len(shape) - len(columns)) + columns
        if len(shape) > len(whole) or not may_be_equal(shape, wanted):
            raise Refusal(f"its {name} has shape {shape}, where {columns} is needed")

    def is_exposed(self, term: Term) -> bool:
        """Whether the caller holds its memory, and so may change it before the backward pass."""
        return _pir.key(term.value) in self._keep or lasts(term.terms.writes.root(term.value))

    def step(self, head: str) -> Term | None:
        return next((step for step in self.steps if step.head == head), None)

    def _bind(self) -> list[Term]:
        """An input is the last value that all its uses share. Returns the copies after those."""
        copies: list[Term] = []
        for variable, value in self._match.bound.items():
            if variable.kind == "constant":
                if isinstance(value, Term):
                    raise Refusal(f"{variable.name} is not a constant")
                self.constants[variable.name] = value
                continue
            if variable.kind == "result":
                if value.op is None or value not in self._match.steps:
                    raise Refusal(f"no op of its own computes its {variable.name}")
                self.results[variable.name] = value
                continue
            uses = {term: None for each, term in self._match.uses if each is variable}
            chains = [use.exact_copies() for use in uses]
            # All chains end alike, so they share as much as they have in common.
            shared = len(set(chains[0]).intersection(*chains[1:]))
            self.inputs[variable.name] = source = chains[0][-shared]
            copies += [term for chain in chains for term in chain[:-shared][::-1]]
            if variable.kind == "tensor":
                self.tensors.append(variable.name)
                if not is_float(source.dtype):
                    raise Refusal("its input is not a tensor of real floats")
                if source.value.is_dist():
                    raise Refusal("its input is one of Paddle's distributed tensors")
        return copies

    def _absorb_upcast(self, name: str) -> None:
        """Reads a half input as it is, when the result is half too and nothing shares the cast."""
        x = self.inputs[name]
        if x.head != "copy" or _pir.kind(x.op) != "cast" or x.dtype == self.output.dtype:
            return
        source = x.operands[0]
        if source.dtype != self.output.dtype or not holds(x.dtype, source.dtype):
            return
        if self._other_use(x.value) or x.value.stop_gradient != source.value.stop_gradient:
            return
        if x.op.get_parent_block() == self.output.op.get_parent_block():
            self.inputs[name], self.ops[x.op.id()] = source, x.op
            self.steps.insert(0, x)
            self.data.insert(0, x)

    def _count_axes(self) -> int:
        found = {}
        for step in self._reductions:
            (axes, keepdim), rank = step.details, len(step.operands[0].shape)
            if rank == 0:
                raise Refusal("its input has no axes")
            if axes is None:
                raise Refusal("its axes are not constants")
            if not keepdim:
                raise Refusal(f"a {step.head} is taken without keepdim")
            axes = sorted({axis % rank for axis in axes or range(rank)})
            found[tuple([axis - rank for axis in axes])] = axes
        if len(found) > 1:
            listed = " and ".join(map(str, sorted(found.values())))
            raise Refusal(f"its statistics are over different axes, {listed}")
        for from_end, axes in found.items():
            if from_end[0] != -len(axes):
                raise Refusal(f"axes {axes} of {rank} are not the trailing ones")
            if len(axes) > 1 and "last axis" in self._reductions.values():
                raise Refusal(f"it reduces axes {axes}, and not only the last")
            return len(axes)
        return 0

    def _shaped_by(self, term: Term) -> dict[Term, bool]:
        """The terms whose shapes broadcast to its own. False for one that counts only reduced."""
        term = term.behind_copies()
        if term in self._reductions and term not in self._counts:
            return dict.fromkeys(self._shaped_by(term.operands[0]), False)
        if term in self._counts or (term.head == "constant" and term not in self.inputs.values()):
            return {}
        if term.head not in _ELEMENTWISE or term not in self.steps:
            return {term: True}
        sources: dict[Term, bool] = {}
        for operand in term.operands:
            for each, is_whole in self._shaped_by(operand).items():
                sources[each] = is_whole or sources.get(each, False)
        return sources

    def _ends_of_arithmetic(self) -> list[dict[Term, bool]]:
        """What shapes each result, and each operand of a step that is not elementwise."""
        inner = [x for step in self.data if step.head not in _ELEMENTWISE for x in step.operands]
        return [self._shaped_by(term) for term in (self.output, *self.results.values(), *inner)]

    def _check_same_shapes(self) -> None:
        others = [x.behind_copies() for name, x in self.inputs.items() if name not in self.tensors]
        for sources in self._ends_of_arithmetic():
            shapes = [each.shape for each in sources if each not in others]
            for shape in shapes[1:]:
                if not may_be_equal(shapes[0], shape):
                    raise Refusal(f"it broadcasts shapes {shapes[0]} and {shape}")

    def _check_divisor(self, step: Term) -> None:
        total, divisor = (each.behind_copies() for each in step.operands)
        if total.head == "constant":
            total, divisor = divisor, total
        if divisor.head == "constant":
            if -1 in (sizes := total.operands[0].shape[-self.reduced_axes :]):
                raise Refusal("a sum of unknown length is divided by a constant")
            length = math.prod(sizes)
            number = divisor.details if step.head == "/" else 1 / (divisor.details or math.nan)
            # Paddle divides by a number by multiplying with its inverse in float32.
            if not math.isclose(number, length, rel_tol=2**-23):
                raise Refusal(
                    f"a sum of {length} elements is divided by {number:g}"
                    + ", as in an unbiased variance" * (round(number, 2) == length - 1)
                )
            return
        summed, measured = self._shaped_by(total.operands[0]), divisor.operands
        expected = [summed]
        if divisor.head == "/":  # the elements before the sum, by those after it
            measured = [each.behind_copies().operands[0] for each in measured]
            expected.append(dict.fromkeys(summed, False))
        if [self._shaped_by(each) for each in measured] != expected:
            raise Refusal("a sum is divided by the size of another tensor")

    def _check_constants(self) -> None:
        """None may broadcast a step to a larger shape than the formula gives it."""
        for step in self.data:
            for term in step.operands if step.head in _ELEMENTWISE else ():
                if term.head != "constant" or term.value is None or term in self.inputs.values():
                    continue
                if (shape := term.shape) and not self._is_harmless(term, step):
                    raise Refusal(f"a constant of shape {shape} may enlarge the result")

    def _is_harmless(self, constant: Term, step: Term) -> bool:
        sources, ends = self._shaped_by(step), self._ends_of_arithmetic()
        # What is reduced here may be widened again, if the formula does that before it ends.
        whole = [x for x in sources if sources[x] or all(end.get(x, True) for end in ends)]
        models = [*whole, *(each for each in step.operands if each.head != "constant")]
        if any(fits(constant.shape, model.shape) for model in models):
            return True
        for value in _pir.inputs(constant.op):  # as the numerator of `1 / x` is shaped after x
            op = _pir.producer(value)
            model = step.terms.of(op.operand_source(0) if op and _pir.kind(op) in SHAPES else value)
            if (like := self._shaped_by(model)) and all(
                x in whole or sources.get(x) == is_whole for x, is_whole in like.items()
            ):
                pairs = zip(constant.shape, model.shape, strict=False)
                return len(constant.shape) == len(model.shape) and all(
                    a in (1, b) for a, b in pairs
                )
        return False

    def _check_users(self) -> None:
        block = self.output.op.get_parent_block()
        made = {_pir.key(each.value) for each in (self.output, *self.results.values())}
        for step in self.data:
            if step.op.get_parent_block() != block:
                raise Refusal("its parts are in different blocks")
            if step.head == "copy" and step.op.has_attr(MARK):
                raise Refusal("a value inside it has a sharding mark")
            for value in [step.value] if step.head in _ELEMENTWISE else _pir.outputs(step.op):
                if _pir.key(value) not in made and (use := self._other_use(value)):
                    is_late = use.startswith("by") and any(map(is_gradient, value.all_used_ops()))
                    error = AfterBackward if is_late else Refusal
                    raise error(f"the result of {_pir.kind(step.op)} is needed elsewhere: {use}")

    def _check_result(self, name: str, term: Term) -> None:
        """The new op stands where the last step stood, as only there all inputs surely exist."""
        if term.dtype != self.output.dtype:
            raise Refusal(f"its {name} is {term.dtype}, but its result is {self.output.dtype}")
        if self.output.value.stop_gradient and not term.value.stop_gradient:
            raise Refusal(f"the gradient is stopped inside it, after its {name}")
        if any(each in self.steps for each in self.inputs.values()):
            raise Refusal("one of its steps is also its input")
        index = term.terms.writes.index
        for op in term.value.all_used_ops():
            if index(op) < index(self.output.op) and not self._is_erased(op):
                raise Refusal(f"{_pir.kind(op)} needs its {name} before the rest is computed")

    def _is_erased(self, op: _pir.Operation) -> bool:
        """A size or a constant stays if others share it."""
        if any(step.op.id() == op.id() for step in self.data):
            return True
        if not self._is_ours(op) or _pir.key(op.result(0)) in self._keep:
            return False
        return all(map(self._is_erased, op.result(0).all_used_ops()))

    def _other_use(self, value: _pir.Value) -> str | None:
        if _pir.key(value) in self._keep:
            return "it is kept or returned"
        if value.persistable:
            return "it is persistable"
        others = [_pir.kind(op) for op in value.all_used_ops() if not self._is_ours(op)]
        return f"by {', '.join(sorted(set(others)))}" if others else None

    def _is_ours(self, op: _pir.Operation) -> bool:
        if op.id() in self.ops or op.id() in self.spared:
            return True
        if _pir.kind(op) not in CONSTANT_KINDS or _pir.kind(op).endswith("_"):
            return False
        users = op.result(0).all_used_ops()
        return bool(users) and all(map(self._is_ours, users))

    def _check_gradients(self) -> None:
        if self.output.value.stop_gradient:
            return
        flows: dict[Term, bool] = {}
        for step in self.steps:
            flows[step] = not (step in self._counts or _is_discrete(step)) and any(
                flows[each] if each in flows else _needs_gradient(each) for each in step.operands
            )
            if not (flows[step] and step.dtype):
                continue
            if step.value.stop_gradient or (step.head == "copy" and _pir.kind(step.op) in DETACHES):
                raise Refusal(f"the gradient is stopped inside it, at {_pir.kind(step.op)}")

    def _working_dtype(self) -> str:
        """The op rounds once, so it may skip only roundings that the result's own would hide."""
        result = self.rounds_to or self.output.dtype
        for step in self.steps:
            is_exact = step in self._counts and not step.dtype.endswith("16")
            is_exact = is_exact or _keeps_elements(step)
            if step.dtype and not (holds(step.dtype, result) or is_exact or _is_discrete(step)):
                raise Refusal(f"it rounds to {step.dtype} on the way to {result}")
        if self.rounds_to:
            return self.rounds_to
        tensors = [self.inputs[name] for name in self.tensors]
        if "float64" in [term.dtype for term in (*tensors, *self.data)]:
            return "float64"
        return result if {term.dtype for term in tensors} <= {result} else "float32"


def _check_all_named(pattern: Step, op: _pir.Operation) -> None:
    """The replacement would ignore whatever its pattern does not mention."""
    if not op.name().startswith("pd_op."):
        return
    operands = list(zip(op.get_input_names(), op.operands_source(), strict=True))
    present = [name for name, value in operands[len(pattern.operands) :] if value.initialized()]
    for name in (*present, *op.get_attr_names()):
        if name not in pattern.attributes:
            raise Refusal(f"its pattern does not name {name} of {pattern.kind}")


def _is_discrete(step: Term) -> bool:
    """A comparison or an index. A sum in integers is not one: it rounds."""
    return step.dtype.startswith(("bool", "int", "uint")) and step.head not in ("sum", "mean")


def _keeps_elements(step: Term) -> bool:
    """It moves or negates them, as a rotary embedding does with half inputs under `auto_cast`."""
    if step.head == "*":
        return step.operands[1].head == "constant" and step.operands[1].details == -1
    return step.head.startswith(("slice", "builtin.split", "concat"))


def _needs_gradient(term: Term) -> bool:
    return term.head != "constant" and term.value is not None and not term.value.stop_gradient


def fits(shape: Sequence[int], model: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(model), strict=False)
    return len(shape) <= len(model) and all(a == 1 or a == b != -1 for a, b in pairs)


def may_be_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """The op checks an unknown size when it runs. But a 1 there may well be a broadcast."""
    return len(first) == len(second) and all(
        a == b or (-1 in (a, b) and 1 not in (a, b)) for a, b in zip(first, second, strict=True)
    )
