"""Checks of an op's results, and of what InferMeta and its tag say about them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import paddle

from paddle_ext._dispatch import Op
from paddle_ext._host import dtype_name
from paddle_ext.testing._arrays import Array, MismatchError, Tolerance, dtype_of, widened
from paddle_ext.testing._case import Case, Graph
from paddle_ext.testing._session import Session

Shapes = Sequence[Sequence[int]]
_REPEATS = 3


def check_shapes(case: Case, mode: str) -> None:
    """Runs no kernel."""
    try:
        _build(case, Session(mode), [array.shape for array in case.inputs])
    except MismatchError:
        raise
    except Exception:  # the check of values reports it, with every mode that has it
        return


def check_values(case: Case, mode: str, tolerance: Tolerance) -> None:
    if mode == "dygraph":
        _check_dygraph(case, tolerance)
    elif mode == "to_static":
        tensors = [paddle.to_tensor(array) for array in case.inputs]
        results = paddle.jit.to_static(Graph(case), full_graph=True)(tensors)
        require_results([tensor.numpy() for tensor in results], case.expected, tolerance)
    else:
        _check_program(case, mode, [array.shape for array in case.inputs], tolerance)


def check_unknown_dims(case: Case, mode: str, tolerance: Tolerance) -> None:
    for shapes in _with_unknown_dims([array.shape for array in case.inputs]):
        try:
            _check_program(case, mode, shapes, tolerance)
        except Exception as failure:
            given = ", ".join(f"{n} {list(s)}" for n, s in zip(case.labels, shapes, strict=True))
            raise MismatchError(f"given the shapes {given}: {failure}") from failure


def require_results(
    results: Sequence[Array], expected: Sequence[Array], tolerance: Tolerance
) -> None:
    for index, pair in enumerate(zip(results, expected, strict=True)):
        tolerance.require_close("output" if len(results) == 1 else f"output {index}", *pair)


def _check_dygraph(case: Case, tolerance: Tolerance) -> None:
    tensors = [paddle.to_tensor(array) for array in case.inputs]
    outputs = case.op(tensors)
    for (label, tensor), expected in zip(outputs.items(), case.expected, strict=True):
        tolerance.require_close(label, tensor.numpy(), expected)
    afterwards = [widened(array) for array in case.inputs]
    case.reference_in_place(afterwards)
    for label, tensor, expected in zip(case.labels, tensors, afterwards, strict=True):
        if not any(tensor is output for output in outputs.values()):
            tolerance.require_close(f"after the call, the input {label}", tensor.numpy(), expected)


def _feed(case: Case) -> dict[str, Array]:
    return {f"x{i}": array for i, array in enumerate(case.inputs)}


def _build(case: Case, session: Session, shapes: Shapes) -> tuple[dict[str, Any], list[str]]:
    """The outputs, and their dtypes."""
    with session.build():
        pairs = zip(_feed(case).items(), shapes, strict=True)
        # Copies, so that an in-place op leaves the feed alone.
        outputs = case.op([paddle.assign(session.input(*item, shape)) for item, shape in pairs])
        dtypes = [dtype_name(tensor.dtype) for tensor in outputs.values()]
        # Before the kernel runs, which would overrun an output that is too small.
        for (label, tensor), expected in zip(outputs.items(), case.expected, strict=True):
            _require_shape(label, tensor, expected)
    return outputs, dtypes


def _check_program(case: Case, mode: str, shapes: Shapes, tolerance: Tolerance) -> None:
    outputs, dtypes = _build(case, session := Session(mode), shapes)
    results = session.fetch(list(outputs.values()), _feed(case))
    for label, dtype, result, expected in zip(outputs, dtypes, results, case.expected, strict=True):
        if dtype != dtype_of(result):
            raise MismatchError(
                f"InferMeta gives {label} the dtype {dtype}, and the kernel {dtype_of(result)}"
            )
        tolerance.require_close(label, result, expected)


def _require_shape(label: str, tensor: Any, expected: Array) -> None:
    shape = list(tensor.shape)
    if len(shape) != expected.ndim or any(
        inferred not in (-1, real) for inferred, real in zip(shape, expected.shape, strict=True)
    ):
        raise MismatchError(
            f"InferMeta gives {label} the shape {shape}, expected {list(expected.shape)}. "
            "A size that depends on the data must be -1 there"
        )


def _with_unknown_dims(shapes: Shapes) -> Iterator[Shapes]:
    """Each dimension alone, and then all at once."""
    for index, shape in enumerate(shapes):
        for axis in range(len(shape)):
            yield [*shapes[:index], [*shape[:axis], -1, *shape[axis + 1 :]], *shapes[index + 1 :]]
    yield [[-1] * len(shape) for shape in shapes]


class UntrueTagError(MismatchError):
    pass


def check_tags(case: Case) -> bool:
    """Checks that the case's ops keep the promise of a `pure` tag. False if none has it."""
    call, checked = Op.__call__, []

    def repeating(op: Op, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> list[Any]:
        if op.schema.tag != "pure" or op.schema.in_place:
            return call(op, inputs, attributes)
        checked.append(op)
        before, results = _bits(inputs), call(op, inputs, attributes)
        claim = f"{op.schema.native.name} is tagged pure, but"
        if _bits(inputs) != before:
            raise UntrueTagError(f"{claim} changes an input; declare that with `inplace`")
        first = _bits(results)
        if any(_bits(call(op, inputs, attributes)) != first for _ in range(_REPEATS)):
            raise UntrueTagError(
                f"{claim} gives other results when it is called again; "
                "tag it random if it draws numbers, and otherwise remove the tag"
            )
        return results

    with mock.patch.object(Op, "__call__", repeating):
        try:
            case.op([paddle.to_tensor(array) for array in case.inputs])
        except UntrueTagError:
            raise
        except Exception:  # the check of values reports it
            return False
    return bool(checked)


def _bits(values: Any) -> list[bytes]:
    tensors = (each for each in paddle.utils.flatten(values) if isinstance(each, paddle.Tensor))
    return [tensor.numpy().tobytes() for tensor in tensors if tensor._is_initialized()]
