"""Keeps a trace from holding one draw of a generator of Python's or NumPy's."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from paddle_ext._paddle import patches

from .state import is_called_by_model

REASON = "it draws random numbers from Python or NumPy"
_KINDS = (random.Random, np.random.RandomState, np.random.Generator)


@contextlib.contextmanager
def refusing_global_ones() -> Iterator[None]:
    """Their states would not tell, as a DataLoader's thread may draw from them meanwhile."""
    tracing = threading.get_ident()

    class Guarded(types.ModuleType):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if callable(value) and threading.get_ident() == tracing and is_called_by_model():
                raise NotImplementedError(f"{REASON}, and a graph would keep one draw")
            return value

    with contextlib.ExitStack() as stack:
        for module in (random, np.random):
            stack.callback(patches.replace, module, "__class__", type(module))
            patches.replace(module, "__class__", Guarded)
        yield


class Generators:
    """Those that the model holds."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[Any, Any]] = {}

    def note(self, objects: Iterable[Any]) -> None:
        for each in objects:
            if type(each) in _KINDS and id(each) not in self._states:
                self._states[id(each)] = each, _access(each)[0]()

    def restore(self) -> bool:
        """Whether any has moved."""
        moved = False
        for generator, old in self._states.values():
            get, put = _access(generator)
            if pickle.dumps(get()) != pickle.dumps(old):
                put(old)
                moved = True
        return moved


def _access(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """What reads its state, and what sets it."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state
