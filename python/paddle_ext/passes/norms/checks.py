"""Decides whether one op can stand for a match, with the same values and the same gradients."""

from __future__ import annotations

import math
from dataclasses import dataclass

from paddle_ext import _pir
from paddle_ext._pir.partitioned import MARK
from paddle_ext._pir.writes import Writes

from .grammar import Match
from .spellings import LAYER_NORM_INPUT, RMS_NORM_INPUT
from .terms import DETACHES, SHAPES, Term, holds, is_float

# These read no tensor's values.
CONSTANT_KINDS = frozenset(
    {
        *("full", "full_int_array", "full_like", "full_batch_size_like", "full_with_tensor"),
        *("assign_value", "assign_value_", "numel", *SHAPES),
    }
)
_MEASURES = ("numel", "size")


class NotFusable(Exception):
    """Its message is the reason that the report gives."""


class AfterBackward(NotFusable):
    pass


@dataclass(frozen=True)
class Fusion:
    """The one op that can replace a match."""

    x: _pir.Value
    scale: _pir.Value | None
    bias: _pir.Value | None
    epsilon: float
    begin_norm_axis: int
    dtype: str  # to run it in
    steps: frozenset[int]  # the ids of the ops that it replaces
    counts: frozenset[int]  # and of those that count elements for them, which others may share


def kind_of(match: Match) -> str:
    return "layer_norm" if match.bound(LAYER_NORM_INPUT) else "rms_norm"


def check(match: Match, writes: Writes, keep: set[int]) -> Fusion:
    if match.faults:
        raise NotFusable(match.faults[0])
    candidate = _Candidate(match, keep)
    axis = candidate.first_axis()
    epsilon = candidate.epsilon()
    scale, bias = candidate.columns("scale", axis), candidate.columns("bias", axis)
    candidate.check_divisors(axis)
    candidate.check_constants()
    candidate.check_users()
    candidate.check_gradients()
    dtype = candidate.working_dtype()
    ops = list(candidate.ops.values())
    # A later write counts too, as our backward reads inputs where the original's read results.
    for role, value in (("input", candidate.x.value), ("scale", scale), ("bias", bias)):
        if value is not None and (writer := writes.after(value, ops)) is not None:
            raise NotFusable(f"{_pir.kind(writer)} changes its {role} in place")
    steps = frozenset(step.op.id() for step in candidate.data)
    counts = frozenset(candidate.ops) - steps
    return Fusion(candidate.x.value, scale, bias, epsilon, axis, dtype, steps, counts)


