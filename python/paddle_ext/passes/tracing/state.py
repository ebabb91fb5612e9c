"""Describes the Python state that a trace has read, so that a later call can tell if it differs."""

from __future__ import annotations

import collections
import dis
import functools
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.jit.dy2static.program_translator import StaticFunction

from . import trees

MISSING = object()
# How far objects are followed into each other, and the longest container that is looked into.
_DEPTH, _LENGTH = 5, 1024
_PLAIN = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
LIBRARIES = sys.stdlib_module_names | {"paddle", "paddle_ext"}
_UNCHANGING = LIBRARIES | {"numpy"}
_WITHOUT_SETTINGS = sys.stdlib_module_names - {"argparse", "collections", "types"}


class State:
    """Equal `tokens` trace to the same program, which `tensors` then feed in the same places."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self.tokens: list[Any] = []
        self.tensors: list[Any] = []
        self.changeable: list[Any] = []  # the containers and arrays
        self.by_identity: list[Any] = []  # kept, so that no other object gets their ids
        self._seen: dict[int, tuple[int, Any]] = {}
        for value in values:
            self.add(value)

    def add(self, value: Any, depth: int = _DEPTH) -> None:
        kind, tokens = type(value), self.tokens
        if kind in _PLAIN:
            tokens.append((kind, value if value == value else "nan"))
        elif kind is collections.OrderedDict and not value:  # most of a layer's tables
            self.changeable.append(value)
            tokens.append(kind)
        elif (seen := self._seen.get(id(value))) is not None:
            tokens.append(seen[0])
        elif isinstance(value, core.eager.Tensor):
            self._seen[id(value)] = len(tokens), value
            self.tensors.append(value)
            tokens.append((tuple(value.shape), value.dtype, value.stop_gradient))
        elif isinstance(value, (int, *trees.CONSTANTS)):
            tokens.append((kind, value))
            if isinstance(value, type):
                tokens.append(constants(value))
        elif isinstance(value, np.ndarray):
            self.changeable.append(value)
            tokens.append((value.shape, value.dtype, hash(value.tobytes())))
        elif depth and (contents := self._contents(value)) is not None:
            self._seen[id(value)] = len(tokens), value
            tokens.append((kind, len(contents), constants(kind)))
            for each in contents:
                self.add(each, depth - 1)
        else:
            self.add_identity(value)
            if not isinstance(value, paddle.nn.Layer):
                tokens.append(constants(kind))

    def add_module_attributes(self, names: Collection[str]) -> None:
        """Of the modules met so far, and those that they lead to."""
        seen = set()
        for each in self.by_identity:  # it grows meanwhile
            if not isinstance(each, types.ModuleType) or each in seen:
                continue
            seen.add(each)
            if _is_the_models(each):
                for value in [vars(each)[name] for name in names if name in vars(each)]:
                    for part in _as_variable(value):
                        self.add(part)

    def add_identity(self, value: Any) -> None:
        self.by_identity.append(value)
        self.tokens.append((object, id(value)))

    def _contents(self, value: Any) -> list[Any] | None:
        """None for what counts only by its identity."""
        if isinstance(value, (dict, *_SEQUENCES)):
            if not isinstance(value, (tuple, frozenset)):
                self.changeable.append(value)
            if len(value) > _LENGTH:
                return [id(value), len(value)]
            return [*value, *value.values()] if isinstance(value, dict) else list(value)
        if isinstance(value, (paddle.nn.Layer, StaticFunction, types.ModuleType)):
            return None  # a layer's attributes count one by one, as they are read
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.BuiltinMethodType):
            is_bound = not isinstance(value.__self__, (types.ModuleType, type(None)))
            return [value.__name__, value.__self__] if is_bound else None
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, slice):
            return [value.start, value.stop, value.step]
        if isinstance(value, types.FunctionType):
            if _package(value) in LIBRARIES:
                return None
            return [value.__code__, *(value.__defaults__ or ()), *variables(value)]
        if _package(type(value)) in _WITHOUT_SETTINGS:
            return None
        slots = [getattr(value, name, MISSING) for name in _slots(type(value))]
        if not isinstance(attributes := getattr(value, "__dict__", None), dict):
            return slots or None
        self.changeable.append(attributes)
        return [*attributes, *attributes.values(), *slots] or None


def _slots(kind: type) -> list[str]:
    own = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return [
        n for table in own for n, x in table.items() if isinstance(x, types.MemberDescriptorType)
    ]


def constants(owner: Any) -> list[tuple[Any, str, Any]]:
    """The numbers, strings and flags that a model's own class or module holds."""
    own = filter(_is_the_models, owner.__mro__ if isinstance(owner, type) else [owner])
    return [(c, name, x) for c in own for name, x in vars(c).items() if type(x) in _PLAIN]


def attribute(layer: Any, name: str) -> Any:
    """As it is stored: no property runs, and no tensor becomes a value of a graph."""
    own = object.__getattribute__(layer, "__dict__")
    for place in (own, own["_parameters"], own["_sub_layers"], own["_buffers"]):
        if name in place:
            return place[name]
    return getattr(type(layer), name, MISSING)


def variables(function: Any) -> Iterator[Any]:
    """What it reads from its closure and its module. Of a function there, only which one it is."""
    yield from closure(function).values()
    for name in names(function.__code__, "LOAD_GLOBAL"):
        yield from _as_variable(function.__globals__.get(name))


def _as_variable(value: Any) -> tuple[Any, ...]:
    if isinstance(value, types.FunctionType) and value.__name__ != "<lambda>":
        return id(value), value.__code__
    return (value,)


def attribute_names(code: types.CodeType) -> dict[str, None]:
    reads = ("LOAD_ATTR", "LOAD_METHOD")
    return dict.fromkeys(name for instruction in reads for name in names(code, instruction))


def closure(function: Any) -> Mapping[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            found[name] = MISSING
    return found


@functools.lru_cache(maxsize=4096)
def names(code: types.CodeType, instruction: str) -> tuple[str, ...]:
    found = [each.argval for each in dis.get_instructions(code) if each.opname == instruction]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found += names(inner, instruction)
    return tuple(dict.fromkeys(found))


def _is_the_models(definition: Any) -> bool:
    return _package(definition) not in _UNCHANGING


def _package(definition: Any) -> str:
    """Some of Paddle's native classes name no module."""
    attribute = "__name__" if isinstance(definition, types.ModuleType) else "__module__"
    return str(getattr(definition, attribute, "paddle")).partition(".")[0]
