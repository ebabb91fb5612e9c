"""Follows the axes of a matched attention back to its inputs."""

from __future__ import annotations

import dataclasses
import math
import re

from paddle_ext import _pir
from paddle_ext._pir import lists
from paddle_ext._pir.match.checks import Candidate, Refusal
from paddle_ext._pir.match.terms import Term

PRODUCTS = ("matmul", "bmm", "einsum")
_REPEATS = ("flatten", "reshape", "repeat_interleave")  # the last op of each way to repeat heads


@dataclasses.dataclass(frozen=True)
class Route:
    """How an input becomes an operand of [batch, heads, length, size], or of that without heads."""

    order: tuple[int, ...]  # of the input's axes
    factor: float
    repeats: int
    shape: list[int]  # of the operand
    copies: bool  # whether the operand has memory of its own in eager mode
    has_steps: bool  # whether any op lies on the way


class Product:
    """A product's operands, and a letter for each axis of those and of its result."""

    def __init__(self, step: Term) -> None:
        attributes, rank = step.op.attrs(), len(step.shape)
        self.step, self.operands = step, step.operands
        if step.head == "einsum":
            self.operands = step.operands[0].behind_copies().operands
            self.left, self.right, self.result = re.split(",|->", attributes["equation"])
        else:
            stack = "bh"[: rank - 2]
            self.left = stack + ("ki" if attributes.get("transpose_x") else "ik")
            self.right = stack + ("jk" if attributes.get("transpose_y") else "kj")
            self.result = stack + "ij"
        if {rank, *(len(x.shape) for x in self.operands)} not in ({3}, {4}):
            raise Refusal("its tensors do not all have 3 dimensions, or all 4")

    def route(self, index: int, letters: str, source: Term) -> Route:
        """To that operand with its axes in the order of `letters`."""
        found = _route(
            self.operands[index], _order((self.left, self.right)[index], letters), source
        )
        return dataclasses.replace(found, copies=found.copies or self.step.head == "einsum")


def follow(
    found: Candidate, first: Product, second: Product
) -> tuple[list[Route], tuple[int, ...]]:
    """Those of q, k and v, and the order of the result's axes."""
    scores, weights = first.result, second.left
    inner = "".join(set(first.left) - set(scores))
    outer = "".join(set(second.result) - set(weights))
    wanted = [
        first.route(0, scores[:-1] + inner, found.inputs["q"]),
        first.route(1, scores[:-2] + scores[-1] + inner, found.inputs["k"]),
        second.route(1, weights[:-2] + weights[-1] + outer, found.inputs["v"]),
    ]
    turned = _route(found.output, list(range(len(scores))), second.step).order
    return wanted, tuple(map(turned.index, _order(second.result, weights[:-1] + outer)))


def _order(letters: str, wanted: str) -> list[int]:
    if sorted(letters) != sorted(set(wanted)) or len(letters) != len(wanted) or "." in letters:
        raise Refusal("a product sums over other axes than in attention")
    return [letters.index(each) for each in wanted]


def _route(term: Term, order: list[int], source: Term) -> Route:
    shape = [term.shape[axis] for axis in order]
    factor, repeats, copies = 1.0, 1, False
    has_steps = term.behind_copies() is not source.behind_copies()
    while term is not source:
        copies |= term.head != "transpose"
        if term.head in _REPEATS:
            repeats, term = _count_repeats(term, order[1]), _repeated(term)
            continue
        if term.head == "transpose":
            order = [term.op.attrs()["perm"][axis] % len(order) for axis in order]
        elif term.head in ("*", "/"):
            factor *= factor_of(term)
        if len((term := _scaled(term)).shape) != len(order):
            raise Refusal("a scale broadcasts its input")
    return Route(tuple(order), factor, repeats, shape, copies, has_steps)


def factor_of(step: Term) -> float:
    number = step.operands[step.operands[0] is _scaled(step)].details
    return float(number if step.head == "*" else 1 / number if number else math.inf)


def scales(step: Term, product: Term) -> bool:
    return step.head in ("*", "/") and _scaled(step).behind_copies() is product


def origin(found: Candidate, term: Term, axis: int) -> tuple[Term, int]:
    """The input and its axis that give a step this size, if that is unknown."""
    tensors, rank = [found.inputs[name] for name in found.tensors], len(term.shape)
    while term not in tensors:
        if term.head in PRODUCTS:
            product = Product(term)
            is_right = (letter := product.result[axis]) not in product.left
            term = product.operands[is_right]
            axis = (product.left, product.right)[is_right].index(letter)
        elif term.head == "transpose":
            term, axis = term.operands[0], term.op.attrs()["perm"][axis] % rank
        elif term.head in _REPEATS:
            term = _repeated(term)
        elif term.head in ("*", "/", "copy"):
            term = _scaled(term)
        else:  # the operand that is not the mask
            steps = (x for x in term.operands if x in found.steps)
            term = next(x for x in steps if x.behind_copies().head != "triu")
    return term, axis


def _scaled(step: Term) -> Term:
    """The first operand, unless that is a product's number."""
    return step.operands[step.head == "*" and step.operands[1].head != "constant"]


def _repeated(last: Term) -> Term:
    if last.head == "repeat_interleave":
        return last.operands[0]
    return last.operands[0].behind_copies().operands[0].behind_copies().operands[0]


def _count_repeats(last: Term, axis: int) -> int:
    """The copies of each head must lie side by side."""
    shape, count = _repeated(last).shape, 0
    if len(shape) == 4 and last.head != "repeat_interleave":
        count = _count_copies(last, axis)
    elif len(shape) == 4 and last.op.attrs()["axis"] % 4 == axis:
        count = last.op.attrs()["repeats"]
    if count < 1 or shape[axis] < 1:
        raise Refusal("it repeats something other than heads")
    shape[axis] *= count
    if last.shape != shape:
        raise Refusal("it repeats something other than heads")
    return count


def _count_copies(last: Term, axis: int) -> int:
    """Along a new axis after the heads, or 0 if they are made in another way."""
    copies, source = last.operands[0].behind_copies(), _repeated(last)
    others = copies.shape
    if len(others) != 5 or copies.operands[0].behind_copies().attribute("axis") != axis - 4:
        return 0
    count = others.pop(axis + 1)
    times = copies.attribute("repeat_times") if copies.head == "tile" else [count]
    if others != source.shape or not isinstance(times, list) or math.prod(times) != count:
        return 0
    # A reshape might swap two unknown sizes.
    unknown = last.shape[_keeps_batch(last, source) :].count(-1)
    return count if last.head == "flatten" or unknown < 2 else 0


def _keeps_batch(reshape: Term, source: Term) -> bool:
    if reshape.head != "reshape":
        return False
    sizes, terms = reshape.op.operand_source(1), reshape.terms
    if fixed := terms.integers(sizes):
        return fixed[0] == 0
    if _pir.kind(stack := sizes.get_defining_op()) == "stack":
        sizes = stack.operand_source(0)
    first = terms.of(lists.items(sizes)[0]).behind_copies()
    is_size = first.head == "size" and first.details[0] == [0]
    return is_size and first.operands[0].behind_copies() is source.behind_copies()
