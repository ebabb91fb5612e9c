"""One trace of a function: which calls it stands in for, and how it runs them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from typing import Any

import paddle
from paddle.base.dygraph.base import _convert_into_variable
from paddle.jit.dy2static import program_translator as stock
from paddle.jit.dy2static.convert_call_func import convert_call
from paddle.static import InputSpec

from paddle_ext import _pir
from paddle_ext._pir import facts
from paddle_ext._pir.writes import lasts

from ..recompute import traced as recomputing
from . import rollback, strict, trees
from .assume import Assumptions
from .call import Call, Sizes, is_open, is_tensor
from .control_flow import needs_gradient, require_exact_gradients
from .program import Program
from .report import Options, Reports, UntraceableError
from .watch import Watch


class Trace:
    def __init__(
        self, function: Any, call: Call, sizes: Sizes, options: Options, part: str, assume: bool
    ) -> None:
        self.sizes, self.assume, self.reports = sizes, assume, Reports(part=part)
        # For each set of open sizes that were 1 in a call, whether it agreed with eager mode.
        self.agrees: dict[frozenset[tuple[int, int]], bool] = {}
        self._misfits: set[Sizes] = set()
        assumptions = Assumptions() if assume and is_open(sizes) else None
        if assumptions:
            self._trace(function, call, call.sizes, options, assumptions)
        owner = getattr(function, "__self__", None)
        with recomputing.watching(options.recompute, owner) as mark_boundaries:
            self.program = self._trace(function, call, sizes, options, assumptions)
        mark_boundaries(self.program.graph)

        captured = self.program.captured
        trains = paddle.is_grad_enabled() and any(
            not tensor.stop_gradient for tensor in (*filter(is_tensor, call.leaves), *captured)
        )
        values = (*self.program.inputs, *self.program.captured_values)
        self.can_run_twice = rollback.is_possible(self.program.graph)
        # Whether it leaves sizes open that the user has not declared so.
        self.guesses = is_open(sizes) and sizes != call.opened(call.sizes, ints=False)
        self._refuse_what_differs(trains, may_branch_on_sizes=self.guesses and not assume)
        if self.guesses and options.recompute and not options.recompute.feed_shapes:
            # A trace for sizes yet to come predicts for this call's, and saves all that it can.
            fed = zip(values, (call.leaves[index] for index in self._fed), strict=False)
            shapes = {value.name: leaf.shape for value, leaf in fed if is_tensor(leaf)}
            options = options.without_budget(shapes)
        self.program.finish(options, trains, self.reports)

        # A tensor that the state holds may be replaced. Any other stays the one that was traced.
        self._state = self._watch.state(call.objects)
        known = set(map(id, self._state.tensors))
        self._others = [tensor for tensor in captured if id(tensor) not in known]
        for tensor in self._others:
            self._state.add(tensor)
        places = {id(tensor): index for index, tensor in enumerate(self._state.tensors)}
        self._places = [places[id(tensor)] for tensor in captured]

    def may_serve(self, call: Call) -> bool:
        """Whether the call's sizes fit, and no earlier run has shown otherwise."""
        is_refuted = call.sizes in self._misfits or not self.agrees.get(call.ones(self.sizes), True)
        return call.fits(self.sizes) and not is_refuted

    def captures(self, call: Call) -> list[Any] | None:
        """The tensors to run with, or None if something that the function read has changed."""
        now = self._watch.state(call.objects)
        for tensor in self._others:
            now.add(tensor)
        if now.tokens != self._state.tokens:
            return None
        return [now.tensors[place] for place in self._places]

    def run(self, call: Call, captured: list[Any]) -> tuple[Any, dict[tuple[int, str], Any]]:
        """The function's result, and what it assigns to layers' attributes."""
        fed = (call.leaves[index] for index in self._fed)
        inputs = [leaf if is_tensor(leaf) else paddle.full([], leaf, "int64") for leaf in fed]
        if self._assumes:
            outputs = self._run_and_confirm(call, inputs, captured)
        else:
            outputs = self.program.run(inputs, captured)
        remaining = iter(outputs)
        made = [next(remaining) if each is None else each for each in self._made]
        result, assigned = trees.rebuild(self._results, [*call.leaves, *made])
        if assigned:
            for tensor in outputs:  # a later trace tells the tensors that it captures by name
                tensor.name = paddle.utils.unique_name.generate("paddle_ext_result")
        return result, assigned

    def assign(self, result: Any, assigned: dict[tuple[int, str], Any]) -> Any:
        """Completes a run that is not thrown away."""
        for (layer, name), value in assigned.items():
            setattr(self._watch.layers[layer], name, value)
        return result

    def leaves_no_mark(self) -> bool:
        """Whether a call may run again after it has failed halfway."""
        return not any(self.program.is_written) and self.can_run_twice

    def written(self, call: Call, captured: list[Any]) -> list[Any]:
        given = (*(call.leaves[index] for index in self._fed), *captured)
        written = filter(is_tensor, itertools.compress(given, self.program.is_written))
        return [tensor for tensor in written if tensor._is_initialized()]

    def _run_and_confirm(self, call: Call, inputs: list[Any], captured: list[Any]) -> list[Any]:
        if call.sizes not in self._misfits:
            restore = rollback.prepare(self.written(call, captured))
            with contextlib.suppress(Exception):  # the wrong branch need not work at these sizes
                *outputs, holds = self.program.run(inputs, captured)
                if holds.item():
                    return outputs
            self._misfits.add(call.sizes)
            restore()
        raise UntraceableError("a branch on a size goes the other way")

    def _trace(
        self,
        function: Any,
        call: Call,
        sizes: Sizes,
        options: Options,
        assumptions: Assumptions | None,
    ) -> Program:
        self._fed = call.fed(sizes)
        self._watch = Watch(function, call.objects)
        # What the function returns and assigns. Its leaves are the call's, and then `_made`.
        self._results: trees.Tree = None
        self._made: list[int | None] = []  # None for each of the program's outputs
        self._assumes = False
        specs = [_spec(call, sizes, index) for index in self._fed]
        return Program(functools.partial(self._record, function, call, assumptions), specs, options)

    def _record(
        self, function: Any, call: Call, assumptions: Assumptions | None, inputs: list[_pir.Value]
    ) -> list[_pir.Value]:
        leaves, ints = list(call.leaves), []
        for index, value in zip(self._fed, inputs, strict=True):
            if not is_tensor(leaves[index]):
                ints.append(value)
                if assumptions:
                    assumptions.learn(value, leaves[index])
            leaves[index] = value
        args, kwargs = arguments = trees.rebuild(call.tree, leaves)
        deciding = assumptions.deciding() if assumptions else contextlib.nullcontext()
        with self._watch.running(), strict.translating(ints), deciding:
            result = translated(function)(*args, **kwargs)
        if not _is_same(arguments, trees.rebuild(call.tree, leaves)):
            raise UntraceableError("it changes a list, a dict or a dataclass that it is given")
        self._results = trees.flatten((result, self._watch.assigned), leaves)
        self._watch.assigned = {}
        outputs = []
        for leaf in map(_convert_into_variable, leaves[len(call.leaves) :]):
            self._made.append(leaf if type(leaf) is int else None)
            if isinstance(leaf, paddle.pir.Value) and not leaf.is_dense_tensor_array_type():
                outputs.append(leaf)
            elif type(leaf) is not int:
                raise UntraceableError(f"it returns or stores a new {type(leaf).__name__}")
        confirmation = assumptions.all_hold() if assumptions else None
        self._assumes = confirmation is not None
        return [*outputs, confirmation] if self._assumes else outputs

    def _refuse_what_differs(self, trains: bool, may_branch_on_sizes: bool) -> None:
        """What Paddle traces without complaint, but then runs unlike eager mode."""
        if any(isinstance(layer, paddle.DataParallel) for layer in self._watch.layers.values()):
            raise UntraceableError("DataParallel averages gradients only in eager mode")
        if self._assumes and not self.can_run_twice:
            raise UntraceableError("it branches on a size, and has an op that cannot run twice")
        names = [tensor.name for tensor in self.program.captured]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise UntraceableError(f"two of its tensors have the name '{twice}'")
        if any(map(_is_view_of_given, self.program.results)):
            raise UntraceableError("it returns a view of an argument, a weight or a buffer")
        if not trains:
            return
        for value in itertools.compress(self.program.inputs, self.program.is_written):
            if not value.stop_gradient:
                raise UntraceableError("it overwrites an argument that needs a gradient")
        for op in _pir.walk(self.program.graph.global_block()):
            is_sparse = op.name() == "pd_op.embedding" and op.attrs()["sparse"]
            if is_sparse and needs_gradient(op.operand_source(1)):
                raise UntraceableError("a sparse embedding would get a dense gradient")
            # Paddle passes the gradient on to the elements that were overwritten.
            if _pir.kind(op).rstrip("_") == "set_value" and needs_gradient(op.operand_source(0)):
                raise UntraceableError(
                    f"it assigns a number to a tensor that needs a gradient (at {_pir.where(op)})"
                )
        leaves = self.program.inputs, self.program.captured_values
        require_exact_gradients(self.program.graph, *leaves, may_branch_on_sizes)


