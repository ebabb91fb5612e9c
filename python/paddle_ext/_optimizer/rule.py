"""What sets one optimizer apart from another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

Check = Callable[[str, Any], float]  # takes a name and a value, and returns the value or raises
Exclusion = Callable[[Any], bool] | None  # takes a parameter, and is true to leave it undecayed

KEY_PREFIX = "distributed_fused_"
# The state with one number for each parameter, and the field of a rule that it starts from.
POWERS = {"beta1_pow": "beta1", "beta2_pow": "beta2"}


@dataclass(frozen=True)
class Rule(ABC):
    """An update rule. A subclass's fields are its arguments, and each group has a copy of it.

    The state is named as in the update op and in Paddle's optimizer of the same kind, so that the
    two exchange a `state_dict`.
    """

    beta1: float
    beta2: float
    epsilon: float

    name: ClassVar[str]
    # The fields that a script may change between steps, and that a checkpoint keeps.
    hyperparameters: ClassVar[Mapping[str, Check]]
    # Those that a parameter group may set for itself, each with the keys that it may use.
    group_keys: ClassVar[Mapping[str, Sequence[str]]]
    # The one that is the weight decay. It is 0 for a parameter that is excluded from decay.
    decay: ClassVar[str]

    def __post_init__(self) -> None:
        for name, check in self.hyperparameters.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))

    @abstractmethod
    def update_op(self, rules: Sequence[Any], **extended: Any) -> Callable[..., Any]:
        """The op, with this rule's attributes bound. `rules` has each trained parameter's copy.

        `extended` are those that `distributed_fused_lamb` lacks, if any are needed.
        """

    @property
    def moments(self) -> Sequence[str]:
        """The state with one number for each element. It starts from zero, and is sharded."""
        return ("moment1", "moment2")

    @property
    def title(self) -> str:
        """A checkpoint loads only into an optimizer with the same."""
        return self.name

    @property
    def key(self) -> str:
        """Of our own entry in a state dict."""
        return KEY_PREFIX + self.name.lower()

    @property
    def exclude(self) -> Exclusion:
        """For a rule with a way of its own to leave parameters undecayed."""
        return None

    def rate_source(self, param: Any, source: Any) -> Any:
        """An object whose `optimize_attr` multiplies the rate. `source` is what others use."""
        return source


def short_name(hyperparameter: str) -> str:
    """As errors and checkpoints call it: every kind of weight decay is "decay"."""
    return hyperparameter.rpartition("_")[2]
