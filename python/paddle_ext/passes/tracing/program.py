"""Paddle's tracer and its runner, with our passes between them."""

from __future__ import annotations

import contextlib
import itertools
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle.base import core
from paddle.jit.dy2static import origin_info, pir_partial_program
from paddle.jit.dy2static import program_translator as stock
from paddle.jit.dy2static.function_spec import FunctionSpec

from paddle_ext import _paddle, _pir
from paddle_ext._paddle import patches
from paddle_ext._pir.isolate import copy_detached
from paddle_ext._pir.reach import results_reached

from .. import _host_memory, fusions, pipeline
from . import backward, cinn, control_flow, rollback, strict, unused
from .kernels import require_kernels
from .leaf_gradients import LeafGradients
from .report import Options, Reports, UntraceableError
from .scopes import Scopes

try:
    from paddle.jit.dy2static import parameter_recorder
except ImportError:  # Paddle 3.0
    from paddle.jit.pir_dy2static import parameter_recorder

# Paddle finds an executor by its program's id. Its own ids are addresses, which get reused.
_ids = itertools.count(0x7061_6464 << 24)


class Program:
    """A trace of a function from a list of tensors to a list of tensors."""

    def __init__(
        self, function: Callable[[list[Any]], list[Any]], specs: list[Any], options: Options
    ) -> None:
        require_pir()
        _host_memory.keep_compact()
        with options.partition.tracing() if options.partition else contextlib.nullcontext():
            self._traced, self._runner = _trace(function, specs, options)
        self.graph: _pir.Program = self._traced.main_program
        control_flow.unshare_results(self.graph)
        self.inputs: list[_pir.Value] = list(self._traced.inputs[0])
        # Parameters, buffers and the other tensors that the function reaches by itself.
        self.captured: list[Any] = list(self._runner._params)
        self.captured_values: list[_pir.Value] = list(self._runner._param_values)
        values = (*self.inputs, *self.captured_values)
        self._overwritten = rollback.are_overwritten(self.graph, values)
        self.is_written = rollback.are_written(values, self._overwritten)
        self._read_again: list[bool] = []  # for each input and capture, whether it must not change
        self._saved: dict[int, str] = {}  # what backward reads of the inputs, captures and results
        self._reached: list[int] = []  # by each input and capture, as `unused` has it
        self._leaves, self._is_partitioned = LeafGradients(), bool(options.partition)
        self._used_inside: set[int] = set()  # the results that others are computed from
        self._leafless: set[int] = set()  # those that Paddle wrongly thinks need a gradient
        self._gradient_types: list[Any] = []
        self._runner._train_program_id, self._runner._infer_program_id = next(_ids), next(_ids)
        self._runner._set_grad_type = self._note_gradient_types
        self.scopes = Scopes(self._runner)

    @_paddle.without_casts()
    def finish(self, options: Options, trains: bool, reports: Reports) -> None:
        """Runs the passes, and adds the backward pass if it trains."""
        names = [value.name for value in (*self.inputs, *self.captured_values)]
        inputs = [*self.inputs, *self.captured_values]
        target = pipeline.Target(self.graph, self.results, inputs, self.captured, trains)
        run_forward_passes(self._traced, self._runner, options, reports, target)
        require_kernels(self.graph)
        if trains:
            self._follow_gradients(options)
        hook = _AfterBackward(options, reports, self._leaves, self.captured)
        self._runner.training = trains
        try:
            with (
                _without_place_warning(),
                patches.replacing((pir_partial_program, "grad", hook.differentiate)),
                cinn.preparing(self._runner, self.graph, hook),
            ):
                self._runner.program  # noqa: B018
        except Exception as error:
            if hook.is_running:
                raise
            reason = describe(error)
        else:
            require_kernels(self._runner.program.backward_program)
            read = _keep_elements(self._runner.program)
            self._saved = _describe_saved(self._runner.program, read) if trains else {}
            self._leaves.unshare(self._runner.program.backward_program)
            _host_memory.run_blocks_in_order(self._runner.program.forward_program)
            _host_memory.run_blocks_in_order(self._runner.program.backward_program)
            self._read_again = [name in hook.read_again for name in names]
            if not (lost := trains and self._without_gradient()):
                return
            reason = f"Paddle's graph gives '{lost}' no gradient"
        raise UntraceableError(reason)

    def run(self, inputs: list[Any], captured: list[Any]) -> list[Any]:
        given = [*self._runner._prepare_inputs(inputs), *captured]
        read_again = list(itertools.compress((*inputs, *captured), self._read_again))
        gradients = self._leaves.admit(given, len(captured) if self._is_partitioned else 0)
        self._runner._params = given[len(inputs) :]
        for tensor, kind in zip(self._runner._params, self._gradient_types, strict=False):
            # The backward pass needs the type, but setting it empties the gradient.
            if kind is not None and tensor._grad_ivar() is None:
                tensor._set_grad_type(kind)
        # This entry runs the ops in program order on the caller's thread, as eager mode does. So
        # random ops draw in the same order.
        results = list(self._runner.sot_call(given[: len(inputs)]))
        results = [x.detach() if i in self._leafless else x for i, x in enumerate(results)]
        self._runner._params = []  # the gates hold this call's leaves
        lease = self.scopes.lease_latest()
        visible = (*inputs, *captured, *results)
        for tensor in itertools.compress(visible, self._overwritten):
            tensor._bump_inplace_version()  # an earlier call's gradient may need the old values
        saved = {what: visible[index] for index, what in self._saved.items()}
        backward.watch(results, self._used_inside, saved, read_again, lease, gradients)
        return results

    @property
    def results(self) -> list[_pir.Value]:
        return list(self._runner._outputs.var_list)

    def _follow_gradients(self, options: Options) -> None:
        reached = results_reached(self.graph, self.results)
        self._reached = [reached[_pir.key(x)] for x in (*self.inputs, *self.captured_values)]
        self._leaves = LeafGradients(self._reached, options.gather and options.gather.from_all)
        self._used_inside = {
            index for index, x in enumerate(self.results) if reached[_pir.key(x)].bit_count() > 1
        }
        self._leafless = {
            index
            for index, x in enumerate(self.results)
            if not x.stop_gradient and not any(behind >> index & 1 for behind in self._reached)
        }

    def _without_gradient(self) -> str | None:
        """A weight that should get one."""
        reached = self._reached[len(self.inputs) :]
        facts = zip(self.captured_values, self._gradient_types, reached, strict=True)
        return next((str(x.name) for x, kind, results in facts if results and kind is None), None)

    def _note_gradient_types(self, _: Sequence[Any], program: Any) -> None:
        kinds = core.VarDesc.VarType
        self._gradient_types = [
            None
            if paddle.pir.is_fake_value(value)
            else (kinds.SELECTED_ROWS if value.is_selected_row_type() else kinds.DENSE_TENSOR)
            for value in program.param_grad_values
        ]


