"""Finds where rules apply in a program, and changes nothing.

A search starts only at a pattern's rarest op, its anchor, and follows that op's users to where
the pattern may end.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle_ext import _pir
from paddle_ext._pir.reach import results_reached

from .. import lists
from ..writes import Writes
from .checks import Candidate, Refusal
from .matcher import Match, Matcher, viable
from .patterns import Constant, Pattern, Step, either
from .terms import KINDS, Term, Terms


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: Pattern
    # Builds the new op, from the variables that matched and what `check` returned, all by name.
    # It must compute halves in float32. If the pattern has a `result`, it returns a pair: the last
    # value, and the others by name.
    replace: Callable[..., Any]
    # Raises `Refusal` for what only this rule forbids. It may return further arguments.
    check: Callable[[Candidate], Mapping[str, Any] | None] = lambda _: None
    broadcasts: bool = False  # whether arithmetic may combine `tensor`s of different shapes
    notes: Mapping[str, str] = field(default_factory=dict)  # for the report, if an input stays out
    competes: bool = False  # it takes over the matches of earlier rules that its own holds whole
    # For an anchor at which nothing comes near, why not, if it looks as though something should.
    explain: Callable[[Term], str | None] = lambda _: None

    def __post_init__(self) -> None:
        if not _anchors(self.pattern)[1]:
            raise ValueError(f"each spelling of {self.name} needs at least one op")


@dataclass(frozen=True)
class Found:
    """A fusion or a near miss. It holds values of the program, so it must not outlive that."""

    rule: Rule
    anchor: Term
    output: Term
    refusal: Refusal | None = None
    candidate: Candidate | None = None  # unless it is refused
    settings: Mapping[str, Any] = field(default_factory=dict)  # its constants, and from the check
    note: str = ""


def find(
    program: _pir.Program,
    rules: Sequence[Rule],
    keep: Sequence[_pir.Value],
    only_read: bool = True,
) -> list[Found]:
    """In program order. Where two rules match the same ops, the earlier rule has them.

    Unless the kept values are `only_read`, someone may yet want the gradient that reaches one.
    """
    ops = list(_pir.walk(program.global_block()))
    terms, kept = Terms(Writes(ops)), set(map(_pir.key, keep))
    reached = functools.cache(lambda: results_reached(program, keep))

    def check_results(candidate: Candidate) -> None:
        """An op's inputs all get gradients, if only zeros, as soon as one of its results does."""
        for name, term in candidate.results.items():
            if not only_read and _pir.key(term.value) in kept:
                raise Refusal(f"its {name} is kept")
            for input_name, each in candidate.inputs.items():
                if (own := reached()[_pir.key(each.value)]) and reached()[
                    _pir.key(term.value)
                ] & ~own:
                    raise Refusal(f"a loss could depend on its {name}, and not on its {input_name}")

    wanted: dict[str, set[int]] = defaultdict(set)  # the results of each kind of op
    for step in (step for rule in rules for step in _anchors(rule.pattern)[1]):
        for kind in KINDS.get(step.head, [step.kind]):
            wanted[kind].add(step.result)
    anchors = [terms.of(op.result(i)) for op in ops for i in wanted.get(_pir.kind(op), ())]
    found: dict[Term, Found] = {}
    claimed: dict[Term, Found] = {}
    for rule in rules:
        for anchor in anchors:
            if not rule.competes and (anchor in found or anchor in claimed):
                continue
            if not (matches := _outline(rule.pattern).matches(anchor, lenient=False)):
                continue
            each = _choose(rule, anchor, matches, kept, check_results, claimed)
            if each.candidate:
                for rival in _rivals(each.candidate, claimed):
                    for term in _steps_of(found.pop(rival.anchor)):
                        del claimed[term]
                found[anchor] = each
                claimed |= dict.fromkeys(each.candidate.data, each)
            elif anchor not in claimed:
                found.setdefault(anchor, each)
    for anchor in anchors:
        if anchor not in found and anchor not in claimed and (near := _near_miss(rules, anchor)):
            found[anchor] = near
    # A refusal may be found from several anchors.
    unique: dict[tuple[Term, bool], Found] = {}
    for each in (found[anchor] for anchor in anchors if anchor in found):
        unique.setdefault((each.output, each.refusal is None), each)
    return list(unique.values())


def _choose(
    rule: Rule,
    anchor: Term,
    matches: list[Match],
    keep: set[int],
    check_results: Callable[[Candidate], None],
    claimed: Mapping[Term, Found],
) -> Found:
    """The longest match that can be fused, or else the shortest with the reason why not."""
    refused: list[tuple[Match, Refusal]] = []
    for match in sorted(matches, key=lambda match: -len(match.steps)):
        if _ends_in_needless_copy(match) or _has_needless_input(match, matches):
            continue
        try:
            candidate = Candidate(match, keep)
            check_results(candidate)
            settings = {**candidate.constants, **(rule.check(candidate) or {})}
            candidate.verify(rule.broadcasts)
            for rival in _rivals(candidate, claimed):
                if not (rule.competes and _steps_of(rival) < set(candidate.data)):
                    raise Refusal("it shares ops with another fusion")
        except Refusal as refusal:
            refused.append((match, refusal.with_traceback(None)))
            continue
        notes = [
            f"{rule.notes[variable.name]}: {refusal}"
            for longer, refusal in refused
            for variable in longer.bound
            if variable.name in rule.notes and variable not in match.bound
        ]
        return Found(rule, anchor, match.steps[-1], None, candidate, settings, "".join(notes[-1:]))
    match, why = min(refused, key=lambda each: len(each[0].steps))
    return Found(rule, anchor, match.steps[-1], why)


