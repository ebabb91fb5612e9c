"""The rules of the ops that work along a vocabulary, or any other axis of classes.

Its factor is "v". `emit/classes.py` and `emit/losses.py` say what a rank does with some of them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from paddle_ext._pir.dataflow import Node

from ..mesh import Shape
from . import reshapes
from .by_name import axes_in, following, letters, named, rule_for, shape_of, without
from .factors import Dims, FittedRule, Summary, UnfitError


def _classes(size: int) -> str | None:
    """A rank must know which of them it has."""
    return "v" if size > 0 else None


def _along(ndim: int, axis: int, factor: str | None) -> Dims:
    return tuple(factor if dim == axis else f"d{dim}" for dim in range(ndim))


def _summarized(
    node: Node, rule: FittedRule, dims: Dims, shape: Shape, across: Sequence[str] = ("v",)
) -> FittedRule:
    if node.kind.endswith("_"):
        raise UnfitError("it works in place")
    dtype = "float64" if node.results[0].dtype == "float64" else "float32"
    return dataclasses.replace(rule, summary=Summary(across, dims, shape, dtype))


def _summarized_rows(node: Node, rule: FittedRule, columns: int) -> FittedRule:
    """Some numbers for each row of the first operand, in the place of its classes."""
    dims, shape = rule.operands[0], node.operands[0].shape
    sizes = tuple(columns if f == "v" else size for f, size in zip(dims, shape, strict=True))
    return _summarized(node, rule, tuple(None if f == "v" else f for f in dims), sizes)


@rule_for("embedding")
def _embedding(node: Node) -> FittedRule:
    if node.attrs.get("sparse"):
        raise UnfitError("its gradient is sparse")
    ids, rows = letters(len(shape_of(node, "x"))), _classes(shape_of(node, "weight")[0])
    return named(node, {"x": ids, "weight": (rows, "h"), "out": (*ids, "h")}, [rows])


@rule_for("one_hot")
def _one_hot(node: Node) -> FittedRule:
    x = letters(len(shape_of(node, "x")))
    return named(node, {"x": x, "out": (*x, _classes(shape_of(node, "out")[-1]))})


@rule_for("label_smooth")
def _label_smooth(node: Node) -> FittedRule:
    *rows, size = shape_of(node, "out")
    prior = node.slots.get("prior_dist")
    dims = (*letters(len(rows)), None if prior and prior.tensors else _classes(size))
    return named(node, {"label": dims, "out": dims})


@rule_for("take_along_axis")
def _take(node: Node) -> FittedRule:
    sizes = list(zip(shape_of(node, "arr"), shape_of(node, "indices"), strict=False))
    (axis,) = axes_in(node, len(sizes))
    whole = [dim for dim, (own, taken) in enumerate(sizes) if own != taken or own < 0]
    taken = letters(len(sizes), whole=[*whole, axis])
    classes = _classes(sizes[axis][0]) if sizes and node.results[0].floating else None
    source = tuple(classes if dim == axis else factor for dim, factor in enumerate(taken))
    return named(node, {"arr": source, "indices": taken, "out": taken}, [classes])


@rule_for("softmax log_softmax")
def _softmax(node: Node) -> FittedRule:
    ndim = len(shape_of(node, "out"))
    (axis,) = axes_in(node, ndim)
    rule = named(node, dict.fromkeys(("x", "out"), _along(ndim, axis, "v")))
    return _summarized_rows(node, rule, 1 if node.is_gradient else 2)


@rule_for("logsumexp")
def _logsumexp(node: Node) -> FittedRule:
    ndim = len(shape_of(node, "x"))
    axes = (not node.attrs["reduce_all"] and axes_in(node, ndim)) or list(range(ndim))
    x = _along(ndim, axes[0], "v") if len(axes) == 1 else letters(ndim, whole=axes)
    out = letters(ndim, whole=axes) if len(shape_of(node, "out")) == ndim else without(x, axes)
    rule = named(node, {"x": x, "out": out}, unaffected=[] if node.is_gradient else ["out"])
    return rule if node.is_gradient else _summarized_rows(node, rule, 2)


@rule_for("cross_entropy_with_softmax")
def _cross_entropy(node: Node) -> FittedRule:
    shape, is_soft = shape_of(node, "softmax"), node.attrs["soft_label"]
    (axis,) = axes_in(node, len(shape))
    classes = _classes(shape[axis]) if node.attrs["use_softmax"] else None
    logits, rows = _along(len(shape), axis, classes), _along(len(shape), axis, None)
    dims = {"input": logits, "softmax": logits, "label": logits if is_soft else rows, "loss": rows}
    if node.is_gradient:
        return named(node, dims)
    if is_soft:  # each rank gives the terms of its own classes
        return _summarized_rows(node, named(node, dims, [classes]), 2)
    return _summarized_rows(node, named(node, dims, unaffected=["loss"]), 3)


@rule_for("nll_loss")
def _negative_log_likelihood(node: Node) -> FittedRule:
    shape, reduction = shape_of(node, "input"), node.attrs["reduction"]
    if shape[1] < 0:
        raise UnfitError("its number of classes is unknown")
    x = _along(len(shape), 1, "v")
    rows = without(x, [1])
    dims = {"input": x, "label": rows, "weight": x[1:2], "out": rows if reduction == "none" else ()}
    if node.is_gradient:
        return named(node, dims)
    if reduction != "mean":
        return named(node, dims, x)
    rule = named(node, dims, x, unaffected=["total_weight"])
    return _summarized(node, rule, (), (), sorted(rule.reduced))


@rule_for("ext_linear_cross_entropy")
def _linear_cross_entropy(node: Node) -> FittedRule:
    """What it prepares for its gradient stays on each rank, so the rule leaves that out."""
    if node.is_gradient:
        return _linear_cross_entropy_grad(node)
    label, by_class = shape_of(node, "label"), node.attrs["transpose_weight"]
    rows, labels, divisors = reshapes.match(shape_of(node, "x")[:-1], label, (), keeps_first=True)
    classes = _classes(shape_of(node, "weight")[0 if by_class else 1])
    dims = {"x": (*rows, None), "label": labels, "loss": labels, "bias": (classes,)}
    dims["weight"] = (classes, None) if by_class else (None, classes)
    rule = named(node, dims, divisors=divisors, unaffected=list(node.slots))
    return _summarized(node, rule, (*rule.results[0], None), (*label, 4))


def _linear_cross_entropy_grad(node: Node) -> FittedRule:
    def is_forward(other: Node) -> bool:
        if other.kind != node.forward_kind:
            return False
        read = node.operands[len(other.operands) : -1]  # what it prepared
        options = ("transpose_weight", "ignore_index")
        return (
            node.operands[: len(other.operands)] == other.operands
            and all(tensor.producer is other for tensor in read)
            and all(other.attrs[name] == node.attrs[name] for name in options)
        )

    if (forward := next(filter(is_forward, node.operands[0].readers), None)) is None:
        raise UnfitError("its forward op is not in the program")
    rule = _linear_cross_entropy(forward)
    given = dict(zip(("x", "weight", "label", "bias"), rule.operands, strict=False))
    given["loss"] = rule.results[0]
    slots = node.slots.items()
    dims = [given.get(name.removesuffix("@GRAD")) for name, slot in slots for _ in slot.tensors]
    return following(node, forward, dims)