def _keep_elements(traced: Any) -> set[str]:
    """Paddle frees a tensor if it thinks that the backward pass needs only the shape.

    It would do so to a result, and it overlooks the ops inside a branch. Returns the names of
    the tensors whose elements the pass reads.
    """
    names, block = traced.program_name_attr, traced.backward_program.global_block()
    inside = {_pir.key(x) for op in block.ops for x in _pir.captured(op)}
    read = {
        name
        for name, x in block.kwargs().items()
        if _pir.key(x) in inside or not (x.use_empty() or name in names["no_need_buffers"])
    }
    needed = {*names["fo"], *read}
    names["no_need_buffers"] = [x for x in names["no_need_buffers"] if x not in needed]
    return read


def _describe_saved(traced: Any, read: set[str]) -> dict[int, str]:
    """By position among the inputs, captures and results."""
    inputs, captures, results = (traced.program_name_attr[kind] for kind in ("fx", "fp", "fo"))
    described = [
        *((name, f"tensor argument {index}") for index, name in enumerate(inputs)),
        *((name, f"'{name}'") for name in captures),
        *((name, f"result {index}") for index, name in enumerate(results)),
    ]
    return {index: what for index, (name, what) in enumerate(described) if name in read}


def require_pir() -> None:
    if not paddle.base.framework.use_pir_api():
        raise RuntimeError("paddle_ext.to_static needs PIR, but FLAGS_enable_pir_api is off")


def run_forward_passes(
    traced: Any, runner: Any, options: Options, reports: Reports, target: Any = None
) -> None:
    """On the trace itself, from which Paddle derives what it trains, infers and saves."""
    program = traced.main_program
    target = target or pipeline.Target(program, runner._outputs.var_list)
    pipeline.run("forward", target, options, reports)
    if reports.fuse and options.fuse.norms:
        reports.fuse_norms = fusions.only_norms(reports.fuse)
    replace_results(traced, runner, lambda each: _pir.current(program, each))
    copy_detached(program)


def replace_results(traced: Any, runner: Any, new: Callable[[_pir.Value], _pir.Value]) -> None:
    traced.outputs = paddle.utils.map_structure(
        lambda each: new(each) if isinstance(each, paddle.pir.Value) else each, traced.outputs
    )
    runner._outputs = type(runner._outputs)(traced.outputs)


