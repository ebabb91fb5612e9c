"""Chooses for each call: a trace that fits, a new one, or eager mode with traced sublayers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import nn
from paddle.jit.dy2static.program_translator import StaticFunction

from paddle_ext import _pir

from . import state, trial
from .call import Call, Sizes, is_open, merged
from .report import Options, Reports, UntraceableError
from .trace import Trace, translated
from .watch import is_watching

# Paddle never frees a trace's executors, so these bound the time, the threads and the memory.
MAX_TRACES = 64
MAX_IN_A_ROW = 8  # calls that each needed a new trace
MAX_FIXED = 4  # traces that differ only in sizes which could not be left open


class _DoesNotFitError(Exception):
    """A trace is right for other sizes, but not for a size of 1."""


@dataclass
class _Family:
    """The traces for calls that differ only in sizes, in ints and in the state that they read."""

    traces: list[Trace] = field(default_factory=list)
    # What may still be left open: ints and tensors' sizes, only those sizes, or nothing.
    openness: int = 2
    refusal: str | None = None


class Dispatcher:
    def __init__(self, options: Options, reports: list[Reports], part: str = "") -> None:
        self._options, self._reports, self._part = options, reports, part
        self._families: dict[Hashable, _Family] = {}
        self._seen: dict[Hashable, Sizes] = {}
        self._parts: dict[nn.Layer, Any] = {}
        self._reported: set[str] = set()
        self._attempts = self._in_a_row = 0

    def __call__(self, function: Any, call: Call, args: Any, kwargs: Any) -> Any:
        family = self._families.get(call.signature) or _Family()
        for trace in family.traces:
            if call.fits(trace.sizes) and (captured := trace.captures(call)) is not None:
                with contextlib.suppress(_DoesNotFitError):
                    return self._run_again(trace, function, call, captured)

        openness, reasons = family.openness, []
        while not (refusal := family.refusal or self._limit(family, call, openness)):
            seen = merged(self._seen.get(call.form, call.sizes), call.sizes)
            self._seen[call.form] = seen
            sizes = call.opened(seen, ints=openness == 2) if openness else call.sizes
            try:
                trace, result = self._first_run(function, call, sizes)
            except UntraceableError as error:
                if not is_open(sizes):
                    refusal = str(error)
                    break
                reasons.append(f"with open sizes, {error}")
                openness = 1 if sizes != call.opened(seen, ints=False) else 0
            else:
                family.traces.append(trace)
                self._settle(family, call, openness, reasons)
                self._reports.append(trace.reports)
                return result

        with self._parts_converted(function, call):
            result = function(*args, **kwargs)
        # Only now is it known that the fault lay with tracing, and not with the arguments.
        if not family.refusal and not self._limit(family, call, openness):
            family.refusal = refusal
            self._settle(family, call, openness, [])
        elif reasons:
            self._settle(family, call, openness, reasons)
        if self._report(refusal) and not self._part:
            _pir.warn(
                f"paddle_ext.to_static runs {getattr(function, '__qualname__', function)} in eager "
                f"mode, and traces only its sublayers: {refusal}. `reports` lists the parts"
            )
        return result

    def _run_again(self, trace: Trace, function: Any, call: Call, captured: list[Any]) -> Any:
        ones = call.ones(trace.sizes)
        if not ones or trace.agrees.get(ones):
            result, assigned = trace.run(call, captured)
        elif ones in trace.agrees or not trial.is_possible(trace):
            trace.agrees[ones] = False
            raise _DoesNotFitError
        else:
            try:
                result, assigned = trial.run(trace, function, call, captured)
            except UntraceableError:
                trace.agrees[ones] = False
                raise _DoesNotFitError from None
            trace.agrees[ones] = True
        trace.assign(assigned)
        if self._in_a_row < MAX_IN_A_ROW:
            self._in_a_row = 0
        return result

    def _first_run(self, function: Any, call: Call, sizes: Sizes) -> tuple[Trace, Any]:
        trace = Trace(function, call, sizes, self._options, self._part)
        if is_open(sizes) and trial.is_possible(trace):
            result, assigned = trial.run(trace, function, call, trace.program.captured)
        else:
            result, assigned = trace.run(call, trace.program.captured)
        trace.assign(assigned)
        return trace, result

    def _settle(self, family: _Family, call: Call, openness: int, reasons: list[str]) -> None:
        self._families[call.signature], family.openness = family, openness
        self._attempts += 1
        self._in_a_row += 1
        for reason in reasons:
            self._report(reason)

    def _limit(self, family: _Family, call: Call, openness: int) -> str | None:
        if self._attempts >= MAX_TRACES:
            return f"it has been traced {MAX_TRACES} times"
        if self._in_a_row >= MAX_IN_A_ROW:
            return f"an argument or an attribute was new in each of {MAX_IN_A_ROW} calls in a row"
        if openness < 2 and len(family.traces) >= MAX_FIXED:
            valid = sum(trace.captures(call) is not None for trace in family.traces)
            if valid >= MAX_FIXED:
                return f"it traces only for fixed sizes, and has met more than {MAX_FIXED}"
        return None

    def _report(self, reason: str) -> bool:
        if is_new := reason not in self._reported:
            self._reported.add(reason)
            self._reports.append(Reports(part=self._part, not_traced=reason))
        return is_new

    @contextlib.contextmanager
    def _parts_converted(self, function: Any, call: Call) -> Iterator[None]:
        """Only while the call lasts, so that saving and copying see the model as it was."""
        with contextlib.ExitStack() as stack:
            for name, layer in _parts_of(function, call, self._part):
                if layer not in self._parts:
                    self._parts[layer] = self._converted(name)
                own = vars(layer)
                if "forward" in own:
                    stack.callback(own.__setitem__, "forward", own["forward"])
                else:
                    stack.callback(own.pop, "forward")
                own["forward"] = functools.partial(self._parts[layer], layer.forward)
                functools.update_wrapper(own["forward"], own["forward"].args[0], updated=())
            yield

    def _converted(self, name: str) -> Any:
        options = self._options
        if options.recompute:  # these describe the whole model
            settings = dataclasses.replace(options.recompute, budget=None, feed_shapes=None)
            options = dataclasses.replace(options, recompute=settings)
        dispatcher = Dispatcher(options, self._reports, name)

        def part(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_inside_trace():
                return inline(function)(*args, **kwargs)
            return dispatcher(function, Call(args, kwargs), args, kwargs)

        return part


def is_inside_trace() -> bool:
    return is_watching() or paddle.base.dygraph.base.in_to_static_mode()


def inline(function: Any) -> Any:
    """A converted function, as a piece of the trace that calls it."""
    return function if paddle.in_dynamic_mode() else translated(function)


def _parts_of(function: Any, call: Call, prefix: str) -> Iterator[tuple[str, nn.Layer]]:
    """A method's are its layer's sublayers, and a function's the layers that it can see."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, nn.Layer):
        yield from _worth_tracing(owner.named_children(), prefix)
    elif not prefix:
        seen = state.State([function, *call.objects]).by_identity
        layers = dict.fromkeys(each for each in seen if isinstance(each, nn.Layer))
        yield from _worth_tracing(((layer.full_name(), layer) for layer in layers), prefix)


def _worth_tracing(children: Any, prefix: str) -> Iterator[tuple[str, nn.Layer]]:
    for name, layer in children:
        path = f"{prefix}.{name}" if prefix else name
        if isinstance(layer.forward, (StaticFunction, functools.partial)):
            continue  # converted already
        if getattr(layer.forward, "__func__", None) is nn.Layer.forward:  # a mere container
            yield from _worth_tracing(layer.named_children(), path)
        elif layer._sub_layers or isinstance(layer, nn.LayerNorm):
            yield path, layer
        elif not type(layer).forward.__module__.startswith("paddle."):
            yield path, layer  # Paddle's other plain layers are one op, which no pass improves
