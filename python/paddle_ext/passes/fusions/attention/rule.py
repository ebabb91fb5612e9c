"""Decides whether our op can stand for a matched attention, and builds it."""

from __future__ import annotations

import math
import weakref
from typing import Any

import paddle

from paddle_ext import _attention, _pir
from paddle_ext._pir import facts, lists
from paddle_ext._pir.match.checks import Candidate, Refusal, may_be_equal
from paddle_ext._pir.match.search import Rule
from paddle_ext._pir.match.terms import SHAPES, Term

from ..._tiny_products import TINY_HEAD, are_many_and_tiny
from .. import _detours
from . import flash, routes
from .pattern import PATTERN

# By the order of axes that gives [batch, heads, length, size]. A tensor without heads gets one.
_HEAD_AXES = {(0, 1, 2, 3): 1, (0, 2, 1, 3): 2, (0, 1, 2): 1}
_FEW_QUERIES = 4

_Size = int | tuple[Term, int]  # a number, or an input's axis
_Measure = tuple[_pir.Operation, list[_Size]]  # an op that reads a shape, and what it finds

# With the index of the op before which each was made. The terms last for one pass.
_copies: weakref.WeakKeyDictionary[Term, tuple[_pir.Value, int]] = weakref.WeakKeyDictionary()


def _check(found: Candidate) -> dict[str, Any]:
    if (device := paddle.get_device().partition(":")[0]) not in ("cpu", "gpu"):
        raise Refusal("it is fused only on the CPU and on a GPU")
    if any(term.dtype == "float64" for term in (*found.steps, *found.inputs.values())):
        raise Refusal("it is in float64")
    products = [routes.Product(step) for step in found.steps if step.head in routes.PRODUCTS]
    (q, k, v), order = routes.follow(found, *products)
    first = products[0].step
    heads = [k.shape[0], q.shape[1]] if k.shape[1:-2] == [1] else k.shape[:-2]
    fits_keys = may_be_equal([*q.shape[:-2], q.shape[-1]], [*heads, k.shape[-1]])
    if not (fits_keys and may_be_equal(k.shape[:-1], v.shape[:-1])):
        raise Refusal(f"its products broadcast shapes {q.shape}, {k.shape} and {v.shape}")
    if k.repeats != v.repeats:
        raise Refusal("its keys and its values are not repeated alike")
    if 0 in q.shape:
        raise Refusal("its queries are empty")
    if order not in _HEAD_AXES:
        raise Refusal("its result is transposed in another way")
    factors = [routes.factor_of(step) for step in found.steps if routes.scales(step, first)]
    if not math.isfinite(scale := math.prod([q.factor, k.factor, *factors])):
        raise Refusal(f"its scale is {scale:g}")
    _check_mask(found, first)
    rate, causal = _rate(found), found.step("triu") is not None
    if device == "gpu":
        causal = flash.check(found, (q, k, v), rate)
    elif are_many_and_tiny(first.shape, q.shape[-1], TINY_HEAD):
        raise Refusal("it would be slower: it may have many heads, each with little to compute")
    if 0 < q.shape[-2] < _FEW_QUERIES and not (k.has_steps or v.has_steps):
        raise Refusal("it would be no faster: it has few queries, and saves no copy of the keys")
    # Our gradient reads every input. Paddle's reads no added mask, and none that a step copied.
    unread = [name for name, x in {"q": q, "k": k, "v": v}.items() if x.copies]
    unread += ["mask"] if device == "cpu" else []
    return {
        "exposed": {
            name: (term, found.output.op)
            for name, term in found.inputs.items()
            if name in unread and found.is_exposed(term) and not found.output.value.stop_gradient
        },
        "orders": (q.order, k.order, v.order, order),
        "measures": _measures(found, len(first.shape)),
        "leftovers": _leftovers(found),
        "scale": scale,
        "rate": rate,
        "causal": causal,
    }


def _check_mask(found: Candidate, product: Term) -> None:
    # Any other triangle does not depend on the scores, and serves as a mask like any other.
    if triangle := found.step("triu"):
        like = triangle.operands[0]
        if _pir.kind(like.op) == "full_like":
            like = like.terms.of(like.op.operand_source(0)).behind_copies()
        if not (like is product or (like in found.steps and routes.scales(like, product))):
            raise Refusal("its triangle is not made like its scores")
    masks = {name: term for name, term in found.inputs.items() if name not in found.tensors}
    for name, mask in masks.items():
        if mask.value is None:
            raise Refusal("it adds a number to its scores")
        if mask in found.steps:
            raise Refusal("its mask is one of its own steps")
        if name != "mask" and mask.dtype != "bool":
            raise Refusal("its condition is not boolean")
        if name == "mask" and not (mask.value.stop_gradient or found.output.value.stop_gradient):
            raise Refusal("its mask needs a gradient")
    for term in (*masks.values(), *(step for step in found.steps if step.head == "softmax")):
        pairs = zip(reversed(term.shape), reversed(product.shape), strict=False)
        fits = all(a == 1 or may_be_equal([a], [b]) for a, b in pairs)
        if not fits or len(term.shape) > len(product.shape):
            raise Refusal(f"its mask may enlarge its scores from {product.shape} to {term.shape}")


