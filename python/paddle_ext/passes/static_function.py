"""`paddle.jit.to_static`, with our passes run on every program that it traces."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.jit.dy2static import program_translator as stock

from paddle_ext import _pir
from paddle_ext._pir.isolate import copy_detached

from . import _host_memory, norms
from .recompute import traced as recomputing

# Paddle hands its keyword arguments on to each copy of a function, and to each trace.
_OPTIONS = "paddle_ext_options"
# It differs between versions, and Paddle 3.0 refuses the later one on the CPU.
_STOCK_BACKEND = inspect.signature(paddle.jit.to_static).parameters["backend"].default


@dataclass(frozen=True)
class _Options:
    fuse_norms: bool
    recompute: recomputing.Settings | None


@dataclass
class Reports:
    """What the passes did to one traced program. None where a pass has not run."""

    fuse_norms: norms.FusionReport | None = None
    recompute: recomputing.RecomputeReport | None = None

    def __str__(self) -> str:
        done = [report for report in (self.fuse_norms, self.recompute) if report is not None]
        return "\n".join(map(str, done)) or "No pass has run."


def to_static(
    function: Any = None,
    input_spec: Any = None,
    build_strategy: Any = None,
    backend: Any = _STOCK_BACKEND,
    *,
    fuse_norms: bool = True,
    recompute: bool | str | Mapping[str, Any] = True,
    full_graph: bool = True,
    **options: Any,
) -> Any:
    """Converts a Layer or a function as `paddle.jit.to_static` does, and runs passes on it.

    `fuse_norms` applies to every traced program, and `recompute` to those that train. The result's
    `reports` (`forward.reports` for a Layer) has an entry for each trace, the latest last.

    `recompute` may also be a policy, or a dict of `passes.recompute_layers`'s arguments, in which
    `boundaries` lists sublayers.
    """
    _pir.require_paddle_3("paddle_ext.to_static")
    if unknown := sorted(options.keys() - {"property"}):
        raise TypeError(f"paddle_ext.to_static has no argument '{unknown[0]}'")
    if not full_graph and (fuse_norms or recompute):
        raise ValueError(
            "the passes need full_graph=True: with False, Paddle cuts the function into pieces "
            "that it compiles out of their reach. For code that cannot be traced whole, apply "
            "paddle_ext.to_static to the sublayers that can"
        )
    settings = recomputing.settings_of(recompute)

    def decorate(target: Any) -> Any:
        if not callable(target):
            raise TypeError(
                f"paddle_ext.to_static needs a Layer or a function, got a {type(target).__name__}"
            )
        result = paddle.jit.to_static(
            target, input_spec, build_strategy, backend, full_graph=full_graph, **options
        )
        if full_graph:
            converted = result.forward if isinstance(result, paddle.nn.Layer) else result
            converted.__class__ = _StaticFunction
            converted._kwargs[_OPTIONS] = _Options(fuse_norms, settings)
            converted._program_cache = _ProgramCache()
        return result

    return decorate if function is None else decorate(function)


class _StaticFunction(stock.ASTStaticFunction):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Paddle calls this for each instance of a decorated method, and in `deepcopy`."""
        super().__init__(*args, **kwargs)
        self._program_cache = _ProgramCache()

    @property
    def reports(self) -> list[Reports]:
        return self._program_cache.reports


class _ProgramCache(stock.ProgramCache):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.reports: list[Reports] = []

    def _build_once(self, cache_key: Any) -> tuple[Any, Any]:
        if not paddle.base.framework.use_pir_api():
            raise RuntimeError("paddle_ext.to_static needs PIR, but FLAGS_enable_pir_api is off")
        _host_memory.keep_compact()
        options, reports = cache_key.kwargs[_OPTIONS], Reports()
        with recomputing.watching(options.recompute, cache_key.class_instance) as mark_boundaries:
            traced, runner = super()._build_once(cache_key)
        mark_boundaries(traced.main_program)
        if options.fuse_norms:
            reports.fuse_norms = _fuse_norms(traced, runner)
        copy_detached(traced.main_program)
        if options.recompute:
            runner.add_hooker(_AfterBackward(options.recompute, reports))
        self.reports.append(reports)
        return traced, runner


def _fuse_norms(traced: Any, runner: Any) -> norms.FusionReport:
    """On the trace itself, from which Paddle derives what it trains, infers and saves."""
    program, keep = traced.main_program, runner._outputs.var_list
    # Not `fuse_norms`, which would raise for a function that calls `paddle.grad` itself.
    report = norms.rewrite(program, norms.find_norms(program, keep), keep)
    traced.outputs = paddle.utils.map_structure(
        lambda each: _pir.current(program, each) if isinstance(each, paddle.pir.Value) else each,
        traced.outputs,
    )
    runner._outputs = type(runner._outputs)(traced.outputs)
    return report


@dataclass
class _AfterBackward:
    """A `PartialProgramLayerHook`. Paddle calls it on a copy of the trace, at the first step."""

    settings: recomputing.Settings
    reports: Reports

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
        self.reports.recompute, forward_end = recomputing.recompute_traced(
            program, self.settings, forward_end, output_gradients
        )
        return program, forward_end, outputs

    def after_infer(self, program: Any) -> Any:
        return program
