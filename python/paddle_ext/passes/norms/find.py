"""Finds the norms of a program, and changes nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from paddle_ext import _pir
from paddle_ext._pir.writes import Writes

from . import checks, grammar
from .spellings import LAYER_NORM_INPUT, RMS_NORM_INPUT
from .terms import POWERS, Term, Terms

_ROOT_KINDS = frozenset(
    {*POWERS, "pow", "elementwise_pow", "layer_norm", "p_norm", "frobenius_norm"} - {"square"}
)
_ONWARD = ("+", "-", "*", "/", "**", "maximum", "copy")
# The most steps, casts aside, from a root to the first whole norm: `top * (1 / root * scale)`.
_REACH = 4


@dataclass(frozen=True)
class Norm:
    """A norm, or a near miss. It holds values of the program, so it must not outlive that."""

    kind: str  # "layer_norm" or "rms_norm"
    x: _pir.Value
    output: _pir.Value
    root: _pir.Operation  # the square root, or Paddle's layer_norm
    fusion: checks.Fusion | None
    # Why it cannot be fused, or else why a scale that follows it cannot.
    obstacle: checks.NotFusable | None


def find_norms(program: _pir.Program, keep: Iterable[_pir.Value] = ()) -> list[Norm]:
    """Hand-written norms and Paddle's own, in program order, with those that cannot be fused."""
    ops = list(_pir.walk(program.global_block()))
    writes = Writes(ops)
    terms, kept = Terms(writes), set(map(_pir.key, keep))
    norms: list[Norm] = []
    claimed: set[int] = set()  # ops
    missed: set[int] = set()  # results
    for op in ops:
        if _pir.kind(op) not in _ROOT_KINDS or op.id() in claimed:
            continue
        terms.trim()
        if not _may_be_root(root := terms.of(op.result(0))):
            continue
        if matches := list(_matches_from(root, terms)):
            norm = _choose(root, matches, writes, kept, claimed)
            # A near miss with two powers is found from each.
            if norm.fusion or _pir.key(norm.output) not in missed:
                norms.append(norm)
            if norm.fusion:
                claimed.update(norm.fusion.steps)
            else:
                missed.add(_pir.key(norm.output))
    return norms


def _may_be_root(term: Term) -> bool:
    if term.head != "**":
        return term.head in ("layer_norm", "euclidean")
    return any(grammar.match(row, term.operands[0]) for row in ("shifted", "precision"))


def _matches_from(root: Term, terms: Terms) -> Iterator[grammar.Match]:
    """Every norm around a root: bare, then with its scale, and so on."""
    pending, seen = [(root, _REACH)], {root}
    while pending:
        term, reach = pending.pop()
        if (match := grammar.match("norm", term)) and root in match.steps:
            yield match
            reach = 1
        for op in term.value.all_used_ops():
            if op.num_results() != 1 or (user := terms.of(op.result(0))) in seen:
                continue
            if user.head in _ONWARD and reach > 0:
                seen.add(user)
                pending.append((user, reach - (user.head != "copy")))


def _choose(
    root: Term, matches: list[grammar.Match], writes: Writes, keep: set[int], claimed: set[int]
) -> Norm:
    """The longest match that can be fused, or else the likeliest with the reason why not."""
    matches.sort(key=lambda match: (len(match.faults), -len(match.steps)))
    refused: list[tuple[grammar.Match, checks.NotFusable]] = []
    for match in matches:
        if _ends_in_needless_copy(match):
            continue
        try:
            fusion = checks.check(match, writes, keep)
            if not claimed.isdisjoint(fusion.steps):
                raise checks.NotFusable("it shares ops with another norm")
        except checks.NotFusable as obstacle:
            refused.append((match, obstacle.with_traceback(None)))
            continue
        with_scale = [why for longer, why in refused if longer.bound("scale") and not longer.faults]
        return _norm(
            root, match, fusion, with_scale[-1] if with_scale and fusion.scale is None else None
        )
    fewest = [each for each in refused if len(each[0].faults) == len(refused[0][0].faults)]
    match, why = fewest[-1]
    return _norm(root, match, None, why)


def _ends_in_needless_copy(match: grammar.Match) -> bool:
    """A last cast belongs to the norm only if it returns to the input's dtype."""
    last = match.steps[-1]
    if last.head != "copy" or match.subject is None:
        return False
    x = match.subject[1]
    return x.value is None or last.dtype != x.dtype or last.dtype == last.operands[0].dtype


def _norm(
    root: Term,
    match: grammar.Match,
    fusion: checks.Fusion | None,
    obstacle: checks.NotFusable | None,
) -> Norm:
    x = match.bound(LAYER_NORM_INPUT, RMS_NORM_INPUT)[0].origin
    return Norm(checks.kind_of(match), x.value, match.steps[-1].value, root.op, fusion, obstacle)
