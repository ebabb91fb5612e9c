"""A linear layer whose logits go only into a cross-entropy.

It replaces the loss of each row, so whatever reduces those stays as it was.
"""

from __future__ import annotations

import math
from typing import Any

import paddle

from paddle_ext import _dispatch, _ext_ops, _pir
from paddle_ext._dispatch import static
from paddle_ext._pir.facts import kinds
from paddle_ext._pir.match.checks import CONSTANT_KINDS, Candidate, Refusal
from paddle_ext._pir.match.patterns import ANYTHING, constant, either, op, operand, tensor
from paddle_ext._pir.match.search import Rule
from paddle_ext._pir.match.terms import SHAPES, Term

from . import _detours

_FLOOR = -64.0  # Paddle's CPU kernel counts no logit as further than this below the largest
_HALVES = ("float16", "bfloat16")
_LARGE_WEIGHT = 2**24  # elements. A chunk of the logits has about as many
_RESHAPES = kinds("reshape flatten view_shape")
_MOVES = _RESHAPES | kinds("squeeze unsqueeze cast assign")
# Every element that these read gets the same gradient, or none, if that holds for their result.
_EVEN = _MOVES | kinds("scale sum mean mean_all slice masked_select where")

x, weight, bias, transposed = tensor("x"), tensor("weight"), operand("bias"), constant("transposed")
matrix = either(op("transpose", weight, perm=[1, 0]), weight)
product = op("matmul", x, matrix, transpose_x=False, transpose_y=transposed)
logits = either(
    product + bias, product, op("linear_v2", x, matrix, bias, transpose_weight=transposed)
)
_slicing: dict[str, Any] = dict.fromkeys(("axes", "infer_flags", "decrease_axis"), ANYTHING)
shifted = either(logits, op("slice", logits, ANYTHING, ANYTHING, **_slicing))
reshaped = either(
    shifted,
    op("reshape", shifted, ANYTHING),
    op("view_shape", shifted, dims=ANYTHING),
    op("flatten", shifted, start_axis=ANYTHING, stop_axis=ANYTHING),
)
pattern = op(
    "cross_entropy_with_softmax",
    reshaped,
    operand("label"),
    result=1,
    soft_label=False,
    use_softmax=True,
    numeric_stable_mode=ANYTHING,
    ignore_index=constant("ignore_index"),
    axis=-1,
)


def check(found: Candidate) -> dict[str, Any]:
    inputs, shape = found.inputs, found.inputs["weight"].shape
    floats = [term for name, term in inputs.items() if name != "label"]
    multiplied = found.step("matmul") or found.step("linear_v2") or found.output
    dtypes = {term.dtype for term in (*floats, *found.data)}
    if multiplied.dtype in _HALVES and dtypes <= {multiplied.dtype, "float32"}:  # as in auto_cast
        found.rounds_to = multiplied.dtype
    elif dtypes not in ({"float32"}, {"float64"}):
        raise Refusal(f"it mixes {' and '.join(sorted(dtypes))}")
    if inputs["label"].dtype not in ("int32", "int64"):
        raise Refusal(f"its labels are {inputs['label'].dtype}")
    if len(shape) != 2 or min(shape) < 1:
        raise Refusal(f"its weight has shape {shape}, and is no matrix of fixed sizes")
    transpose_weight = bool(found.constants["transposed"]) != bool(found.step("transpose"))
    width, classes = shape[::-1] if transpose_weight else shape
    if classes < width:
        raise Refusal("its logits are smaller than their input, so there is nothing to save")
    if "bias" in inputs and inputs["bias"].shape != [classes]:
        raise Refusal(f"its bias has shape {inputs['bias'].shape}, where [{classes}] is needed")
    trains_x, *others = (
        not (found.output.value.stop_gradient or term.value is None or term.value.stop_gradient)
        for term in (inputs["x"], *(term for term in floats if term is not inputs["x"]))
    )
    if not (is_on_cpu := paddle.get_device() == "cpu"):
        _check_gain_on_gpu(found, width, classes, trains_weight=any(others))

    found.tensors = ["x", "weight"]  # the report shows the shape of the first
    stages = _stages(found)
    for stage in stages:
        cuts_classes = stage.head == "slice" and any(
            axis in (-1, len(stage.operands[0].shape) - 1) for axis in stage.op.attrs()["axes"]
        )
        if cuts_classes or stage.shape[-1:] != [classes]:
            raise Refusal(f"{_pir.kind(stage.op)} changes the axis of the classes")
    stages = stages[: next((i for i, x in enumerate(stages) if x.head in _RESHAPES), None)]
    for stage in stages:  # `replace` gives these the sizes in another way
        found.ops.update({each.id(): each for each in _size_readers(stage.value)})

    if any(others) and not _is_reduced_evenly(found.output.value):
        raise Refusal("its rows may be weighted unevenly, which would take further products")
    options = {"transpose_weight": transpose_weight, "floor": _FLOOR if is_on_cpu else -math.inf}
    options |= {"prepare_x": trains_x, "prepare_weight": any(others)}
    return {"stages": stages, "options": options}


