"""What sets one optimizer apart from another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

Check = Callable[[str, Any], float]  # takes a name and a value, and returns the value or raises


@dataclass(frozen=True)
class Rule(ABC):
    """An update rule. A subclass's fields are its arguments, and each group has a copy of it.

    The state is named as in the update op and in Paddle's optimizer of the same kind, so that the
    two exchange a `state_dict`.
    """

    name: ClassVar[str]
    # The fields that a script may change between steps, and that a checkpoint keeps.
    hyperparameters: ClassVar[Mapping[str, Check]]
    # Those that a parameter group may set for itself, each with the keys that it may use.
    group_keys: ClassVar[Mapping[str, Sequence[str]]]
    # The one that is the weight decay. It is 0 for a parameter that is excluded from decay.
    decay: ClassVar[str]
    # The state with one number for each parameter, and the field that it starts from.
    powers: ClassVar[Mapping[str, str]]
    # The update op's inputs that stay on the CPU.
    host_inputs: ClassVar[Collection[str]]

    def __post_init__(self) -> None:
        for name, check in self.hyperparameters.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))

    @property
    @abstractmethod
    def moments(self) -> Sequence[str]:
        """The state with one number for each element. It starts from zero, and is sharded."""

    @abstractmethod
    def create_state(self, rules: Sequence[Any], **inputs: Any) -> dict[str, Any]:
        """Calls the init op. `rules` has each trained parameter's own copy of this rule."""

    @abstractmethod
    def update_op(self, rules: Sequence[Any], *, on_part: bool) -> Callable[..., Any]:
        """The op for a whole model or for a part of one, with this rule's attributes bound."""

    @property
    def key(self) -> str:
        """Of our own entry in a state dict."""
        return f"distributed_fused_{self.name.lower()}"


def short_name(hyperparameter: str) -> str:
    """As errors and checkpoints call it: every kind of weight decay is "decay"."""
    return hyperparameter.rpartition("_")[2]
