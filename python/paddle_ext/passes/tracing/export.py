"""The traces that `jit.save` takes, which keep Paddle's handling of arguments and attributes."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.jit.dy2static import program_translator as stock

from paddle_ext import _pir
from paddle_ext._paddle import patches

from . import buffers, control_flow, eager_tensors, program, strict
from .intercept import refuse
from .report import OPTIONS, Reports
from .snapshot import Snapshot


class ExportCache(stock.ProgramCache):  # type: ignore[misc]
    def __init__(self, reports: list[Reports]) -> None:
        super().__init__()
        self._reports = reports

    def _build_once(self, cache_key: Any) -> tuple[Any, Any]:
        program.require_pir()
        translations, model = _Translations(), cache_key.class_instance
        for layer in model.sublayers(True) if isinstance(model, paddle.nn.Layer) else ():
            for value in vars(layer).values():
                translations.before.add(value)
        # Paddle's earlier translations hold copies of a function's globals, which may be stale.
        fresh = (stock._FUNCTION_CACHE, "_converted_static_func_caches", translations)
        assignments = buffers.Assignments()
        with (
            patches.replacing(fresh, (stock._FUNCTION_CACHE, "_code_to_ast_caches", {})),
            strict.keeping_values(),
            eager_tensors.guarded(may_read=True),
            assignments.following(),
        ):
            traced, runner = super()._build_once(cache_key)
        if reasons := list(translations.before.restore_generators()):
            raise NotImplementedError(f"{reasons[0]}, and a graph would keep one draw")
        if any(isinstance(each, paddle.Tensor) for each in paddle.utils.flatten(traced.outputs)):
            refuse("returning a tensor from outside the model")  # Paddle would leave it out
        assignments.require_no_state(traced.main_program, runner._outputs.var_list)
        strict.require_fresh_views(traced.main_program, runner._outputs.var_list)
        control_flow.unshare_results(traced.main_program)
        options = cache_key.kwargs[OPTIONS].for_export()
        program.run_forward_passes(traced, runner, options, reports := Reports())
        self._reports.append(reports)
        with _pir.inserting_after(traced.main_program.global_block().back()):
            program.replace_results(traced, runner, _unshared)
        return traced, runner


def _unshared(result: _pir.Value) -> _pir.Value:
    """When a loaded model trains, Paddle may overwrite a result that another op reads."""
    return paddle.assign(result) if _pir.holds_floats(result) and not result.use_empty() else result


class _Translations(dict[Any, Any]):
    """Also notes the generators that the translated functions can reach."""

    def __init__(self) -> None:
        self.before = Snapshot()

    def __setitem__(self, function: Any, translated: Any) -> None:
        self.before.add(getattr(function, "__func__", function))
        super().__setitem__(function, translated)
