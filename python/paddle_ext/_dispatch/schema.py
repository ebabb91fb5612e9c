"""An op's signature, as generated modules state it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from paddle_ext import _native
from paddle_ext_codegen.formula.graph import Formula


@dataclass(frozen=True)
class Slot:
    name: str
    legacy_name: str
    is_list: bool = False
    optional: bool = False
    on_host: bool = False
    intermediate: bool = False
    if_wanted: bool = False
    sized_by_data: bool = False  # the kernel sets a dimension, which no graph knows
    updates: int | None = None  # the input that this output changes in place
    views: int | None = None  # the input whose memory this output is in dygraph

    def items(self, value: Any) -> Sequence[Any]:
        """The tensors in an argument or a result, which is None, a tensor or a list."""
        if value is None:
            return ()
        return value if self.is_list and isinstance(value, (list, tuple)) else (value,)

    def pack(self, items: Sequence[Any]) -> Any:
        """The inverse of `items`."""
        if not items:
            return None
        return list(items) if self.is_list else items[0]

    def map(self, function: Callable[[Any], Any], value: Any) -> Any:
        if value is None:
            return None
        return [function(item) for item in value] if self.is_list else function(value)

    def label(self, index: int) -> str:
        return f"{self.name}[{index}]" if self.is_list else self.name


@dataclass(frozen=True)
class Attribute:
    name: str
    type: str
    default: Any = None


@dataclass(frozen=True)
class Backward:
    op: Schema
    # For each of its inputs, the forward op's slot that feeds it.
    sources: tuple[tuple[Literal["Input", "Output", "OutputGrad"], int], ...]
    gradient_of: tuple[int, ...]  # for each of its outputs, the forward op's input


@dataclass(frozen=True)
class Stock:
    """The op of Paddle's old IR that an op stands for."""

    type: str
    attributes: tuple[tuple[str, str], ...]  # each one's name there, and its form if not plain


@dataclass(frozen=True)
class Schema:
    type: str
    native: _native.Op
    inputs: tuple[Slot, ...]
    attributes: tuple[Attribute, ...]
    outputs: tuple[Slot, ...]
    backward: Backward | None = None
    out_of_place: str | None = None  # the function whose in-place form this is
    sharding: str | None = None
    compute: str | None = None  # the formula, on its forward op
    amp: tuple[str, tuple[int, ...]] | None = None  # how auto_cast casts, and which inputs
    optimizer: bool = False  # it runs outside what is differentiated, and checks its own lists
    tag: str | None = None  # "pure", "random", or None if nothing is promised
    has_shapes: bool = True  # an op without a kernel may leave them to the program
    sends_gradient_by: str | None = None  # an op that autograd would have to call, and cannot
    stock: Stock | None = None

    @cached_property
    def formula(self) -> Formula | None:
        if self.compute is None:
            return None
        from paddle_ext_codegen.formula.parser import parse

        types = {"Long": "int64_t"}
        attributes = {  # a stored name may have gained an underscore
            x.name if x.name in self.compute else x.name[:-1]: types.get(x.type, x.type.lower())
            for x in self.attributes
        }
        inputs, outputs = ([slot.name for slot in side] for side in (self.inputs, self.outputs))
        return parse(self.compute, inputs, attributes, outputs)

    @property
    def updated(self) -> list[int]:
        """The inputs that it changes in place."""
        return [slot.updates for slot in self.outputs if slot.updates is not None]

    @property
    def in_place(self) -> bool:
        return bool(self.updated)

    @property
    def ordered(self) -> bool:
        """Whether it runs in program order with others like it."""
        return self.native.collective or self.tag == "random" or not self.outputs

    @property
    def pir_name(self) -> str:
        only_in_place = self.in_place and not self.out_of_place
        return f"pd_op.{self.type}{'_' * only_in_place}"

    def unsent_gradient(self) -> NotImplementedError:
        return NotImplementedError(
            f"{self.native.name}: an input needs a gradient, but the backward op gives it none, so "
            f"autograd cannot call that op; detach the input, and call {self.sends_gradient_by} "
            "yourself"
        )

    @property
    def host_inputs(self) -> set[str]:
        return {slot.name for slot in self.inputs if slot.on_host}