def _rate(found: Candidate) -> float:
    dropout = found.step("dropout")
    if dropout is None or dropout.op.attrs()["is_test"]:
        return 0.0
    if not 0 < (rate := float(found.constants["rate"])) <= 1:
        raise Refusal(f"its dropout has the rate {rate:g}")
    # The new op takes the place of the last one, and must not fall behind another draw.
    writes = dropout.terms.writes
    for each in writes.ops[writes.index(dropout.op) + 1 : writes.index(found.output.op)]:
        if facts.is_random(each):
            raise Refusal(f"{_pir.kind(each)} draws numbers between its dropout and its end")
    return rate


def _measures(found: Candidate, rank: int) -> list[_Measure]:
    """With open sizes, models read the shapes of the steps. The inputs can tell the same."""
    measures: list[_Measure] = []
    for step in found.data:
        if step is found.output or len(step.shape) != rank or step.behind_copies().head == "triu":
            continue
        for reader in (op for op in step.value.all_used_ops() if _pir.kind(op) in SHAPES):
            sizes = [
                routes.origin(found, step, i) if n < 0 else n for i, n in enumerate(step.shape)
            ]
            measures.append((reader, sizes))
            found.spared.add(reader.id())
    return measures


def _leftovers(found: Candidate) -> list[_pir.Value]:
    """`einsum` unpacks what it saves for its gradient, though nothing may read that."""
    saved = [x for step in found.data if step.head == "einsum" for x in _pir.outputs(step.op)[1:]]
    unpackers = [op for each in saved for op in lists.unpackers(each)]
    idle = [op for op in unpackers if all(x.use_empty() for x in op.results())]
    found.spared.update(op.id() for op in idle)
    return [op.result(0) for op in idle]


def _measure_inputs(reader: _pir.Operation, sizes: list[_Size]) -> None:
    old, program = reader.result(0), reader.get_parent_block().program
    with _pir.inserting_before(reader):
        numbers = [
            paddle.full([], size, old.dtype)
            if isinstance(size, int)
            else paddle.shape(_pir.current(program, size[0].value))[size[1]].astype(old.dtype)
            for size in sizes
        ]
        new = paddle.stack(numbers)
    new.stop_gradient = True
    _pir.replace(old, new)
    _pir.erase_unused([old], lambda op: op.id() == reader.id())


def _own_copy(value: _pir.Value, term: Term, reader: _pir.Operation) -> _pir.Value:
    """All layers share the copy of a mask."""
    block, index = reader.get_parent_block(), term.terms.writes.index(reader)
    copy, made_at = _copies.get(term, (None, index))
    is_alike = copy is not None and copy.dtype == value.dtype
    if not is_alike or made_at > index or copy.get_defining_op().get_parent_block() != block:
        _copies[term] = (copy := paddle.assign(value), index)
    return copy


def _replace(
    orders: tuple[tuple[int, ...], ...],
    measures: list[_Measure],
    leftovers: list[_pir.Value],
    exposed: dict[str, tuple[Term, _pir.Operation]],
    **given: Any,
) -> _pir.Value:
    """`given` has the inputs, and the op's settings."""
    _pir.erase_unused(leftovers, lambda op: _pir.kind(op) in lists.UNPACK)
    for measure in measures:
        _measure_inputs(*measure)
    for name, (term, reader) in exposed.items():
        given[name] = _own_copy(given[name], term, reader)
    if paddle.get_device() != "cpu":
        return flash.build([given[x] for x in "qkv"], orders, given["scale"], given["causal"])
    mask = given.pop("condition", given.pop("mask", None))
    if "exclusion" in given:
        mask = paddle.logical_not(given.pop("exclusion"))
    if mask is not None and mask.dtype not in (paddle.bool, paddle.float32):
        mask = mask.astype("float32")
    inputs = [
        given.pop(name) if order in _HEAD_AXES else given.pop(name).transpose(list(order))
        for name, order in zip("qkv", orders, strict=False)
    ]
    axes = [_HEAD_AXES.get(order, 1) for order in orders]
    if inputs[0].ndim == 4:
        return _attention.tiled(inputs, mask, head_axes=axes, **given)
    mask = mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask
    inputs = [x.unsqueeze(1) for x in inputs]
    return _attention.tiled(inputs, mask, head_axes=axes, **given).squeeze(1)


def _explain(anchor: Term) -> str | None:
    if anchor.head != "softmax":
        return None
    path = _detours.from_product(anchor.value)
    factors = [x for each in _pir.inputs(path[0])[-2:] for x in lists.items(each)] if path else []
    # A linear layer's weight is one matrix, where the keys are a stack of them.
    is_linear = not factors or any(x.ndim < 3 for x in factors)
    if is_linear or not (onward := _detours.to_product(anchor.value)):
        return None
    return (
        f"it has the ops {_detours.names(path + onward)}, where only a scale, one mask, the "
        "softmax and a dropout may lie between two plain products, in that order"
    )


RULE: Rule = Rule("attention", PATTERN, _replace, _check, broadcasts=True, explain=_explain)
