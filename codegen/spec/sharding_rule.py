"""The notation of an op's sharding rule, such as `x(*b, i, k), y(k, j) -> out(*b, i, j); sum(k)`.

docs/reference/sharding.md describes it. The generator checks a rule against its op, and the
partitioner fits it to shapes.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from .errors import Location, error, quote, unknown

WHOLE = "_"  # in place of a factor: no rank may hold only a part of this dimension
REDUCTIONS = ("sum", "max", "min")

_NAME = r"[A-Za-z_]\w*"
_TENSOR = re.compile(rf"\s*({_NAME})?\s*\(([^()]*)\)\s*", re.ASCII)
_FACTOR = re.compile(rf"(\*)?\s*({_NAME})(?:\s*:\s*({_NAME}))?", re.ASCII)
_EXAMPLE = "x(i, k), y(k, j) -> out(i, j); sum(k)"


@dataclass(frozen=True)
class Factor:
    name: str
    starred: bool = False  # stands for any number of dimensions
    until: str = ""  # the attribute that gives the axis before which those end

    def __str__(self) -> str:
        return "*" * self.starred + self.name + (f":{self.until}" if self.until else "")


@dataclass(frozen=True)
class Pattern:
    """The factors of one tensor, or of each tensor of a list."""

    name: str  # empty where tensors go by position
    factors: tuple[Factor, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.factors))})"


@dataclass(frozen=True)
class ShardingRule:
    inputs: tuple[Pattern, ...]
    outputs: tuple[Pattern, ...]
    reduction: str = ""  # combines the ranks' values of an output that lacks a reduced factor
    reduced: tuple[str, ...] = ()

    def __str__(self) -> str:
        sides = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        clause = f"; {self.reduction}({', '.join(self.reduced)})" if self.reduction else ""
        return " -> ".join(sides).strip() + clause


def parse(text: str, where: Location = Location("<sharding rule>", 1)) -> ShardingRule:  # noqa: B008
    """Raises SpecError for all that is wrong whatever the op."""
    mapping, _, clause = text.partition(";")
    if mapping.count("->") != 1:
        raise error(where, f"a sharding rule needs one '->'; write it like '{_EXAMPLE}'")
    inputs, outputs = (_patterns(side, where) for side in mapping.split("->"))
    rule = ShardingRule(inputs, outputs)
    if clause.strip():
        match = _TENSOR.fullmatch(clause)
        if not match or not match[1]:
            raise error(
                where, f"expected one reduction after ';', got {quote(clause.strip())}; try sum(k)"
            )
        if match[1] not in REDUCTIONS:
            raise error(where, unknown("reduction", match[1], REDUCTIONS))
        reduced = tuple(factor.name for factor in _factors(match[2], where))
        rule = replace(rule, reduction=match[1], reduced=reduced)
    _check_factors(rule, where)
    return rule


def read(
    text: str,
    where: Location,
    inputs: Sequence[str],
    outputs: Sequence[str],
    integers: Collection[str],
) -> ShardingRule:
    """The rule of an op with these tensors and integer attributes.

    It has a named pattern for every tensor, in the op's order.
    """
    rule = parse(text, where)
    for pattern in (*rule.inputs, *rule.outputs):
        for factor in pattern.factors:
            if factor.until and factor.until not in integers:
                raise error(where, unknown("integer attribute", factor.until, integers))
    given_in = _by_name(rule.inputs, inputs, "input", where)
    given_out = _by_name(rule.outputs, outputs, "output", where)
    for name in outputs:
        if name not in given_out:
            raise error(where, f"the sharding rule leaves out the output '{name}'; add it")
    whole = (Factor(WHOLE, starred=True),)
    return replace(
        rule,
        inputs=tuple(Pattern(name, given_in.get(name, whole)) for name in inputs),
        outputs=tuple(Pattern(name, given_out[name]) for name in outputs),
    )


def _patterns(text: str, where: Location) -> tuple[Pattern, ...]:
    patterns = []
    for item in re.split(r"(?<=\))\s*,", text) if text.strip() else ():
        if not (match := _TENSOR.fullmatch(item)):
            raise error(where, f"expected a tensor, got {quote(item.strip())}; write x(i, j)")
        patterns.append(Pattern(match[1] or "", _factors(match[2], where)))
    return tuple(patterns)


def _factors(text: str, where: Location) -> tuple[Factor, ...]:
    factors = []
    for item in map(str.strip, text.split(",")) if text.strip() else ():
        match = _FACTOR.fullmatch(item)
        if not match or (match[3] and not match[1]):
            raise error(
                where, f"expected a factor, got {quote(item)}; write i, _, *rows or *rows:axis"
            )
        factors.append(Factor(match[2], bool(match[1]), match[3] or ""))
    return tuple(factors)


def _by_name(
    patterns: Sequence[Pattern], names: Sequence[str], kind: str, where: Location
) -> dict[str, tuple[Factor, ...]]:
    if not any(pattern.name for pattern in patterns):
        if len(patterns) != len(names):
            raise error(
                where,
                f"the sharding rule has {len(patterns)} {kind}s, but the op has {len(names)}; "
                "give one for each, or name them",
            )
        return {name: pattern.factors for name, pattern in zip(names, patterns, strict=True)}
    given = {}
    for pattern in patterns:
        if not pattern.name:
            raise error(where, f"'{pattern}' has no name; name all {kind}s or none")
        if pattern.name not in names:
            raise error(where, unknown(kind, pattern.name, names))
        if pattern.name in given:
            raise error(where, f"the sharding rule repeats '{pattern.name}'; remove one")
        given[pattern.name] = pattern.factors
    return given


def _check_factors(rule: ShardingRule, where: Location) -> None:
    starred: dict[str, bool] = {}
    measured: set[str] = set()  # starred factors whose length an earlier tensor has given
    for pattern in (*rule.inputs, *rule.outputs):
        names = [factor.name for factor in pattern.factors if factor.name != WHOLE]
        for factor in pattern.factors:
            if factor.name == WHOLE:
                continue
            if names.count(factor.name) > 1:
                raise error(where, f"'{pattern}' repeats '{factor.name}'; write _ for both")
            if starred.setdefault(factor.name, factor.starred) != factor.starred:
                raise error(where, f"'{factor.name}' has a * only in places; give it one in all")
        open_ended = [f for f in pattern.factors if f.starred and not f.until]
        if sum(f.name == WHOLE or f.name not in measured for f in open_ended) > 1:
            raise error(
                where,
                f"nothing says where the starred factors of '{pattern}' meet; "
                "end the first at an attribute, as in *rows:axis",
            )
        measured.update(names)

    if rule.reduction and not rule.reduced:
        raise error(where, f"{rule.reduction}() reduces nothing; name a factor, or remove it")
    in_inputs = {f.name for pattern in rule.inputs for f in pattern.factors} - {WHOLE}
    for name in rule.reduced:
        if name not in in_inputs:
            raise error(where, unknown("factor", name, in_inputs))
    for pattern in rule.outputs:
        own = {factor.name for factor in pattern.factors} - {WHOLE}
        if new := own - in_inputs:
            raise error(where, f"no input has the factor '{min(new)}' of '{pattern}'; write _")
        if lost := in_inputs - own - set(rule.reduced):
            raise error(
                where,
                f"'{pattern}' lacks the factor '{min(lost)}'; add '; sum({min(lost)})' or max or "
                "min if the ranks' results combine so, or else write _ for it",
            )
