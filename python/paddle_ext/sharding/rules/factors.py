"""A rule for one op of a graph: the factor of each dimension of its operands and results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from paddle_ext._pir.dataflow import Node, Tensor
from paddle_ext_codegen.spec.sharding_rule import WHOLE, Pattern, ShardingRule

Dims = tuple[str | None, ...]  # None is a dimension that needs replication


class UnfitError(Exception):
    """The op has a rule, but it is not known to hold for these shapes or attributes."""


@dataclass(frozen=True)
class Summary:
    """What each rank must tell the others before it can finish its piece, as for a softmax."""

    across: Sequence[str]  # it is needed if one of these factors is cut
    dims: Dims
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class FittedRule:
    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    reduced: Collection[str] = ()  # a result that lacks one of these is partial
    reduction: str = "sum"
    smallest: Mapping[str, int] = field(default_factory=dict)  # of a factor's known sizes
    divisors: Mapping[str, int] = field(default_factory=dict)  # where pieces must be equal
    drawn: bool = False  # the op is random, so all ranks take the first one's results
    note: str = ""  # why the op runs replicated
    unsummed: Collection[tuple[Tensor, str]] = ()  # results that one reduced factor leaves alone
    cut_like: Node | None = None  # an earlier op, whose factors have the same names and axes
    summary: Summary | None = None

    def fits(self, factor: str, pieces: int) -> bool:
        return pieces <= self.smallest.get(factor, pieces) and not (
            self.divisors.get(factor, 0) % pieces
        )

    def __str__(self) -> str:
        def side(tensors: Iterable[Dims]) -> str:
            return ",".join("(" + ",".join(f or WHOLE for f in dims) + ")" for dims in tensors)

        reduced = sorted(f for f in self.reduced if any(f not in dims for dims in self.results))
        clause = f"; {self.reduction}({','.join(reduced)})" if reduced else ""
        clause += f"; summary({','.join(self.summary.across)})" if self.summary else ""
        return f"{side(self.operands)}->{side(self.results)}{clause}"


def replicated(node: Node, note: str = "", *, drawn: bool = False) -> FittedRule:
    operands, results = (tuple(map(_whole, side)) for side in (node.operands, node.results))
    return FittedRule(operands, results, drawn=drawn, note=note)


def checked(
    node: Node,
    dims: Sequence[Dims | None],
    reduced: Collection[str] = (),
    reduction: str = "sum",
    *,
    divisors: Mapping[str, int] | None = None,
    unaffected: Collection[Tensor] = (),
) -> FittedRule:
    """Makes a rule of the factors of each operand and then each result, or None for a whole one.

    A dimension of size 1 is broadcast. A factor needs replication if its sizes may differ, unless
    it has a divisor, or if a result lacks it, unless it is reduced or that result is `unaffected`.
    """
    tensors, divisors = [*node.operands, *node.results], divisors or {}
    sizes: dict[str, set[int]] = defaultdict(set)
    labelled: list[Dims] = []
    for tensor, given in zip(tensors, dims, strict=True):
        if (not tensor.dtype and tensor not in unaffected) or tensor.dtype.startswith("complex"):
            raise UnfitError("it has a tensor that is complex or not dense")
        factors = _whole(tensor) if given is None else given
        if len(factors) != len(tensor.shape):
            raise UnfitError(f"its rule does not fit a tensor of shape {list(tensor.shape)}")
        pairs = list(zip(factors, tensor.shape, strict=True))
        labelled.append(tuple(None if size == 1 else factor for factor, size in pairs))
        for factor, size in pairs:
            if factor and size != 1:
                sizes[factor].add(size)

    count = len(node.operands)
    kept = {factor for factor, seen in sizes.items() if len(seen) == 1 or factor in divisors}
    for result, factors in zip(node.results, labelled[count:], strict=True):
        if result not in unaffected:
            kept = {factor for factor in kept if factor in factors or factor in reduced}
    final = tuple(tuple(f if f in kept else None for f in factors) for factors in labelled)
    smallest = {f: min(known) for f in kept if (known := sizes[f] - {-1})}
    summed = frozenset(kept.intersection(reduced))
    unsummed = [(tensor, factor) for tensor in unaffected for factor in summed]
    return FittedRule(
        final[:count], final[count:], summed, reduction, smallest, divisors, unsummed=unsummed
    )


def fitted(node: Node, rule: ShardingRule) -> FittedRule:
    """Gives a rule from an ops.yaml the op's own numbers of dimensions."""
    patterns, slots = (*rule.inputs, *rule.outputs), (*node.inputs, *node.outputs)
    pairs = [(p, t) for p, slot in zip(patterns, slots, strict=True) for t in slot.tensors]
    lengths: dict[str, int] = {}
    spans = [_spans(pattern, len(tensor.shape), node, lengths) for pattern, tensor in pairs]
    dims = []
    reduced: set[str] = set()
    for (pattern, _), counts in zip(pairs, spans, strict=True):
        factors: list[str | None] = []
        for factor, count in zip(pattern.factors, counts, strict=True):
            # Counted from the right, as broadcasting aligns them.
            names = [f"{factor.name}.{i}" for i in range(count, 0, -1)]
            names = names if factor.starred else [factor.name]
            factors += [None] * count if factor.name == WHOLE else names
            reduced.update(names if factor.name in rule.reduced else ())
        dims.append(tuple(factors))
    return checked(node, dims, reduced, rule.reduction or "sum")


def _spans(pattern: Pattern, ndim: int, node: Node, lengths: dict[str, int]) -> list[int]:
    """How many dimensions each factor of the pattern stands for."""
    open_ended = [f for f in pattern.factors if f.starred and not f.until]
    unmeasured = [f for f in open_ended if f.name not in lengths]
    flexible = next(iter(unmeasured or open_ended), None)
    counts: list[int] = []
    rest = None
    for factor in pattern.factors:
        if factor.until:
            axis = node.attrs[factor.until]
            counts.append((axis + ndim if axis < 0 else axis) - sum(counts))
        elif factor is flexible:
            rest = len(counts)
            counts.append(0)
        else:
            counts.append(lengths.get(factor.name, -1) if factor.starred else 1)
    if rest is not None:
        counts[rest] = ndim - sum(counts)
    if min(counts, default=0) < 0 or sum(counts) != ndim:
        raise UnfitError(f"'{pattern}' does not fit a tensor of rank {ndim}")
    for factor, count in zip(pattern.factors, counts, strict=True):
        if factor.starred and factor.name != WHOLE:
            lengths[factor.name] = max(count, lengths.get(factor.name, 0))
    return counts


def _whole(tensor: Tensor) -> Dims:
    return (None,) * len(tensor.shape)
