"""Checks an op's first and second derivatives against differences of its reference.

The first are those of a loss that weights the outputs at random. The second are those of a random
sum of the first, with respect to the inputs and to the loss's weights, as a double backward gives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from paddle_ext._dispatch.in_place import LostGradientError
from paddle_ext._host import dtype_name
from paddle_ext.testing._arrays import (
    Array,
    Tolerance,
    is_float,
    largest,
    narrowed,
    widened,
)
from paddle_ext.testing._case import Case, Graph
from paddle_ext.testing._session import Session

# By order, in float64: the step that balances rounding against truncation, and the error left.
_STEP = {1: 1e-6, 2: 1e-4}
_LEAST_RTOL = {1: 1e-6, 2: 1e-5}
_ROUNDING = {1: 1e-8, 2: 1e-6}
_MOST_ELEMENTS = 1024  # of one input; each costs two runs of the reference for each order

_Function = Callable[[list[Array]], list[Array]]


class Gradients:
    """Dygraph tells which inputs and outputs are differentiable, and the other modes must agree."""

    def __init__(self, case: Case) -> None:
        self._case, self._random = case, np.random.default_rng(0)
        self._numeric: dict[int, list[tuple[Array, Array]]] = {}
        leaves = [paddle.to_tensor(a, stop_gradient=not is_float(a)) for a in case.inputs]
        copies = [paddle.assign(leaf) for leaf in leaves]
        histories = [_history(copy) for copy in copies]
        try:
            named = case.op(copies)
        except LostGradientError:
            named = {}  # an in-place op without a backward has no gradient to check
        self._labels, outputs = list(named), list(named.values())
        # An in-place op without a backward returns its input, whose history is still the copy's.
        passed = {id(c) for c, h in zip(copies, histories, strict=True) if _history(c) == h}
        self._outputs = [
            i
            for i, tensor in enumerate(outputs)
            if not tensor.stop_gradient and is_float(tensor.numpy()) and id(tensor) not in passed
        ]
        self._weights = [self._random_like(outputs[i]) for i in self._outputs]
        floats = [i for i, array in enumerate(case.inputs) if is_float(array) and self._outputs]
        grads = _gradients(
            [outputs[i] for i in self._outputs],
            [leaves[i] for i in floats],
            [paddle.to_tensor(weight) for weight in self._weights],
        )
        self._inputs = [i for i, grad in zip(floats, grads, strict=True) if grad is not None]
        self._directions = [self._random_like(leaves[i]) for i in self._inputs]

    def exist(self, order: int) -> bool:
        if order == 1 or not self._inputs:
            return bool(self._inputs)
        try:
            results = self._analytic("dygraph", order, self._inputs)
        except Exception as failure:  # autograd wraps it in a type of its own
            refusals = ("no second derivative", "doesn't have any grad op")  # ours, and Paddle's
            return not any(refusal in str(failure) for refusal in refusals)
        return any(result is not None for result in results)  # as for an op of PD_BUILD_OP's

    def check(self, mode: str, order: int, tolerance: Tolerance) -> None:
        names = [self._case.labels[i] for i in self._inputs]
        if order == 2:
            names += [f"the gradient of {self._labels[i]}" for i in self._outputs]
        if order not in self._numeric:
            self._numeric[order] = self._differentiate(order)
        size = max(largest(self._case.expected[i]) for i in self._outputs)
        unit = min(_spread(widened(self._case.inputs[i])) for i in self._inputs)
        noise = _ROUNDING[order] * size / unit**order
        tolerance = replace(tolerance, least_rtol=_LEAST_RTOL[order], least_atol=noise)
        results, kind = self._analytic(mode, order, self._inputs), "second " * (order == 2)
        for name, actual, numeric in zip(names, results, self._numeric[order], strict=True):
            _require(f"the {kind}gradient for {name}", actual, *numeric, tolerance)
        if mode == "dygraph" and order == 1 and len(self._inputs) > 1:
            # A kernel may get no output for a gradient that nobody wants.
            for name, index, numeric in zip(names, self._inputs, self._numeric[1], strict=True):
                (actual,) = self._analytic(mode, order, [index])
                _require(f"the gradient for {name} alone", actual, *numeric, tolerance)

    def _random_like(self, tensor: Any) -> Array:
        return narrowed(self._random.standard_normal(tensor.shape), dtype_name(tensor.dtype))

    def _analytic(self, mode: str, order: int, wanted: list[int]) -> list[Array | None]:
        case, session = self._case, Session("dygraph" if mode == "to_static" else mode)
        feed: dict[str, Array] = {}

        def tensor(array: Array, differentiable: bool, shape: Sequence[int] | None = None) -> Any:
            feed[name := f"x{len(feed)}"] = array
            return session.input(name, array, shape, stop_gradient=not differentiable)

        with session.build():
            leaves = [tensor(array, i in wanted) for i, array in enumerate(case.inputs)]
            if mode == "to_static":
                outputs = paddle.jit.to_static(Graph(case), full_graph=True)(leaves)
            else:
                outputs = list(case.op([paddle.assign(leaf) for leaf in leaves]).values())
            # In a graph, a size that depends on the data is unknown in the gradient too.
            pairs = zip(self._outputs, self._weights, strict=True)
            weights = [tensor(array, order == 2, outputs[i].shape) for i, array in pairs]
            sources = [leaves[i] for i in wanted]
            # With some inputs frozen, an output that depends on no other has no history.
            live = [k for k, i in enumerate(self._outputs) if not outputs[i].stop_gradient]
            targets = [outputs[self._outputs[k]] for k in live]
            grads = _gradients(targets, sources, [weights[k] for k in live], order == 2)
            if order == 2:
                directions = [tensor(array, False) for array in self._directions]
                grads = _gradients(grads, [*sources, *weights], directions)
        results = iter(session.fetch([grad for grad in grads if grad is not None], feed))
        return [None if grad is None else next(results) for grad in grads]

    def _differentiate(self, order: int) -> list[tuple[Array, Array]]:
        """Each expected gradient, and which of its elements were computed."""
        inputs, step = [widened(array) for array in self._case.inputs], _STEP[order]
        weights = [widened(weight) for weight in self._weights]

        def outputs(arrays: list[Array]) -> list[Array]:
            results = self._case.reference(arrays)
            return [np.asarray(results[i], np.float64) for i in self._outputs]

        along = step * min(_spread(inputs[i]) for i in self._inputs)

        def slopes(arrays: list[Array]) -> list[Array]:
            moves = dict(zip(self._inputs, map(widened, self._directions), strict=True))
            return _difference(outputs, arrays, moves, along)

        function = outputs if order == 1 else slopes
        partials = [self._partials(function, inputs, i, weights, step) for i in self._inputs]
        if order == 2:
            partials += [(slope, np.ones(slope.shape, bool)) for slope in slopes(inputs)]
        return partials

    def _partials(
        self,
        function: _Function,
        inputs: list[Array],
        index: int,
        weights: Sequence[Array],
        step: float,
    ) -> tuple[Array, Array]:
        array = inputs[index]
        gradient, known = np.zeros(array.shape), np.zeros(array.shape, bool)
        known.flat[self._sample(array.size)] = True
        step *= _spread(array)
        for element in np.flatnonzero(known):
            move = np.zeros(array.shape)
            move.flat[element] = 1
            slopes = _difference(function, inputs, {index: move}, step)
            gradient.flat[element] = sum(map(np.vdot, slopes, weights))
        return gradient, known

    def _sample(self, size: int) -> Array:
        """Loops go wrong at their ends, so those are always in."""
        if size <= _MOST_ELEMENTS:
            return np.arange(size)
        edge = _MOST_ELEMENTS // 4
        ends = np.arange(-edge, edge) % size
        return np.concatenate([ends, self._random.integers(size, size=2 * edge)])


def _require(
    label: str, actual: Array | None, expected: Array, known: Array, tolerance: Tolerance
) -> None:
    if actual is None:  # which is right where it would be zero
        actual, label = np.zeros_like(expected), f"{label}, which is missing,"
    if actual.shape == expected.shape:
        expected = np.where(known, expected, widened(actual))
    tolerance.require_close(label, actual, expected)


def _difference(
    function: _Function, inputs: list[Array], moves: dict[int, Array], step: float
) -> list[Array]:
    after, before = (
        function([np.asarray(x + h * moves[i]) if i in moves else x for i, x in enumerate(inputs)])
        for h in (step, -step)
    )
    with np.errstate(invalid="ignore"):  # an output that stays infinite has not moved
        pairs = zip(after, before, strict=True)
        return [np.where(a == b, 0, (a - b) / (2 * step)) for a, b in pairs]


def _spread(array: Array) -> float:
    finite = array[np.isfinite(array)]
    return float(finite.std() if finite.size else 0) or largest(array) or 1.0


def _history(tensor: Any) -> str | None:
    return None if tensor.grad_fn is None else str(tensor.grad_fn.name())


def _gradients(
    targets: list[Any], sources: list[Any], weights: list[Any], create_graph: bool = False
) -> list[Any]:
    if not targets or not sources:
        return [None] * len(sources)
    if not paddle.in_dynamic_mode():
        return list(paddle.static.gradients(targets, sources, weights))
    return list(
        paddle.grad(targets, sources, weights, create_graph=create_graph, allow_unused=True)
    )
