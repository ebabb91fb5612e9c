"""What a checked spec means, with every name resolved. Code is generated from this."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from dataclasses import dataclass

from ..spec import model
from ..spec.attribute_types import AttributeType, Value, stored_name
from ..spec.cpp_expression import Expression
from ..spec.errors import Problem
from .traits import COLLECTIVE, OPTIMIZER, SIDE_EFFECT


@dataclass(frozen=True)
class Choice:
    """Where a dtype or a device may come from. Of several, the first that has one wins."""

    kind: typing.Literal["Input", "ComplexOf", "Attribute", "Constant"]
    name: str  # of the argument, or of the dtype


@dataclass(frozen=True)
class Literal:
    type: AttributeType
    value: Value


@dataclass(frozen=True)
class DtypeOf:
    input: str


# What an op gives to its kernel, its InferMeta function or the op that it invokes. A str names one
# of its arguments.
Passed = str | Literal | DtypeOf


@dataclass(frozen=True)
class Slot:
    """A tensor input or output."""

    name: str
    legacy_name: str
    is_list: bool
    optional: bool
    no_need_buffer: bool = False
    skip_transform: bool = False
    intermediate: bool = False
    on_host: bool = False
    if_wanted: bool = False  # a gradient that the kernel can leave out
    sized_by_data: bool = False  # the kernel sets one of its dimensions
    updates: int | None = None  # the input that this output changes in place
    views: int | None = None  # the input whose memory this output shares
    sized_by: int | None = None  # the input list that is as long as this output list
    size: Expression | None = None  # or else its length, in the form that list_sizes.py gives


@dataclass(frozen=True)
class Attribute:
    name: str
    type: AttributeType
    default: Value | None
    legacy_name: str = ""  # in the stock op whose name is claimed

    @property
    def stored_name(self) -> str:
        return stored_name(self.name)


@dataclass(frozen=True)
class Invocation:
    op: Op
    arguments: Mapping[str, Passed]  # for each of its parameters


@dataclass(frozen=True)
class Op:
    spec: model.Op
    name: str  # without the underscore of an op that is only in place
    inputs: tuple[Slot, ...]
    attributes: tuple[Attribute, ...]
    outputs: tuple[Slot, ...]
    traits: tuple[str, ...]
    collective: bool
    tag: str | None = None
    infer_meta_arguments: tuple[Passed, ...] = ()
    sharding: str | None = None
    amp: tuple[str, tuple[int, ...]] | None = None  # as amp.py gives it
    # An op with `invoke` has no kernel, and gets the rest of these from the op that it invokes.
    kernel: str = ""
    kernel_arguments: tuple[Passed, ...] = ()
    dtype_choices: tuple[Choice, ...] = ()
    device_choices: tuple[Choice, ...] = ()
    dtypes: tuple[str, ...] = ()
    on_cpu: bool = True
    on_gpu: bool = False
    has_shapes: bool = True  # without a kernel it needs none
    invokes: Invocation | None = None
    constants: tuple[Attribute, ...] = ()  # a backward op's attributes that its forward op lacks
    out_of_place: Op | None = None  # the op whose in-place form this is

    @property
    def in_place(self) -> bool:
        return any(slot.updates is not None for slot in self.outputs)

    @property
    def runs(self) -> bool:
        return self.on_cpu or self.on_gpu

    @property
    def results(self) -> list[Slot]:
        """The outputs that its Python function returns."""
        return [slot for slot in self.outputs if not slot.intermediate]

    @property
    def optimizer(self) -> bool:
        return OPTIMIZER in self.traits

    @property
    def effects(self) -> tuple[str, ...]:
        return tuple(trait for trait in self.traits if trait in (SIDE_EFFECT, COLLECTIVE))

    @property
    def python_name(self) -> str:
        return self.spec.python_name.value if self.spec.python_name else self.spec.name

    @property
    def dtype_sources(self) -> tuple[Choice, ...]:
        """The choices up to the first that cannot fail to give a dtype."""
        for count, choice in enumerate(self.dtype_choices, 1):
            if choice.kind == "Constant" or choice.name in self._required:
                return self.dtype_choices[:count]
        return self.dtype_choices

    @property
    def dtype_input(self) -> int | None:
        """The input whose device the kernel runs on, which is usually that of the dtype too."""
        names = [choice.name for choice in (*self.device_choices, *self.dtype_sources)]
        required = self._required
        return next((required[name] for name in (*names, *required) if name in required), None)

    @property
    def _required(self) -> dict[str, int]:
        return {slot.name: i for i, slot in enumerate(self.inputs) if not slot.optional}


@dataclass(frozen=True)
class Source:
    """The slot of the forward op that feeds an input of the backward op."""

    kind: typing.Literal["Input", "Output", "OutputGrad"]
    index: int


@dataclass(frozen=True)
class Backward:
    op: Op
    sources: tuple[Source, ...]
    gradient_of: tuple[int, ...]  # for each output, the forward input


@dataclass(frozen=True)
class Library:
    ops: tuple[Op, ...]  # backward ops first, so that each is defined before it is named
    backwards: dict[str, Backward]  # by the name of the op that each differentiates
    in_place_forms: tuple[Op, ...] = ()  # `op_`, for each `op` that has `inplace`
    warnings: tuple[Problem, ...] = ()
