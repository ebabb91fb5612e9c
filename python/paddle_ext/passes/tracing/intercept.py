"""Puts our functions in the place of Paddle's while a model's code is traced."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import paddle

from paddle_ext._paddle import patches

from .state import LIBRARIES

_refusals: ContextVar[list[str]] = ContextVar("refusals")


def replacing(*changes: tuple[Any, str, Any]) -> AbstractContextManager[None]:
    """As `patches.replacing`, and Paddle does not translate the replacements."""
    for _, _, replacement in changes:
        if inspect.isfunction(replacement):
            paddle.jit.not_to_static(replacement)
    return patches.replacing(*changes)


def is_called_by_model() -> bool:
    """Of the function that calls this."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return module.partition(".")[0] not in LIBRARIES


@contextmanager
def insisting() -> Iterator[None]:
    """Repeats a refusal that the model has caught, to go on as eager mode would not."""
    refusals: list[str] = []
    token = _refusals.set(refusals)
    try:
        yield
    finally:
        _refusals.reset(token)
    if refusals:
        give_up(refusals[0])


def give_up(reason: str) -> NoReturn:
    _refusals.get([]).append(reason)
    raise NotImplementedError(reason)


def refuse(what: str) -> NoReturn:
    give_up(f"{what} needs eager mode")


def refusing(what: str) -> Callable[..., None]:
    return lambda *_, **__: refuse(what)
