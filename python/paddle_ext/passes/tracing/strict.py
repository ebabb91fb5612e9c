"""Makes Paddle's translation raise where it would quietly change what a function means.

It drops `.numpy()` and `register_hook`, takes `add_` for `add`, and keeps `.item()` and `float()`
as tensors, through which gradients then flow.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.jit import dy2static
from paddle.jit.dy2static import program_translator as stock
from paddle.jit.dy2static.transformers.ifelse_transformer import IfElseTransformer
from paddle.utils import inplace_utils

from paddle_ext import _patches

# Paddle's own cache of translated source must neither serve ours nor get them.
_syntax_trees: dict[str, Any] = {}


@contextlib.contextmanager
def translating() -> Iterator[None]:
    value = paddle.pir.Value
    stock_item, stock_cast = value.item, dy2static.AsDtype

    def item(self: Any, *index: int) -> Any:
        if not sys._getframe(1).f_globals["__name__"].startswith("paddle."):
            _require_whole_number(self, "item()")
        return stock_item(self, *index)

    def cast(number: Any, kind: str) -> Any:
        if isinstance(number, value) and kind != "bool":
            _require_whole_number(number, f"{kind}()")
        return stock_cast(number, kind)

    for function in (item, cast):
        paddle.jit.not_to_static(function)
    changes = [
        (stock._FUNCTION_CACHE, "_code_to_ast_caches", _syntax_trees),
        (IfElseTransformer, "visit_Call", IfElseTransformer.generic_visit),
        (dy2static, "AsDtype", cast),
        (inplace_utils, "check_view_value", _refusal("an in-place method such as add_()")),
        (value, "item", item),
        (value, "numpy", _refusal("numpy()")),
        (value, "register_hook", _refusal("register_hook()")),
    ]
    with _patches.replacing(*changes):
        yield


def _require_whole_number(value: Any, call: str) -> None:
    if "FLOAT" in value.dtype.name:
        _refusal(call)()


def _refusal(call: str) -> Any:
    def refuse(*_: Any) -> None:
        raise NotImplementedError(f"{call} needs the tensor of eager mode")

    paddle.jit.not_to_static(refuse)
    return refuse
