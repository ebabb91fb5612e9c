"""Checks that each op that a case calls keeps the promise of its `pure` tag."""

from __future__ import annotations

from typing import Any
from unittest import mock

import paddle

from paddle_ext._dispatch import Op
from paddle_ext.testing._arrays import MismatchError
from paddle_ext.testing._case import Case

_REPEATS = 3


class UntrueTagError(MismatchError):
    pass


def check_tags(case: Case) -> bool:
    """Whether it calls such an op."""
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