def _rivals(candidate: Candidate, claimed: Mapping[Term, Found]) -> list[Found]:
    return list({claimed[x].anchor: claimed[x] for x in candidate.data if x in claimed}.values())


def _steps_of(found: Found) -> set[Term]:
    return set(found.candidate.data if found.candidate else ())


def _ends_in_needless_copy(match: Match) -> bool:
    """A last cast belongs to a match only if it returns to an input's dtype."""
    if (last := match.steps[-1]).head != "copy":
        return False
    given = [term.dtype for variable, term in match.bound.items() if variable.kind == "tensor"]
    return last.dtype not in given or last.dtype == last.operands[0].dtype


def _has_needless_input(match: Match, others: list[Match]) -> bool:
    """As when the 1 of `1 / x` is taken for a factor that the pattern allows there."""
    return any(
        other.steps[-1] is match.steps[-1] and other.bound.items() < match.bound.items()
        for other in others
    )


def _near_miss(rules: Sequence[Rule], anchor: Term) -> Found | None:
    near = [(r, m) for r in rules for m in _outline(r.pattern).matches(anchor, lenient=True)]
    if not near:
        reasons = ((rule, rule.explain(anchor)) for rule in rules)
        return next((Found(r, anchor, anchor, Refusal(why)) for r, why in reasons if why), None)
    rule, match = min(near, key=lambda each: (len(each[1].faults), -len(each[1].uses)))
    # With no fault, it has been found from its true anchor.
    return Found(rule, anchor, match.steps[-1], Refusal(match.faults[0])) if match.faults else None


class _Outline:
    """A pattern as seen from its anchors: which steps may use the result of which."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern, self._anchor = pattern, either(*_anchors(pattern)[1])
        self._last = frozenset(pending := _steps(pattern))
        self._users: dict[Step, set[Step]] = defaultdict(set)
        for step in pending:
            for inner in (each for operand in step.operands for each in _steps(operand)):
                if inner not in self._users:
                    pending.append(inner)
                self._users[inner].add(step)
        self._results = {0, *(step.result for step in (*self._last, *self._users))}
        self._after = functools.cache(self._steps_after)

    def matches(self, anchor: Term, lenient: bool) -> list[Match]:
        if not (choices := viable(self._anchor, anchor.outlook, lenient)):
            return []
        matcher, found = Matcher(lenient), []
        first = frozenset([step for step, _, _ in choices if matcher.match(step, anchor)])
        pending = [(anchor, first)] if first else []
        seen, ends = set(), set()
        for term, steps in pending:
            if steps & self._last and term not in ends:
                ends.add(term)
                found += [m for m in matcher.match(self._pattern, term) if anchor in m.steps]
            for op in term.value.all_used_ops():
                count = op.num_results()
                for user in [term.terms.of(op.result(i)) for i in self._results if i < count]:
                    onward = steps
                    if user.head == "+" and user.operands[0].op is None:  # a product in the same op
                        onward = self._after(onward, user.operands[0].head) or onward
                    onward = self._after(onward, user.head)
                    if onward and (user, onward) not in seen:
                        seen.add((user, onward))
                        pending.append((user, onward))
        return found

    def _steps_after(self, steps: frozenset[Step], head: str) -> frozenset[Step]:
        users = (user for step in steps for user in self._users.get(step, ()))
        return steps if head == "copy" else frozenset(user for user in users if user.head == head)


_outline = functools.cache(_Outline)


def _steps(pattern: Pattern) -> list[Step]:
    return [choice for choice, _ in pattern.choices if isinstance(choice, Step)]


@functools.cache
def _anchors(pattern: Pattern) -> tuple[int, tuple[Step, ...]]:
    """Steps of which every spelling has one, after how common the commonest of them is."""
    if isinstance(pattern, Step):
        options = [(_commonness(pattern), (pattern,)), *map(_anchors, pattern.operands)]
        return min(options, key=lambda option: option[0])
    if len(steps := _steps(pattern)) < len(pattern.choices):
        return 3, ()
    ranks, groups = zip(*map(_anchors, steps), strict=True)
    return max(ranks), tuple(dict.fromkeys(step for group in groups for step in group))


def _commonness(step: Step) -> int:
    match step:
        case Step(head="**", operands=(_, Constant(value=exponent))):
            return 0 if exponent % 1 else 1
        case Step(
            head="mean"
            | "sum"
            | "numel"
            | "size"
            | "matmul"
            | "bmm"
            | "einsum"
            | "transpose"
            | lists.PACK
        ):
            return 1
    return 2 if step.head in KINDS else 0
