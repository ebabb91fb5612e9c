"""Makes Paddle's translation raise where it would quietly change what a function means.

It drops `.numpy()` and `register_hook`, takes `add_` for `add` and a view for a copy, and keeps
`.item()` and `float()` as tensors, through which gradients then flow.
"""

from __future__ import annotations

import contextlib
import inspect
import random
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle.jit import dy2static
from paddle.jit.dy2static import program_translator as stock
from paddle.jit.dy2static.transformers.ifelse_transformer import IfElseTransformer
from paddle.utils import inplace_utils

from paddle_ext import _pir
from paddle_ext._paddle import patches
from paddle_ext._pir import facts
from paddle_ext._pir.writes import Writes, lasts, targets

from . import cinn, control_flow, eager_tensors, exits, open_sizes
from .intercept import give_up, insisting, is_called_by_model, refuse, refusing, replacing
from .snapshot import DRAWS
from .watch import is_watching

# Paddle's own cache of translated source must neither serve ours nor get them.
_syntax_trees: dict[str, Any] = {}


@contextlib.contextmanager
def translating(ints: Iterable[_pir.Value]) -> Iterator[None]:
    value = paddle.pir.Value
    stock_item, stock_cast = value.item, dy2static.AsDtype

    def item(self: Any, *index: int) -> Any:
        if is_called_by_model():
            _require_whole_number(self, "item()")
        return stock_item(self, *index)

    def cast(number: Any, kind: str) -> Any:
        if isinstance(number, value) and kind != "bool":
            _require_whole_number(number, f"{kind}()")
        return stock_cast(number, kind)

    changes = (
        (stock._FUNCTION_CACHE, "_code_to_ast_caches", _syntax_trees),
        (IfElseTransformer, "visit_Call", IfElseTransformer.generic_visit),
        (dy2static, "AsDtype", cast),
        (paddle, "seed", refusing("paddle.seed()")),
        (value, "item", item),
        (value, "numpy", refusing("numpy()")),
        (value, "register_hook", refusing("register_hook()")),
    )
    with (
        replacing(*changes),
        _every_layer(),
        eager_tensors.guarded(may_read=False),
        _gradients(),
        keeping_values(ints),
    ):
        yield


def _every_layer() -> contextlib.AbstractContextManager[None]:
    """Paddle translates only what translated code calls, and a lambda is never translated."""
    stock_call = paddle.nn.Layer.__call__

    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The translation calls the layer anew, which would repeat a subclass's own `__call__`.
        is_plain = is_watching() and type(layer).__call__ is call and is_called_by_model()
        if is_plain and (converted := dy2static.Call(layer)) is not layer:
            return converted(*args, **kwargs)
        return stock_call(layer, *args, **kwargs)

    return replacing((paddle.nn.Layer, "__call__", call))


@contextlib.contextmanager
def _gradients() -> Iterator[None]:
    stock_stop, stock_grad = paddle.pir.Value.stop_gradient, paddle.grad

    def set_stop(self: Any, stopped: bool) -> None:
        """In a graph it also holds for earlier uses, and `to_tensor` sets it on its argument."""
        if stopped and not self.stop_gradient:
            if sys._getframe(1).f_code.co_name == "_to_tensor_static":
                refuse("to_tensor() of a tensor that needs a gradient")
            if is_called_by_model() and (not self.use_empty() or lasts(self)):
                refuse("stop_gradient on a tensor that is in use")
        stock_stop.__set__(self, stopped)

    def grad(*args: Any, **kwargs: Any) -> Any:
        """A graph ignores `create_graph`."""
        gradients = stock_grad(*args, **kwargs)
        if inspect.signature(stock_grad).bind(*args, **kwargs).arguments.get("create_graph"):
            return gradients
        return [each if each is None else each.detach() for each in gradients]

    with replacing(
        (paddle.pir.Value, "stop_gradient", property(stock_stop.__get__, set_stop)),
        (paddle, "grad", grad),
        (paddle.autograd, "grad", grad),
    ):
        yield


@contextlib.contextmanager
def keeping_values(ints: Iterable[_pir.Value] = ()) -> Iterator[None]:
    """The part that an export needs too."""
    in_place = (inplace_utils, "check_view_value", refusing("an in-place method such as add_()"))
    with (
        insisting(),
        replacing(in_place),
        exits.rewriting(),
        control_flow.closing_loops(),
        _refusing_global_generators(),
        open_sizes.acting_as_ints(ints),
        cinn.keeping_gradient_ops(),
    ):
        yield


def require_fresh_views(program: _pir.Program, results: Iterable[_pir.Value]) -> None:
    """A graph's views are copies, so `x[0] = y` reaches neither what x views nor its views."""
    writes = Writes(ops := list(_pir.walk(program.global_block())))
    kept = set(map(_pir.key, results))
    for op in (op for op in ops if _pir.kind(op).startswith("set_value")):
        for target in targets(op):
            is_unclear = any(facts.is_view(by) for _, by in writes.perhaps_sharing(target))
            if is_unclear or writes.left_behind(op, target, kept):
                refuse(f"a view of a tensor that is then assigned to (at {_pir.where(op)})")


@contextlib.contextmanager
def _refusing_global_generators() -> Iterator[None]:
    """Their states would not tell, as a DataLoader's thread may draw from them meanwhile."""
    tracing = threading.get_ident()

    class Guarded(types.ModuleType):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if callable(value) and threading.get_ident() == tracing and is_called_by_model():
                give_up(f"{DRAWS}, and a graph would keep one draw")
            return value

    with contextlib.ExitStack() as stack:
        for module in (random, np.random):
            stack.callback(patches.replace, module, "__class__", type(module))
            patches.replace(module, "__class__", Guarded)
        yield


def _require_whole_number(value: Any, call: str) -> None:
    if "FLOAT" in value.dtype.name:
        refuse(call)