class _Candidate:
    def __init__(self, match: Match, keep: set[int]) -> None:
        self.match, self.keep, self.output = match, keep, match.steps[-1]
        self.x, copies = _common_source(match.bound(LAYER_NORM_INPUT, RMS_NORM_INPUT))
        if self.x.value is None or not is_float(self.x.dtype):
            raise NotFusable("its input is not a tensor of real floats")
        if self.x.value.is_dist():
            raise NotFusable("its input is one of Paddle's distributed tensors")
        self.shape: list[int] = list(self.x.value.shape)
        self.steps = list(dict.fromkeys((*copies, *match.steps)))
        self.ops = {step.op.id(): step.op for step in self.steps if step.op is not None}
        self.stock = next((step for step in self.steps if step.head == "layer_norm"), None)

        # The steps that only count elements carry no gradient, and anyone may share them.
        self.counts: set[Term] = set()
        for step in self.steps:
            if step.head in _MEASURES or all(each in self.counts for each in step.operands):
                self.counts.add(step)
        self.data = [s for s in self.steps if s.value is not None and s not in self.counts]
        self._absorb_upcast()

    def _absorb_upcast(self) -> None:
        """Reads a half input as it is, when the result is half too and nothing shares the cast."""
        x = self.x
        if x.head != "copy" or _pir.kind(x.op) != "cast" or x.dtype == self.output.dtype:
            return
        source = x.operands[0]
        if source.dtype != self.output.dtype or not holds(x.dtype, source.dtype):
            return
        if self._other_use(x.value) or x.value.stop_gradient != source.value.stop_gradient:
            return
        if x.op.get_parent_block() == self.output.op.get_parent_block():
            self.x, self.ops[x.op.id()] = source, x.op
            self.steps.insert(0, x)
            self.data.insert(0, x)

    def first_axis(self) -> int:
        rank = len(self.shape)
        if rank == 0:
            raise NotFusable("its input has no axes")
        if self.stock is not None:
            return int(self.stock.details["begin_norm_axis"]) % rank
        found = set()
        for step in self.steps:
            if step.head in ("mean", "sum", "size"):
                axes, keepdim = step.details
                if axes is None:
                    raise NotFusable("its axes are not constants")
                if not keepdim:
                    raise NotFusable(f"a {step.head} is taken without keepdim")
                found.add(tuple(sorted({axis % rank for axis in axes or range(rank)})))
        if len(found) > 1:
            listed = " and ".join(str(list(axes)) for axes in sorted(found))
            raise NotFusable(f"its statistics are over different axes, {listed}")
        (axes,) = found
        if axes != tuple(range(axes[0], rank)):
            raise NotFusable(f"axes {list(axes)} of {rank} are not the trailing ones")
        return int(axes[0])

    def epsilon(self) -> float:
        terms = self.match.bound("epsilon")
        if any(term.head != "number" for term in terms):
            raise NotFusable("epsilon is not a constant")
        powers = [step.operands[1].details for step in self.steps if step.head == "**"]
        if sum(abs(exponent) == 0.5 for exponent in powers) > 1:
            raise NotFusable("it takes more than one square root")
        number = self.stock.details["epsilon"] if self.stock else terms[0].details if terms else 0
        if not 0 <= number < math.inf:
            raise NotFusable(f"epsilon is {number:g}")
        return float(number)

    def columns(self, role: str, axis: int) -> _pir.Value | None:
        """The scale or the bias, which must have one element for each normalized one."""
        if not (terms := self.match.bound(role)):
            return None
        if len(set(terms)) > 1:
            raise NotFusable(f"it has more than one {role}")
        term = terms[0]
        if role == "bias" and kind_of(self.match) == "rms_norm":
            raise NotFusable("rms_norm has no bias")
        if self.stock and term is self.stock.operands[1 if role == "scale" else 2]:
            return term.value
        shape = [] if term.value is None else list(term.value.shape)
        if term in self.steps or term.origin is self.x.origin or (axis and shape == self.shape):
            raise NotFusable(f"its {role} would be an activation")
        normalized = self.shape[axis:]
        wanted = [1] * (len(shape) - len(normalized)) + normalized
        fits = len(normalized) <= len(shape) <= len(self.shape) and all(
            # The op checks an unknown size when it runs. But a 1 there may well be a broadcast.
            size == other or (-1 in (size, other) and 1 not in (size, other))
            for size, other in zip(shape, wanted, strict=True)
        )
        if not fits or not is_float(term.dtype):
            raise NotFusable(f"its {role} has shape {shape}, but it normalizes over {normalized}")
        return term.value

    def check_divisors(self, axis: int) -> None:
        normalized = self.shape[axis:]
        for name, term in self.match.variables:
            if name in ("length", "fraction"):
                if -1 in normalized:
                    raise NotFusable("a sum of unknown length is divided by a constant")
                length = math.prod(normalized)
                divisor = term.details if name == "length" else 1 / (term.details or math.nan)
                # Paddle divides by a number by multiplying with its inverse in float32.
                if not math.isclose(divisor, length, rel_tol=2**-23):
                    raise NotFusable(
                        f"a sum of {length} elements is divided by {divisor:g}"
                        + ", as in an unbiased variance" * (round(divisor, 2) == length - 1)
                    )
            elif (name == "counted" and not self._is_like_input(term.origin)) or (
                name == "total" and not (term.head == "sum" and term in self.steps)
            ):
                raise NotFusable("a sum is divided by the size of another tensor")

    def _is_like_input(self, term: Term) -> bool:
        """Whether it is the input, or one elementwise step from it as `x - mean` is."""
        if term in self.data and term.head in ("+", "-", "*", "**"):
            return any(operand.origin is self.x.origin for operand in term.operands)
        return term is self.x.origin

    def check_constants(self) -> None:
        """None may broadcast the result to a larger shape."""
        for step in self.data:
            for term in step.operands:
                if term.head != "number" or term.value is None:
                    continue
                shape = list(term.value.shape)
                pairs = zip(reversed(shape), reversed(self.shape), strict=False)
                fits = all(size == 1 or size == other != -1 for size, other in pairs)
                is_columns = term in self.match.bound("scale", "bias")
                if not (fits and len(shape) <= len(self.shape)) and not (
                    is_columns or self._is_shaped_after_a_step(term)
                ):
                    raise NotFusable(f"a constant of shape {shape} may enlarge the result")

    def _is_shaped_after_a_step(self, constant: Term) -> bool:
        """As the numerator of `1 / root` is."""
        for value in _pir.inputs(constant.op):
            op = _pir.producer(value)
            model = op.operand_source(0) if op and _pir.kind(op) in SHAPES else value
            if any(model.is_same(step.value) for step in self.data):
                return len(model.shape) == len(constant.value.shape) and all(
                    size in (1, other)
                    for size, other in zip(constant.value.shape, model.shape, strict=True)
                )
        return False

    def check_users(self) -> None:
        block = self.output.op.get_parent_block()
        for step in self.data:
            if step.op.get_parent_block() != block:
                raise NotFusable("its parts are in different blocks")
            if step.head == "copy" and step.op.has_attr(MARK):
                raise NotFusable("a value inside it has a sharding mark")
            # Paddle's layer_norm has its statistics as further results.
            results = _pir.outputs(step.op) if step is self.stock else [step.value]
            for value in results[step is self.output :]:
                if use := self._other_use(value):
                    error = AfterBackward if "_grad" in use else NotFusable
                    raise error(f"the result of {_pir.kind(step.op)} is needed elsewhere: {use}")

    def _other_use(self, value: _pir.Value) -> str | None:
        if _pir.key(value) in self.keep:
            return "it is kept or returned"
        if value.persistable:
            return "it is persistable"
        others = [_pir.kind(op) for op in value.all_used_ops() if not self._is_ours(op)]
        return f"by {', '.join(sorted(set(others)))}" if others else None

    def _is_ours(self, op: _pir.Operation) -> bool:
        if op.id() in self.ops:
            return True
        if _pir.kind(op) not in CONSTANT_KINDS or _pir.kind(op).endswith("_"):
            return False
        users = op.result(0).all_used_ops()
        return bool(users) and all(map(self._is_ours, users))

    def check_gradients(self) -> None:
        if self.output.value.stop_gradient:
            return
        flows: dict[Term, bool] = {}
        for step in self.steps:
            flows[step] = step not in self.counts and any(
                flows[each] if each in flows else _needs_gradient(each) for each in step.operands
            )
            if not flows[step] or step.op is None:
                continue
            if step.value.stop_gradient or (step.head == "copy" and _pir.kind(step.op) in DETACHES):
                raise NotFusable(f"the gradient is stopped inside it, at {_pir.kind(step.op)}")

    def working_dtype(self) -> str:
        """The op rounds once, so it may skip only roundings that the result's own would hide."""
        result = self.output.dtype
        for step in self.steps:
            if step.value is None or (step in self.counts and not step.dtype.endswith("16")):
                continue
            if not holds(step.dtype, result):
                raise NotFusable(f"it rounds to {step.dtype} on the way to {result}")
        if any(term.dtype == "float64" for term in (self.x, *self.data)):
            return "float64"
        return result if result == self.x.dtype else "float32"


def _needs_gradient(term: Term) -> bool:
    return term.value is not None and not term.value.stop_gradient and term.head != "number"


def _common_source(uses: list[Term]) -> tuple[Term, list[Term]]:
    """The last value that all uses of the input share, and the copies between it and them."""
    chains = [list(use.exact_copies()) for use in dict.fromkeys(uses)]
    source = next(term for term in chains[0] if all(term in chain for chain in chains))
    return source, [term for chain in chains for term in reversed(chain[: chain.index(source)])]
