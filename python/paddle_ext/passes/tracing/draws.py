"""Finds out whether code has drawn from a generator of Python's or NumPy's."""

from __future__ import annotations

import functools
import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

REASON = "it draws random numbers from Python or NumPy"
_KINDS = (random.Random, np.random.RandomState, np.random.Generator)


class Generators:
    def __init__(self) -> None:
        self._states = {id(each): (each, _access(each)[0]()) for each in (random, np.random)}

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
