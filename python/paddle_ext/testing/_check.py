"""Runs the checks of one op in order, and reports where they fail."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import paddle

from paddle_ext._paddle import PADDLE2
from paddle_ext.testing._arrays import Array, MismatchError, Tolerance
from paddle_ext.testing._case import Case
from paddle_ext.testing._formula import reference_of
from paddle_ext.testing._forward import check_shapes, check_tags, check_unknown_dims, check_values
from paddle_ext.testing._gradients import Gradients
from paddle_ext.testing._memory import check_memory, watching_memory
from paddle_ext.testing._random import check_random, keeping_generators
from paddle_ext.testing._saving import batched_inputs, check_saved
from paddle_ext.testing._session import NEED_PADDLE3

# Programs come first: they show a wrong InferMeta before a kernel can write out of bounds.
_MODES = ("pir", "old_ir", "translated", "dygraph", "to_static")
# What Paddle says about any graph that is traced or saved here.
_IDLE_WARNINGS = "Tensor do not have 'place'|no variable in your model"

CHECKS = (
    *_MODES,
    "unknown_dims",
    "gradients",
    "second_gradients",
    "save",
    "tags",
    "memory",
    "random",
)


def check_op(
    op: Callable[..., Any],
    reference: Callable[..., Any] | Array | None = None,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    batched: Collection[str] | None = None,
    skip: Collection[str] = (),
) -> tuple[str, ...]:
    """Check `op(*args, **kwargs)` against `reference(*args, **kwargs)`, on the current device.

    Args:
        op: An op's function, or a function that calls ops.
        reference: The same in NumPy. It gets floats as float64, and returns what the op does.
            For a random op, give it a last parameter named `drawn`. That gets what the op
            returns for `args` under the seed that every check then uses. Leave it out for an op
            with a formula, which is then computed with NumPy.
        args: NumPy arrays, alone or in lists, are the op's tensors, and uint16 is bfloat16. Other
            values are passed on as they are.
        kwargs: Likewise, by name.
        rtol: By default, what suits each result's dtype. Integers must be equal.
        atol: By default, `rtol` times the largest magnitude in the expected result.
        batched: The inputs whose first dimension is the batch, by name. By default, those with
            the first input's number of dimensions and length.
        skip: Names from `CHECKS`. A mode that is skipped is left out of every check.

    Returns:
        The names of the checks that ran. Derivatives that the op lacks are not among them, nor
        are modes that this Paddle lacks, nor "tags" unless the op is tagged pure, nor "memory"
        unless it has a spec, nor "random" unless the reference takes `drawn`.

    Raises:
        AssertionError: With the check, the modes and what differed.
    """
    if isinstance(skip, str) or isinstance(batched, str):
        raise TypeError("check_op: skip and batched take a list of names, not a str")
    if unknown := sorted(set(skip) - set(CHECKS)):
        raise ValueError(f"check_op: cannot skip {unknown}; the checks are {', '.join(CHECKS)}")
    if not paddle.in_dynamic_mode():
        raise RuntimeError("check_op switches modes itself: call paddle.disable_static() first")
    modes = [m for m in _MODES if m not in skip and not (PADDLE2 and m in NEED_PADDLE3)]
    if not modes:
        raise ValueError("check_op: skip leaves no mode to run the op in")
    if not callable(reference):
        args, reference = args if reference is None else (reference, *args), reference_of(op)
    with ExitStack() as stack:
        stack.enter_context(keeping_generators())
        if "memory" not in skip:
            stack.enter_context(watching_memory())
        case, name = Case(op, reference, args, kwargs or {}), getattr(op, "__name__", repr(op))
        return _check(name, case, modes, Tolerance(rtol, atol), batched_inputs(case, batched), skip)


def _check(
    name: str,
    case: Case,
    modes: list[str],
    tolerance: Tolerance,
    batch: set[int],
    skip: Collection[str],
) -> tuple[str, ...]:
    done = list(modes)

    def run(check: str, where: Iterable[str], body: Callable[[str], None]) -> None:
        if check not in skip and (chosen := list(where)):
            _run(f"{name} fails the check of {check}", chosen, body)
            done.append(check)

    programs = [mode for mode in modes if mode not in ("dygraph", "to_static")]

    def tags(_: str) -> None:
        if check_tags(case):
            done.append("tags")

    # No kernel may run with a wrong InferMeta, nor overrun an input that has no margins.
    run("values", programs[:1], partial(check_shapes, case))
    schemas = case.schemas() if "dygraph" in modes else []
    if schemas:
        run("memory", ["dygraph"], lambda _: check_memory(case, "gradients" not in skip))
    wrong_values = None
    try:
        run("values", modes, partial(check_values, case, tolerance=tolerance))
    except AssertionError as failure:
        wrong_values = failure
    if "dygraph" in modes and "InferMeta" not in str(wrong_values):  # these explain wrong values
        if "tags" not in skip:
            _run(f"{name} fails the check of tags", ["dygraph"], tags)
        if case.is_random:
            run("random", ["dygraph"], lambda _: check_random(case))
        elif wrong_values and any(schema.tag == "random" for schema in schemas):
            hint = "The op is random, so give the reference a parameter named drawn."
            raise AssertionError(f"{wrong_values}\n{hint}") from wrong_values.__cause__
    if wrong_values:
        raise wrong_values
    run("unknown_dims", programs[:2], partial(check_unknown_dims, case, tolerance=tolerance))
    if "gradients" not in skip and (gradients := _find_gradients(name, case)).exist(order=1):
        run("gradients", modes, partial(gradients.check, order=1, tolerance=tolerance))
        if "second_gradients" not in skip and gradients.exist(order=2):
            twice = [mode for mode in modes if mode != "to_static"]  # which Paddle cannot do
            run("second_gradients", twice, partial(gradients.check, order=2, tolerance=tolerance))
    run("save", ["a new process"], lambda _: check_saved(case, batch, tolerance))
    return tuple(check for check in CHECKS if check in done)


def _find_gradients(name: str, case: Case) -> Gradients:
    try:
        return Gradients(case)
    except Exception as failure:
        fault = f"in dygraph: {type(failure).__name__}: {failure}"
        raise AssertionError(f"{name} fails the check of gradients\n  {fault}") from failure


def _run(headline: str, modes: list[str], body: Callable[[str], None]) -> None:
    modes_by_fault: dict[str, list[str]] = {}
    cause = None
    for mode in modes:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", _IDLE_WARNINGS)
                body(mode)
        except Exception as failure:
            is_ours = isinstance(failure, MismatchError)
            fault = str(failure) if is_ours else f"{type(failure).__name__}: {failure}"
            modes_by_fault.setdefault(fault, []).append(mode)
            cause = cause or (failure.__cause__ if is_ours else failure)
            if "InferMeta gives" in fault:
                break  # it is the same in every mode, and the kernel must not run with it
    if modes_by_fault:
        lines = (f"  in {', '.join(where)}: {fault}" for fault, where in modes_by_fault.items())
        raise AssertionError("\n".join([headline, *lines])) from cause