def describe(error: BaseException) -> str:
    """Its first line, and the last line of the user's code that it came through."""
    if isinstance(error, UntraceableError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if lines and lines[0] in ("In user code:", "In transformed code:"):  # and then a whole stack
        lines = [line for line in lines if re.match(r"\w+Error: ", line)][-1:] or lines
    text = ": ".join([type(error).__name__, *lines[:1]])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if origin := origin_info.global_origin_info_map.get((frame.filename, frame.lineno)):
            return f"{text} (at {origin.location.filepath}:{origin.location.lineno})"
    return text


def _trace(function: Callable[..., Any], specs: list[Any], options: Options) -> tuple[Any, Any]:
    reasons = []

    def flat(inputs: list[Any]) -> Any:
        program = paddle.static.default_main_program()
        try:
            strict.require_fresh_views(program, results := function(inputs))
            return results
        except BaseException as error:
            reasons.append(describe(error))
            # Paddle would hand these values to the next program that gets the same address.
            parameter_recorder._global_parameter_recorder.pop(program)
            parameter_recorder._global_inplace_map.pop(program)
            raise

    paddle.jit.not_to_static(flat)
    key = stock.CacheKey(FunctionSpec(flat), [specs], {}, None, **options.stock)
    try:
        with _without_place_warning():
            built: tuple[Any, Any] = stock.ProgramCache()._build_once(key)
    except Exception as error:
        reasons.append(describe(error))
    else:
        return built
    # Outside the handler: the error's frames hold values that crash Python once they are printed.
    raise UntraceableError(reasons[0])


@contextlib.contextmanager
def _without_place_warning() -> Iterator[None]:
    """Paddle's own code causes it, in `full_like` for one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tensor do not have 'place'")
        yield


def _in_written_order() -> contextlib.AbstractContextManager[None]:
    """Paddle's own order of gradients depends on ops that only some ranks have, such as padding."""
    builder, block = (
        paddle.autograd.ir_backward,
        paddle.static.default_main_program().global_block(),
    )
    stock_sort = builder.inverse_sort_op
    positions = {op.id(): position for position, op in enumerate(block.ops)}

    def sort(ops: list[Any]) -> Any:
        if not all(op.id() in positions for op in ops):
            return stock_sort(ops)
        return sorted(set(ops), key=lambda op: -positions[op.id()])

    return patches.replacing((builder, "inverse_sort_op", sort))


@dataclass
class _AfterBackward:
    """A `PartialProgramLayerHook`. Paddle calls it on a copy of the trace."""

    options: Options
    reports: Reports
    leaves: LeafGradients
    captured: list[Any]
    gradients: list[Any] = field(default_factory=list)  # Paddle reads this list after the hook
    read_again: set[str] = field(default_factory=set)
    is_running: bool = False

    def differentiate(self, **arguments: Any) -> list[Any]:
        in_order = _in_written_order() if self.options.partition else contextlib.nullcontext()
        with in_order:
            self.gradients = paddle.autograd.ir_backward.grad(**arguments)
        return self.gradients

    def before_append_backward(self, program: _pir.Program, outputs: Any) -> tuple[Any, Any]:
        return program, outputs

    def after_append_backward(
        self,
        program: _pir.Program,
        inputs: list[_pir.Value],
        outputs: list[_pir.Value],
        output_gradients: list[_pir.Value],
        forward_end: int,
        backward_start: int,
    ) -> tuple[Any, int, Any]:
        seeds = backward_start - forward_end
        unused.mask_zeros(program.global_block().ops[backward_start:], output_gradients)
        target = pipeline.Target(program, outputs, inputs, self.captured, trains=True)
        target.forward_end, target.result_gradients = forward_end, output_gradients
        target.gradients = self.gradients
        forward_end = self._run_passes(target)
        if ops := program.global_block().ops[forward_end + seeds :]:
            self.leaves.insert(self.gradients, ops)
        return program, forward_end, outputs

    def _run_passes(self, target: pipeline.Target) -> int:
        self.is_running = True
        with warnings.catch_warnings() if self.reports.part else contextlib.nullcontext():
            if self.reports.part:  # most parts are no transformer layer
                warnings.filterwarnings("ignore", "recompute found no transformer layer")
            pipeline.run("backward", target, self.options, self.reports)
        self.is_running, self.read_again = False, target.read_again
        return target.forward_end

    def after_infer(self, program: Any) -> Any:
        return program
