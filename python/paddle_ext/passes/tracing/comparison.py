"""Compares a trace with eager mode, at its first run and when one of its open sizes is first 1.

In a trace an open size is a tensor, or -1 where Paddle has not translated the code, and Paddle says
that it is not in dygraph. Python may then compute something else without raising.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework

from . import rollback, trees
from .call import Call, is_tensor
from .program import describe
from .report import UntraceableError
from .trace import Trace
from .watch import Watch


def run(
    trace: Trace, function: Any, call: Call, captured: list[Any], around_eager: Any = nullcontext
) -> tuple[Any, Any]:
    """As `trace.run`. If the results differ, it raises and leaves everything as it was."""
    changeable = _changeable(trace, call, captured)
    restore = rollback.prepare(changeable)
    with around_eager():
        expected = _eagerly(function, call)
    afterwards = restore()
    try:
        found = trace.run(call, captured)
    except Exception as error:
        reason = describe(error)
    else:
        first = expected and next(_differences(found, expected, changeable, afterwards), None)
        if not first:
            return found
        reason = f"its results differ from eager mode's, {first}"
    restore()
    raise UntraceableError(reason)


def _eagerly(function: Any, call: Call) -> tuple[Any, Any] | None:
    args, kwargs = trees.rebuild(call.tree, call.leaves)
    watch = Watch(function, call.objects)
    try:
        with watch.running(), paddle.no_grad():
            return function(*args, **kwargs), watch.assigned
    except Exception:  # as when it takes a gradient itself
        return None


def _changeable(trace: Trace, call: Call, captured: list[Any]) -> list[Any]:
    """All but the weights that the trace only reads."""
    others = (x for x in captured if not isinstance(x, framework.EagerParamBase))
    found = (*filter(is_tensor, call.leaves), *others, *trace.written(call, captured))
    return list({id(tensor): tensor for tensor in found if tensor._is_initialized()}.values())


def _differences(found: Any, expected: Any, changed: list[Any], right: list[Any]) -> Iterator[str]:
    ones: list[Any] = []
    others: list[Any] = []
    if trees.flatten(found, ones) != trees.flatten(expected, others):
        yield "in their structure or their constants"
    for index, pair in enumerate(zip(ones, others, strict=True)):
        if not _is_close(*pair):
            yield f"in result {index} when they are flattened"
    for tensor, wanted in zip(changed, right, strict=True):
        if not _is_close(tensor, wanted):
            yield f"in what they leave in '{tensor.name}'"


def _is_close(found: Any, expected: Any) -> bool:
    if not (is_tensor(found) and is_tensor(expected)):
        return type(found) is type(expected) and (found is expected or bool(found == expected))
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    is_half = found.dtype in (paddle.float16, paddle.bfloat16)
    a, b = ((x.detach().astype("float32") if is_half else x).numpy() for x in (found, expected))
    if a.dtype.kind not in "fc":
        return bool(np.array_equal(a, b))
    casts = framework._dygraph_tracer()._amp_level != core.AmpLevel.O0
    tolerance = 5e-2 if is_half or casts else 1e-4
    largest = np.abs(b).max(initial=0, where=np.isfinite(b))
    return bool(np.allclose(a, b, rtol=0, atol=tolerance * (largest + 1e-2), equal_nan=True))