def _check_gain_on_gpu(found: Candidate, width: int, classes: int, trains_weight: bool) -> None:
    """There the op gains only by never widening the logits, and it waits for the GPU twice."""
    if not static.has_kernel(_dispatch.schemas["pd_op.ext_linear_cross_entropy"]):
        raise Refusal("its op has no kernel for this device")
    rows = found.inputs["label"].shape
    if not (found.rounds_to and found.output.dtype == "float32"):
        reason = "does not widen half logits to float32"
    elif trains_weight and found.rounds_to == "float16":  # see `linear_cross_entropy`
        reason = "trains its weight in float16"
    elif width * classes < _LARGE_WEIGHT or (-1 not in rows and math.prod(rows) < width):
        reason = "is this small"
    else:
        return
    raise Refusal(
        f"on a GPU, a loss that {reason} would be no faster; to save the memory, call "
        "paddle_ext.linear_cross_entropy"
    )


def replace(
    *,
    x: _pir.Value,
    weight: _pir.Value,
    label: _pir.Value,
    bias: _pir.Value = None,
    ignore_index: int,
    stages: list[Term],
    options: dict[str, Any],
    **_: Any,
) -> _pir.Value:
    """The op takes the rows in any shape, so only a slice needs to move to `x`."""
    here = paddle.base.libpaddle.pir.get_current_insertion_point()
    for stage in stages:
        paddle.pir.set_insertion_point_after(stage.op)
        if stage.head == "slice":
            axes, flags, dropped = (stage.op.attrs()[name] for name in _slicing)
            x = paddle._C_ops.slice(x, axes, *stage.op.operands_source()[1:], flags, dropped)
        for reader in _size_readers(stage.value):
            sizes = reader.result(0)
            classes = paddle.full([1], stage.shape[-1], sizes.dtype)
            rows = getattr(paddle._C_ops, _pir.kind(reader))(x)[:-1]
            _pir.replace(sizes, paddle.concat([rows, classes]))
            _pir.erase_unused([sizes], lambda each: _pir.kind(each) in SHAPES)
    paddle.pir.set_insertion_point(here)
    if bias is not None:  # our gradient may read it, and eager mode lets it change until then
        bias = paddle._C_ops.assign(bias) if bias.dtype == x.dtype else bias.astype(x.dtype)
    return _ext_ops.linear_cross_entropy(
        x, weight, label, bias, ignore_index=ignore_index, **options
    )


def _stages(found: Candidate) -> list[Term]:
    """The logits, from the product to what the loss reads."""
    stages = [(found.step("cross_entropy_with_softmax[1]") or found.output).operands[0]]
    while stages[0].head not in ("matmul", "linear_v2"):
        stages.insert(0, next(term for term in stages[0].operands if _has_product(term, found)))
    return stages


def _has_product(term: Term, found: Candidate) -> bool:
    is_product = term.head in ("matmul", "linear_v2")
    return term in found.steps and (
        is_product or any(_has_product(x, found) for x in term.operands)
    )


def _size_readers(value: _pir.Value) -> list[_pir.Operation]:
    return [each for each in value.all_used_ops() if _pir.kind(each) in SHAPES]


def _is_reduced_evenly(losses: _pir.Value) -> bool:
    """Whether most rows will get the same gradient. The op is right in any case, but slower."""
    if all(size == 1 for size in losses.shape):
        return True
    users = losses.all_used_ops()
    for user in users:
        kind, results = _pir.kind(user), _pir.outputs(user)
        if kind in CONSTANT_KINDS or (results and all(x.stop_gradient for x in results)):
            continue
        others = [each for each in _pir.inputs(user) if not each.is_same(losses)]
        is_masked = kind in ("multiply", "divide") and others and _is_mask_or_number(others[0])
        if not ((kind in _EVEN or is_masked) and _is_reduced_evenly(results[0])):
            return False
    return bool(users)


def _is_mask_or_number(value: _pir.Value) -> bool:
    while (source := _pir.producer(value)) and _pir.kind(source) in _MOVES | {"where"}:
        if value.dtype == paddle.bool:
            break
        value = source.operand_source(0)
    return bool(value.dtype == paddle.bool) or all(size == 1 for size in value.shape)


def _explain(anchor: Term) -> str | None:
    if anchor.head != "cross_entropy_with_softmax[1]":
        return None
    if not (path := _detours.from_product(anchor.operands[0].value)):
        return None
    return (
        f"its logits come from the ops {_detours.names(path)}, where only a bias, a slice and a "
        "reshape may follow a matmul, in that order"
    )


RULE: Rule = Rule(
    "linear_cross_entropy", pattern, replace, check, broadcasts=True, explain=_explain
)
