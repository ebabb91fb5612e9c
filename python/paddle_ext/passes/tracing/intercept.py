"""Puts our functions in the place of Paddle's while a model's code is traced."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import paddle

from paddle_ext._paddle import patches

from .state import LIBRARIES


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


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"{what} needs eager mode")


def refusing(what: str) -> Callable[..., None]:
    return lambda *_, **__: refuse(what)
