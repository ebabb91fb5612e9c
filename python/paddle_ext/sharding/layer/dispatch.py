"""Chooses a trace for each call, or makes one, in step with the ranks that run it too.

A trace has collectives, so no rank may run one, or compare it with eager mode, by itself. Nor is
there an eager mode to fall back to, as no rank has the whole weights.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import paddle

from paddle_ext import _host
from paddle_ext.passes.tracing import comparison, rollback, trees
from paddle_ext.passes.tracing.call import Call, Sizes, is_open, is_tensor, merged
from paddle_ext.passes.tracing.dispatch import MAX_TRACES, Openness, sizes_to_trace
from paddle_ext.passes.tracing.report import Options, Reports, UntraceableError
from paddle_ext.passes.tracing.trace import Trace

from .weights import Weights

_T = TypeVar("_T")
_READ_AS_ATTRIBUTES = (
    "Eager mode sees a whole weight only where the model reads it as a layer's attribute, and not "
    "through parameters() or a plain list"
)


class Dispatcher:
    def __init__(
        self, model: paddle.nn.Layer, function: Any, weights: Weights, options: Options
    ) -> None:
        self.reports: list[Reports] = []
        self._model, self._function = model, function
        self._weights, self._options = weights, options
        self._peers = weights.job.along(weights.parts)
        self._traces: list[tuple[Hashable, Trace]] = []  # made together, so numbered alike
        self._seen: dict[Hashable, Sizes] = {}
        self._openness: dict[Hashable, Openness] = {}
        self._why_fixed = ""

    def __call__(self, call: Call) -> Any:
        if self._options.gather:
            self._options.gather.meet("all must make each call, and its backward pass or none")
        usable = {
            number: captured
            for number, (signature, trace) in enumerate(self._traces)
            if signature == call.signature
            and trace.may_serve(call)
            and (captured := trace.captures(call)) is not None
        }
        for number, is_unproven, may_fail in self._usable_by_all(call, usable):
            trace, captured = self._traces[number][1], usable[number]
            with contextlib.suppress(UntraceableError):
                if is_unproven:
                    trace.agrees[ones := call.ones(trace.sizes)] = False
                    result = self._compared(trace, call, captured)
                    trace.agrees[ones] = True
                elif may_fail:
                    result = self._run_together(trace, call, captured)
                else:
                    result = trace.run(call, captured)
                return trace.assign(*result)
        return self._trace_and_run(call)

    def _usable_by_all(
        self, call: Call, usable: Mapping[int, object]
    ) -> list[tuple[int, bool, bool]]:
        """Collective. Each with whether some rank must compare it, or may find that it misfits."""
        own = []
        for number in usable:
            trace = self._traces[number][1]
            ones = call.ones(trace.sizes)
            own.append([number, bool(ones) and ones not in trace.agrees, is_open(trace.sizes)])
        weights = self._weights
        said = self._peers.gather([weights.job.rank, weights.batches[0], self._digest(call), own])
        _require_same_batches(said)
        tables = [{number: flags for number, *flags in listed} for *_, listed in said]
        found = [
            (number, any(t[number][0] for t in tables), any(t[number][1] for t in tables))
            for number in reversed(list(usable))
            if all(number in table for table in tables)
        ]
        return sorted(found, key=lambda each: each[2])  # fixed sizes run best

    def _digest(self, call: Call) -> list[Any]:
        if not self._weights.model_axes:
            return []
        checksums = [_host.checksum(leaf) for leaf in call.leaves if is_tensor(leaf)]
        return [self._model.training, paddle.is_grad_enabled(), call.sizes, checksums]

    def _trace_and_run(self, call: Call) -> Any:
        name = type(self._model).__name__
        if len(self._traces) >= MAX_TRACES:
            cause = self._why_fixed or "its arguments or the attributes that it reads keep changing"
            raise RuntimeError(f"parallelize has traced {name} {MAX_TRACES} times: {cause}")
        seen = merged(self._seen.get(call.form, call.sizes), call.sizes)
        own = self._openness.get(call.signature, Openness.WITH_BRANCHES)
        openness = Openness(min(self._peers.gather(own)))  # so that all try equally often
        while True:
            sizes = sizes_to_trace(call, seen, openness)
            try:
                trace = self._trace(call, sizes, openness < Openness.WITH_BRANCHES)
                result = self._compared(trace, call, trace.program.captured)
                break
            except UntraceableError as error:
                if not any(self._peers.gather(is_open(sizes))) or not openness:
                    raise RuntimeError(
                        f"parallelize must trace {name} whole, as no rank has all of its weights, "
                        f"but cannot: {error}"
                    ) from None
                openness = Openness(openness - 1)
                self._why_fixed = "" if openness else f"with open sizes, {error}"
        self._seen[call.form], self._openness[call.signature] = seen, openness
        self._traces.append((call.signature, trace))
        self.reports.append(trace.reports)
        return trace.assign(*result)

    def _trace(self, call: Call, sizes: Sizes, assume: bool) -> Trace:
        options = self._options
        trace = self._together(lambda: Trace(self._function, call, sizes, options, "", assume))
        if options.gather:
            options.gather.require_same_order(trace.reports.gather)
        return trace

    def _compared(self, trace: Trace, call: Call, captured: list[Any]) -> tuple[Any, Any]:
        """Runs it, after a comparison with eager mode as far as there can be one."""
        if self._is_comparable(trace):
            return self._run_together(trace, call, captured, compare=True)
        # Dropout draws other masks than in eager mode, so the model is compared without it.
        with _evaluating(self._model):
            quiet = Call(*trees.rebuild(call.tree, call.leaves))
            twin = self._trace(quiet, trace.sizes, trace.assume)
            if self._is_comparable(twin):
                restore = rollback.prepare(twin.written(quiet, twin.program.captured))
                self._run_together(twin, quiet, twin.program.captured, compare=True)
                restore()
            elif any(self._peers.gather(trace.guesses)):
                raise UntraceableError("it cannot be compared with eager mode")
        return self._run_together(trace, call, captured)

    def _is_comparable(self, trace: Trace) -> bool:
        return all(self._peers.gather(trace.can_run_twice and not trace.reports.partition.draws))

    def _run_together(
        self, trace: Trace, call: Call, captured: list[Any], compare: bool = False
    ) -> tuple[Any, Any]:
        """If it fails on any rank, all leave everything as it was."""
        restore = rollback.prepare(trace.written(call, captured))
        run = functools.partial(trace.run, call, captured)
        if compare:
            whole = self._weights.gathering
            run = functools.partial(comparison.run, trace, self._function, call, captured, whole)
        try:
            return self._together(run)
        except UntraceableError as error:
            restore()
            if compare and "differ from eager" in str(error):
                raise UntraceableError(f"{error}. {_READ_AS_ATTRIBUTES}") from None
            raise

    def _together(self, action: Callable[[], _T]) -> _T:
        try:
            result, reason = action(), ""
        except UntraceableError as error:
            reason = str(error)
        if self._options.gather:
            self._options.gather.meet(reason)
        if reason := next(filter(None, self._peers.gather(reason)), ""):
            raise UntraceableError(reason)
        return result


def _require_same_batches(said: Sequence[Sequence[Any]]) -> None:
    firsts: dict[int, tuple[int, Any]] = {}
    for rank, batch, digest, _ in said:
        first, expected = firsts.setdefault(batch, (rank, digest))
        if digest != expected:
            raise ValueError(
                f"ranks {first} and {rank} share the model, so they must call it with the same "
                "arguments and in the same mode. Only along data_axis may batches differ"
            )


@contextlib.contextmanager
def _evaluating(model: paddle.nn.Layer) -> Iterator[None]:
    with contextlib.ExitStack() as stack, paddle.no_grad():
        for layer in model.sublayers(include_self=True):
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = False
        yield
