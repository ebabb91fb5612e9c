"""Creates the parameters of a model built under `paddle.LazyGuard` with the values of eager mode.

That takes the same random draws in the same order, also those for parameters that the constructor
has dropped again. `model.parameters()` tells neither, so the initializers are noted as they come.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import paddle
from paddle.base.framework import EagerParamBase

from paddle_ext._paddle import patches

_DRAWS = "_paddle_ext_draws"  # on a parameter: what is still to be drawn for its guard
_PADDING = "_paddle_ext_padding"  # on an embedding's: its first initializer, and the row to clear


class _Draw(NamedTuple):
    param: weakref.ref[Any]
    shape: list[int]
    dtype: Any
    fill: Callable[[Any, None], object]


class _Draws(deque[_Draw]):
    def __deepcopy__(self, memo: object) -> _Draws:
        return _Draws()


_open: list[_Draws] = []  # for each guard that has been entered


def patch() -> None:
    patches.wrap(paddle.LazyGuard, "__enter__", _enter)
    patches.wrap(paddle.LazyGuard, "__exit__", _exit)
    patches.wrap(paddle.nn.initializer.Initializer, "_lazy_init", _note)
    patches.wrap(paddle.nn.Embedding, "__init__", _note_padding)


def created(tensors: Sequence[Any]) -> Iterator[Any]:
    """Yields each of them, and gives a lazy one its values only just before."""
    waiting = {id(tensor): tensor for tensor in tensors if is_lazy(tensor)}
    yield from [tensor for tensor in tensors if id(tensor) not in waiting]
    while waiting:
        param = next(iter(waiting.values()))
        if draws := getattr(param, _DRAWS, None):
            draw = draws.popleft()
            param = draw.param()
            if id(param) not in waiting or param._init_func is not draw.fill:
                if param is None or param._init_func is not None:  # or it has been drawn already
                    draw.fill(EagerParamBase(draw.shape, draw.dtype), None)
                continue
        fill, row = vars(param).pop(_PADDING, (None, None))
        is_padded = fill is param._init_func
        param.initialize()
        if is_padded:
            with paddle.no_grad():
                param[row] = 0.0
        yield waiting.pop(id(param))


def is_lazy(tensor: Any) -> bool:
    return getattr(tensor, "_init_func", None) is not None and not tensor._is_initialized()


def _enter(stock: Any, guard: Any) -> None:
    stock(guard)
    _open.append(_Draws())


def _exit(stock: Any, guard: Any, *args: Any, **options: Any) -> None:
    del _open[-1:]
    stock(guard, *args, **options)


def _note_padding(stock: Any, layer: Any, /, *args: Any, **options: Any) -> None:
    stock(layer, *args, **options)
    if layer._padding_idx is not None and is_lazy(layer.weight):
        setattr(layer.weight, _PADDING, (layer.weight._init_func, layer._padding_idx))


def _note(stock: Any, initializer: Any, param: Any, *args: Any, **options: Any) -> Any:
    result = stock(initializer, param, *args, **options)
    if _open:
        _open[0].append(_Draw(weakref.ref(param), param.shape, param.dtype, param._init_func))
        setattr(param, _DRAWS, _open[0])
    return result
