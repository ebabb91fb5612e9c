"""On a GPU, a matched attention goes to Paddle's flash attention, where that computes the same."""

from __future__ import annotations

import math
from collections.abc import Sequence

from paddle_ext import _attention, _pir
from paddle_ext._pir import lists
from paddle_ext._pir.match.checks import Candidate, Refusal
from paddle_ext._pir.match.terms import Term, rounded

from . import routes

_HIDES = -65504  # no score in float16 makes up for this much
_SWAP = (0, 2, 1, 3)


def check(found: Candidate, qkv: Sequence[routes.Route], rate: float) -> bool:
    """Returns whether it is causal."""
    dtypes = {step.dtype for step in found.steps if step.head in routes.PRODUCTS}
    q, k, v = (route.shape for route in qkv)
    if reason := _attention.why_not_flash(dtypes, q[-1], v[-1]):
        raise Refusal(reason)
    if rate:
        raise Refusal("flash attention's dropout would draw other masks than eager mode")
    if 0 < k[-2] < q[-1]:
        raise Refusal("it would be no faster: its scores are smaller than its queries")
    if len(q) == 4 and min(q[1], k[1]) < 0:
        raise Refusal("its number of heads is open")
    (found.rounds_to,) = dtypes
    if (triangle := _triangle(found)) is None:
        return False
    is_square = q[-2] == k[-2] > 0 and triangle.shape[-2:] == [q[-2]] * 2
    if not (is_square or (q[-2] == k[-2] < 0 and _is_made_square(triangle))):
        raise Refusal("flash attention is causal only with as many queries as keys")
    return True


def build(
    inputs: Sequence[_pir.Value], orders: Sequence[tuple[int, ...]], scale: float, causal: bool
) -> _pir.Value:
    """Each order gives [batch, heads, length, size], or that without heads. The last is `out`'s."""
    if inputs[0].ndim == 3:
        q, k, v = (_turned(*pair).unsqueeze(2) for pair in zip(inputs, orders, strict=False))
        return _attention.flash(q, k, v, 0.0, causal, scale).squeeze(2)
    *turns, back = ([order[axis] for axis in _SWAP] for order in orders)
    q, k, v = map(_turned, inputs, turns)
    return _turned(_attention.flash(q, k, v, 0.0, causal, scale), back)


def _turned(x: _pir.Value, order: Sequence[int]) -> _pir.Value:
    return x if list(order) == sorted(order) else x.transpose(list(order))


def _triangle(found: Candidate) -> Term | None:
    """The `triu` or `tril` that makes it causal, or None if it has no mask."""
    triangle, score = found.step("triu"), found.constants.get("masked_score", 0)
    if mask := found.inputs.get("mask"):
        triangle, score = _added_triangle(mask)
    elif mask := found.inputs.get("condition") or found.inputs.get("exclusion"):
        triangle = _boolean_triangle(mask, hides="exclusion" in found.inputs)
    elif triangle is None:
        return None
    if triangle is None or not score <= _HIDES:
        raise Refusal(
            "flash attention takes no mask but a causal one, which the model must build in each "
            f"call and fill with {_HIDES} or less"
        )
    return triangle


def _added_triangle(mask: Term) -> tuple[Term, float]:
    """With the number that it adds to later keys, or 0 if it is something else."""
    factor = 1.0
    if (mask := _source(mask)).head == "*" and mask.operands[1].head == "constant":
        factor, mask = rounded(mask.operands[1].details, mask.dtype), _source(mask.operands[0])
    return mask, _filling(mask, "triu") * factor if math.isfinite(factor) else 0  # 0 * inf is NaN


def _boolean_triangle(mask: Term, hides: bool) -> Term | None:
    """`hides` says whether true stands for a hidden key."""
    mask = _source(mask)
    is_zero = mask.head == "equal" and mask.operands[1].head == "constant"
    is_zero = is_zero and mask.operands[1].details == 0 and mask.shape == mask.operands[0].shape
    if is_zero or (mask.head in ("logical_not", "bitwise_not") and mask.dtype == "bool"):
        return _boolean_triangle(mask.operands[0], not hides)
    return mask if _filling(mask, "triu" if hides else "tril") == 1 else None


def _filling(mask: Term, kind: str) -> float:
    """The number above the diagonal of a `triu`, or up to that of a `tril`. Otherwise 0."""
    if mask.head != kind or mask.attribute("diagonal") != (kind == "triu"):
        return 0
    return float(mask.operands[0].details if mask.operands[0].head == "constant" else 0)


def _source(mask: Term) -> Term:
    """Behind casts to floats or bools, and behind new leading axes. Nothing may overwrite those."""
    while mask.op is not None and not mask.terms.writes.after(mask.value, [mask.op]):
        if mask.head == "unsqueeze":
            is_same = 1 not in mask.shape[-2:]
        else:
            is_same = mask.head == "copy" or (mask.head == "cast" and mask.dtype == "bool")
        if not is_same:
            return mask
        mask = mask.operands[0]
    return Term(mask.terms, "unknown")


def _is_made_square(triangle: Term) -> bool:
    """Whether its two open sizes are one value."""
    if _pir.kind(filler := triangle.operands[0].op) != "full_with_tensor":
        return False
    sizes = filler.operand_source(1)
    if _pir.kind(stack := sizes.get_defining_op()) == "stack":
        sizes = stack.operand_source(0)
    last = [triangle.terms.of(each).behind_copies() for each in lists.items(sizes)[-2:]]
    return len(last) == 2 and last[0] is last[1]
