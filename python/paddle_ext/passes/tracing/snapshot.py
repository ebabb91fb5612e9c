"""Takes back what a run does to the Python objects that outlive it."""

from __future__ import annotations

import functools
import operator
import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import state

DRAWS = "it draws random numbers from Python or NumPy"
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class Snapshot:
    def __init__(self) -> None:
        self._met = state.State()
        self._copies: dict[int, tuple[Any, Any]] = {}  # by id, each object with what it held
        self._generators: dict[int, tuple[Any, Any]] = {}
        self._owners: set[Any] = set()  # classes and modules
        self._constants: list[tuple[Any, str, Any]] = []

    def add(self, value: Any) -> None:
        """With what it leads to. For each object, the first time counts."""
        met = self._met
        met.add(value)
        for each in met.changeable:
            if id(each) not in self._copies:
                is_array = isinstance(each, np.ndarray)
                self._copies[id(each)] = each, each.copy() if is_array else _items(each)
        owners: set[Any] = {value if isinstance(value, type) else type(value)}
        for each in met.by_identity:
            if isinstance(each, types.ModuleType):
                owners.add(each)
            elif type(each) in _GENERATORS and id(each) not in self._generators:
                self._generators[id(each)] = each, _access(each)[0]()
        for owner in owners - self._owners:
            self._owners.add(owner)
            self._constants += state.constants(owner)
        met.changeable, met.by_identity = [], []

    def restore(self) -> Iterator[str]:
        """Says what it has had to put back."""
        for each, old in self._copies.values():
            if kind := (_restore_array if isinstance(each, np.ndarray) else _refill)(each, old):
                yield f"it changes {kind} that outlives the call"
        for owner, name, old in reversed(self._constants):
            if vars(owner).get(name) is not old:
                setattr(owner, name, old)
                yield f"it assigns to {owner.__name__}.{name}"
        yield from self.restore_generators()

    def restore_generators(self) -> Iterator[str]:
        for generator, old in self._generators.values():
            get, put = _access(generator)
            if pickle.dumps(get()) != pickle.dumps(old):
                put(old)
                yield DRAWS


def _restore_array(array: Any, old: Any) -> str | None:
    if array.tobytes() == old.tobytes():
        return None
    array[...] = old
    return "an array"


def _refill(container: Any, old: list[Any]) -> str | None:
    if len(new := _items(container)) == len(old) and all(map(operator.is_, new, old)):
        return None
    container.clear()
    if isinstance(container, dict):
        container.update(zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True))
        return "a dict or an object"
    (container.update if isinstance(container, set) else container.extend)(old)
    return f"a {type(container).__name__}"


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _access(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """What reads its state, and what sets it."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state
