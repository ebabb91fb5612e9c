"""Notes the Python state that a function reads while it runs, and takes back what it changes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import os
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any

from paddle.jit.dy2static import program_translator as stock
from paddle.nn import Layer

from paddle_ext._paddle import patches

from . import state
from .report import UntraceableError
from .snapshot import Snapshot

_STRUCTURE = ("_parameters", "_sub_layers", "_forward_pre_hooks", "_forward_post_hooks")
_current = threading.local()


def is_watching() -> bool:
    return getattr(_current, "watch", None) is not None


class Watch:
    def __init__(self, function: Any, objects: Sequence[Any]) -> None:
        """`objects` are the arguments that are neither tensors nor constants."""
        self.layers: dict[int, Any] = {}
        self.assigned: dict[tuple[int, str], Any] = {}  # by a layer's id and an attribute's name
        self._read: dict[tuple[int, str], Any] = {}
        self._methods: dict[tuple[int, str], Any] = {}
        self._shadowed: dict[tuple[int, str], Any] = {}
        self._new_layers: dict[int, Any] = {}
        self._functions: dict[Any, Any] = {}  # each with Paddle's translation of it
        self._attribute_names: dict[str, None] = {}  # that those functions read, of any object
        self._environment: dict[str, None] = {}  # the names of the variables that were read
        self._before = Snapshot()
        self._root = getattr(function, "__func__", function)
        if inspect.isfunction(self._root):
            self._attribute_names.update(state.attribute_names(self._root.__code__))
        for value in (self._root, *objects):
            self._remember(value)

    def state(self, objects: Sequence[Any]) -> state.State:
        """What was read, as it is now."""
        found = state.State((self._root, *objects))
        for (_, name), layer in self._read.items():
            found.add(state.attribute(layer, name))
        for (_, name), layer in self._methods.items():
            found.add_identity(state.attribute(layer, name))
        for function in self._functions:
            for value in state.variables(function):
                found.add(value)
        found.add_module_attributes(self._attribute_names)
        found.tokens += map(os.environ.get, self._environment)
        return found

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards all is as before, and `assigned` holds what layers' attributes were set to.

        Raises for any other change, which a trace would make only once.
        """
        try:
            with self._intercepting():
                yield
        finally:
            for (key, name), old in self._shadowed.items():
                vars(self.layers[key])[name] = old
                if old is state.MISSING:
                    del vars(self.layers[key])[name]
            changes = [*self._before.restore(), *self._other_changes()]
            self._before, self._new_layers = Snapshot(), {}
        if changes:
            raise UntraceableError(changes[0])

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        own_names, stock_set = _own_names(), Layer.__setattr__
        stock_variable = os._Environ.__getitem__

        def get(layer: Any, name: str) -> Any:
            if name not in own_names and self._meets(layer):
                self._note_read(layer, name)
            return object.__getattribute__(layer, name)

        def put(layer: Any, name: str, value: Any) -> None:
            is_property = isinstance(getattr(type(layer), name, None), property)
            if not self._meets(layer) or name in own_names or is_property:
                stock_set(layer, name, value)
                return
            own, key = object.__getattribute__(layer, "__dict__"), (id(layer), name)
            self._shadowed.setdefault(key, own.get(name, state.MISSING))
            own[name] = value
            if type(value).__name__ != "WeakMethod":  # how Paddle 3.0 translates a `forward`
                self.assigned[key] = value

        def read_variable(environment: Any, name: Any) -> Any:
            if is_watching() and environment is os.environ:
                self._environment[name] = None
            return stock_variable(environment, name)

        _current.watch = self
        try:
            with patches.replacing(
                (Layer, "__getattribute__", get),
                (Layer, "__setattr__", put),
                (os._Environ, "__getitem__", read_variable),
                # Paddle's translations hold copies of a function's globals, which may be stale.
                (stock._FUNCTION_CACHE, "_converted_static_func_caches", _Translations(self)),
            ):
                yield
        finally:
            _current.watch = None

    def _meets(self, layer: Any) -> bool:
        """False for a layer that the function itself constructs, and on other threads."""
        if not is_watching() or (key := id(layer)) in self._new_layers:
            return False
        if key not in self.layers:
            if "_sub_layers" not in object.__getattribute__(layer, "__dict__"):
                self._new_layers[key] = layer
                return False
            self.layers[key] = layer
            self._before.add(type(layer))
            for name in _STRUCTURE:
                self._note_read(layer, name)
        return True

    def _note_read(self, layer: Any, name: str) -> None:
        if (key := (id(layer), name)) in self._read or key in self.assigned or name[:2] == "__":
            return
        value = state.attribute(layer, name)
        if value is getattr(type(layer), name, None) and hasattr(value, "__get__"):
            self._methods[key] = layer  # or a property. Its own reads count too.
            return
        self._read[key] = layer
        self._remember(value)

    def _remember(self, value: Any) -> None:
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise UntraceableError("it reads an iterator that outlives the call")
        self._before.add(value)

    def _other_changes(self) -> Iterator[str]:
        if any(vars(layer).get("_parameters") for layer in self._new_layers.values()):
            yield "it creates parameters"
        for function, translated in self._functions.items():
            if translated is None:
                continue
            old = {**function.__globals__, **state.closure(function)}
            new = {**translated.__globals__, **state.closure(translated)}
            code = function.__code__
            outer = set(state.names(code, "STORE_DEREF")).intersection(code.co_freevars)
            for name in (*state.names(code, "STORE_GLOBAL"), *outer):
                if new.get(name) is not old.get(name):
                    yield f"{function.__qualname__} assigns to the outer variable '{name}'"


class _Translations:
    """Stands in for Paddle's table, which would translate a method again for each instance."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def get(self, function: Any, default: Any = None) -> Any:
        plain = _plain(function)
        if inspect.isfunction(plain) and plain not in self._watch._functions:
            self._watch._functions[plain] = None
            # Translated, the first would call itself for ever, and the second lose its `*args`.
            if plain.__name__ == "__getattribute__" or hasattr(function, "cache_info"):
                self._watch._functions[plain] = _untranslated(plain)
            self._watch._attribute_names.update(state.attribute_names(plain.__code__))
            for value in state.variables(plain):
                self._watch._remember(value)
        return self._watch._functions.get(plain) or default

    def __setitem__(self, function: Any, translated: Any) -> None:
        if (plain := _plain(function)) in self._watch._functions:
            self._watch._functions[plain] = translated


def _untranslated(function: Any) -> Any:
    """A copy, since Paddle marks what it takes for a translation."""
    parts = function.__globals__, None, function.__defaults__, function.__closure__
    copy = types.FunctionType(function.__code__, *parts)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _plain(function: Any) -> Any:
    return inspect.unwrap(getattr(function, "__func__", function))


@functools.cache
def _own_names() -> frozenset[str]:
    """What every layer keeps for Paddle's use."""
    return frozenset(vars(Layer("paddle_ext_probe"))) - {"training", "_dtype"}