def _is_view_of_given(result: _pir.Value) -> bool:
    """The caller would get a copy, which misses later writes."""
    base = result
    while facts.is_view(source := _pir.producer(base)):
        base = source.operand_source(0)  # type: ignore[union-attr]
    return base is not result and lasts(base)


def translated(function: Any) -> Any:
    """With its branches and loops rewritten, so that they also work on the values of a graph."""
    plain = getattr(function, "__func__", function)
    if not inspect.isfunction(plain) or plain.__name__ == "<lambda>":
        return convert_call(function)
    try:
        result = stock.convert_to_static(function)
    except OSError:  # it has no source
        return function
    return result if plain is function else functools.partial(result, function.__self__)


def _spec(call: Call, sizes: Sizes, index: int) -> InputSpec:
    leaf, declared = call.leaves[index], call.specs[index]
    name = declared.name if declared and declared.name else f"paddle_ext_argument_{index}"
    if not is_tensor(leaf):
        return InputSpec([], "int64", name, stop_gradient=True)
    if leaf.is_dist() or not leaf.is_dense():
        raise UntraceableError("an argument is a sparse or a distributed tensor")
    return InputSpec(list(sizes[index]), leaf.dtype, name, stop_gradient=leaf.stop_gradient)


def _is_same(first: Any, second: Any) -> bool:
    ones: list[Any] = []
    others: list[Any] = []
    if trees.flatten(first, ones) != trees.flatten(second, others):
        return False
    return all(a is b for a, b in zip(ones, others, strict=True))
