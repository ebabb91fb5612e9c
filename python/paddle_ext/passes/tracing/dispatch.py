"""Chooses for each call: a trace that fits, a new one, or eager mode with traced sublayers."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import nn
from paddle.jit.dy2static.program_translator import StaticFunction

from paddle_ext import _pir

from . import comparison, state
from .call import Call, Sizes, is_open, merged
from .program import describe
from .report import Options, Reports, UntraceableError
from .trace import Trace, translated
from .watch import is_watching

# Paddle never frees a trace's executors, so these bound the time, the threads and the memory.
MAX_TRACES = 64
MAX_IN_A_ROW = 8  # calls that each needed a new trace
MAX_FIXED = 4  # traces that differ only in sizes which could not be left open
MAX_WAITING = 8  # calls of one part before their backward pass, as of a cell in a loop


class Openness(enum.IntEnum):
    """What traces leave open. Each failure leads to the next lower one."""

    NOTHING = 0
    SHAPES = 1  # and branches on them are assumed to go as in the traced call
    SHAPES_AND_INTS = 2  # likewise
    WITH_BRANCHES = 3


@dataclass
class _Family:
    """The traces for calls that differ only in sizes, in ints and in the state that they read."""

    traces: list[Trace] = field(default_factory=list)
    openness: Openness = Openness.WITH_BRANCHES
    refusal: str | None = None


class Dispatcher:
    def __init__(self, options: Options, reports: list[Reports], part: str = "") -> None:
        self._options, self._reports, self._part = options, reports, part
        self._families: dict[Hashable, _Family] = {}
        self._seen: dict[Hashable, Sizes] = {}
        self._parts: dict[nn.Layer, Any] = {}
        self._idle: set[nn.Layer] = set()  # the parts that no call has used yet
        self._reported: set[str] = set()
        self._attempts = self._in_a_row = 0

    def __call__(self, function: Any, call: Call, args: Any, kwargs: Any) -> Any:
        family = self._families.get(call.signature) or _Family()
        for trace in family.traces:
            if call.fits(trace.sizes) and (captured := trace.captures(call)) is not None:
                if self._part and trace.program.scopes.count_waiting() >= MAX_WAITING:
                    return function(*args, **kwargs)
                try:
                    return self._run_again(trace, function, call, captured)
                except UntraceableError:
                    continue
                except Exception as error:
                    if not trace.leaves_no_mark():
                        raise
                    failure = f"a call failed in its trace: {describe(error)}"
                result = function(*args, **kwargs)  # whose error has the model's message and line
                self._report(failure)
                return result

        # Nothing is noted before the call succeeds, as the fault may lie with its arguments.
        family = dataclasses.replace(family)
        seen = merged(self._seen.get(call.form, call.sizes), call.sizes)
        notes: list[str] = []
        tried = False
        while not (refusal := family.refusal or self._limit(family, call)):
            sizes, tried = sizes_to_trace(call, seen, family.openness), True
            assume = family.openness < Openness.WITH_BRANCHES
            try:
                trace = Trace(function, call, sizes, self._options, self._part, assume)
                if trace.can_run_twice:
                    result = comparison.run(trace, function, call, trace.program.captured)
                elif trace.guesses:
                    family.openness = Openness.NOTHING
                    notes.append("with open sizes, it cannot be compared with eager mode")
                    continue
                else:
                    result = trace.run(call, trace.program.captured)
            except UntraceableError as error:
                if not is_open(sizes):
                    family.refusal = str(error)
                    continue
                family.openness = Openness(family.openness - 1)
                if assume:
                    notes.append(f"with open sizes, {error}")
                    if sizes == sizes_to_trace(call, seen, family.openness):
                        family.openness = Openness.NOTHING
            else:
                # Fixed sizes run best. Among the others, the newest is the likeliest to fit.
                family.traces = sorted([trace, *family.traces], key=lambda x: is_open(x.sizes))
                self._note_attempt(family, call, seen, notes)
                self._reports.append(trace.reports)
                return trace.assign(*result)

        with self._parts_converted(function, call):
            result = function(*args, **kwargs)
        if tried:
            self._note_attempt(family, call, seen, [] if family.refusal else notes)
        if self._report(refusal) and not self._part:
            _pir.warn(
                f"paddle_ext.to_static runs {getattr(function, '__qualname__', function)} in eager "
                f"mode, and traces only its sublayers: {refusal}. `reports` lists the parts"
            )
        return result

    def _run_again(self, trace: Trace, function: Any, call: Call, captured: list[Any]) -> Any:
        if not (ones := call.ones(trace.sizes)) or trace.agrees.get(ones):
            result = trace.run(call, captured)
        else:
            is_new, trace.agrees[ones] = ones not in trace.agrees, False
            if not (is_new and trace.can_run_twice):
                raise UntraceableError("it is not known to be right where those sizes are 1")
            result = comparison.run(trace, function, call, captured)
            trace.agrees[ones] = True
        if self._in_a_row < MAX_IN_A_ROW:
            self._in_a_row = 0
        return trace.assign(*result)

    def _note_attempt(self, family: _Family, call: Call, seen: Sizes, notes: list[str]) -> None:
        self._families[call.signature], self._seen[call.form] = family, seen
        self._attempts += 1
        self._in_a_row += 1
        for note in notes:
            self._report(note)

    def _limit(self, family: _Family, call: Call) -> str | None:
        if self._attempts >= MAX_TRACES:
            return f"it has been traced {MAX_TRACES} times"
        if self._in_a_row >= MAX_IN_A_ROW:
            return f"an argument or an attribute was new in each of {MAX_IN_A_ROW} calls in a row"
        if family.openness < Openness.SHAPES_AND_INTS and len(family.traces) >= MAX_FIXED:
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
            for name, layer in _parts_of(function, call, self._part, self._idle):
                if layer not in self._parts:
                    self._parts[layer] = self._converted(name, layer)
                    self._idle.add(layer)
                own = vars(layer)
                if "forward" in own:
                    stack.callback(own.__setitem__, "forward", own["forward"])
                else:
                    stack.callback(own.pop, "forward")
                own["forward"] = functools.partial(self._parts[layer], layer.forward)
                functools.update_wrapper(own["forward"], own["forward"].args[0], updated=())
            yield

    def _converted(self, name: str, layer: nn.Layer) -> Any:
        dispatcher = Dispatcher(self._options.without_budget(), self._reports, name)

        def part(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._idle.discard(layer)
            if is_inside_trace():
                return inline(function)(*args, **kwargs)
            return dispatcher(function, Call(args, kwargs), args, kwargs)

        return part


def sizes_to_trace(call: Call, seen: Sizes, openness: Openness) -> Sizes:
    return call.opened(seen, ints=openness > Openness.SHAPES) if openness else call.sizes


def is_inside_trace() -> bool:
    return is_watching() or paddle.base.dygraph.base.in_to_static_mode()


def inline(function: Any) -> Any:
    """A converted function, as a piece of the trace that calls it."""
    return function if paddle.in_dynamic_mode() else translated(function)


def _parts_of(
    function: Any, call: Call, prefix: str, idle: set[nn.Layer]
) -> Iterable[tuple[str, nn.Layer]]:
    """A method's are its layer's sublayers, and a function's the layers that it can see."""
    owner = getattr(function, "__self__", None)
    children: Iterable[tuple[str, nn.Layer]] = ()
    if isinstance(owner, nn.Layer):
        children = owner.named_children()
    elif not prefix:
        seen = state.State([function, *call.objects]).by_identity
        children = ((each.full_name(), each) for each in seen if isinstance(each, nn.Layer))
    names = {layer: name for name, layer in _worth_tracing(children, prefix, idle)}
    return [(name, layer) for layer, name in names.items()]


def _worth_tracing(
    children: Iterable[tuple[str, nn.Layer]], prefix: str, idle: set[nn.Layer]
) -> Iterator[tuple[str, nn.Layer]]:
    for name, layer in children:
        path = f"{prefix}.{name}" if prefix else name
        if isinstance(layer.forward, (StaticFunction, functools.partial)):
            continue  # converted already
        is_container = getattr(layer.forward, "__func__", None) is nn.Layer.forward
        if is_container or layer in idle:  # the model may reach past it, to its sublayers
            yield from _worth_tracing(layer.named_children(), path, idle)
        if is_container:
            continue
        if layer._sub_layers or isinstance(layer, nn.LayerNorm):
            yield path, layer
        elif not type(layer).forward.__module__.startswith("paddle."):
            yield path, layer  # Paddle's other plain layers are one op, which no pass improves
