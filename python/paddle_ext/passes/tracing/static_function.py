"""`paddle.jit.to_static`, with our passes run on every program that it traces."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import paddle
from paddle.jit.dy2static import program_translator as stock
from paddle.static import InputSpec

from paddle_ext import _pir

from .. import fusions
from ..recompute import traced as recomputing
from . import dispatch, trees
from .call import Call, is_tensor
from .export import ExportCache
from .report import OPTIONS, Options, Reports

# It differs between versions, and Paddle 3.0 refuses the later one on the CPU.
_STOCK_BACKEND = inspect.signature(paddle.jit.to_static).parameters["backend"].default


def to_static(
    function: Any = None,
    input_spec: Any = None,
    build_strategy: Any = None,
    backend: Any = _STOCK_BACKEND,
    *,
    fuse: bool = True,
    fuse_norms: bool = True,
    recompute: bool | str | Mapping[str, Any] = True,
    full_graph: bool = True,
    **options: Any,
) -> Any:
    """Converts a Layer or a function as `paddle.jit.to_static` does, and runs passes on it.

    Each call computes what it does in eager mode. What cannot be traced whole runs in eager mode,
    with its sublayers traced.

    `fuse` applies to every traced program, and `recompute` to those that train. `fuse_norms=False`
    leaves only the norms unfused. An export has no other fusion than those. The result's `reports`
    (`forward.reports` for a Layer) has an entry for each trace, the latest last.

    `recompute` may also be a policy, or a dict of `passes.recompute_layers`'s arguments, in which
    `boundaries` lists sublayers.
    """
    _pir.require_paddle_3("paddle_ext.to_static")
    if unknown := sorted(options.keys() - {"property"}):
        raise TypeError(f"paddle_ext.to_static has no argument '{unknown[0]}'")
    if not full_graph and ((fuse and fuse_norms) or recompute):
        raise ValueError(
            "the passes need full_graph=True: with False, Paddle cuts the function into pieces "
            "that it compiles out of their reach. With True, a model that cannot be traced whole "
            "still runs, and its sublayers are traced"
        )
    choice = fusions.Choice(norms=fuse and fuse_norms, others=fuse)
    settings = recomputing.settings_of(recompute)

    def decorate(target: Any) -> Any:
        if not callable(target):
            raise TypeError(
                f"paddle_ext.to_static needs a Layer or a function, got a {type(target).__name__}"
            )
        if hasattr(getattr(target, "forward", None), "whole_state_dict"):
            raise ValueError("this model is parallelized. Call to_static before parallelize")
        result = paddle.jit.to_static(
            target, input_spec, build_strategy, backend, full_graph=full_graph, **options
        )
        if full_graph:
            converted = result.forward if isinstance(result, paddle.nn.Layer) else result
            converted.__class__ = _StaticFunction
            converted._kwargs[OPTIONS] = Options(choice, settings, dict(converted._kwargs))
            converted._start()
        return result

    return decorate if function is None else decorate(function)


class _StaticFunction(stock.ASTStaticFunction):  # type: ignore[misc]
    """Calls go to our own traces. Paddle's cache serves only `jit.save` and inspection."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Paddle calls this for each instance of a decorated method, and in `deepcopy`."""
        super().__init__(*args, **kwargs)
        self._start()

    def _start(self) -> None:
        self.reports: list[Reports] = []
        self._dispatcher = dispatch.Dispatcher(self._kwargs[OPTIONS], self.reports)
        self._program_cache = ExportCache(self.reports)
        self._last_call: tuple[trees.Tree, list[Any]] | None = None
        self._inspected: Any = None

    def __getattr__(self, name: str) -> Any:
        """Makes `inspect` treat it as the method that it replaces.

        `fleet.recompute` needs a `signature` without `self`, and `paddle.Model` a `getfullargspec`
        with it. Only the former follows `__wrapped__`.
        """
        if name == "__wrapped__":
            return self.dygraph_function
        if name in ("__name__", "__code__", "__defaults__", "__kwdefaults__"):
            return getattr(self._dygraph_function, name)
        return object.__getattribute__(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if dispatch.is_inside_trace():
            return dispatch.inline(self.dygraph_function)(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def describe_call(self, args: Any, kwargs: Any) -> Call:
        specs = None
        if self._input_spec is not None:
            bound = inspect.signature(self.dygraph_function).bind(*args, **kwargs)
            bound.apply_defaults()
            specs = zip(bound.args, self._input_spec, strict=False)
        return Call(args, kwargs, specs)

    def _perform_call(self, *args: Any, **kwargs: Any) -> Any:
        function, call = self.dygraph_function, self.describe_call(args, kwargs)
        outline = [
            InputSpec(x.shape, x.dtype, stop_gradient=x.stop_gradient) if is_tensor(x) else x
            for x in call.leaves
        ]
        self._last_call, self._inspected = (call.tree, outline), None
        # Paddle's bytecode tracer, if it runs the caller, would go on to translate the passes.
        callback = paddle.base.core.set_eval_frame(None)
        try:
            return self._dispatcher(function, call, args, kwargs)
        finally:
            paddle.base.core.set_eval_frame(callback)

    def get_traced_count(self) -> int:
        return sum(not reports.not_traced for reports in self.reports)

    @property
    def concrete_program(self) -> Any:
        self._inspected = self._inspected or self.concrete_program_specify_input_spec()
        return self._inspected

    def concrete_program_specify_input_spec(
        self, input_spec: Any = None, with_hook: bool = False, is_prim_infer: bool = False
    ) -> Any:
        """Traces the model as it is now. With no `input_spec`, for the latest call's shapes."""
        self._program_cache.clear()
        if input_spec is not None or self._input_spec is not None or self._last_call is None:
            return super().concrete_program_specify_input_spec(input_spec, with_hook, is_prim_infer)
        args, kwargs = trees.rebuild(*self._last_call)
        return self.get_concrete_program(
            *args, **kwargs, with_hook=with_hook, is_prim_infer=is_prim_infer
        )[0]
