"""The numbers that a script may change between steps, and which of them a resume takes over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

RATE = "learning_rate"

# The first and the present value, by owner and kind. None means that there is no such setting.
Values = Mapping[Any, Mapping[str, Sequence[Any]]]


class Hyperparameter(NamedTuple):
    kind: str
    # None for the optimizer, or else handles. A group's is saved with each of its parameters,
    # because the groups may change.
    owners: Sequence[Any]
    value: float | tuple[Any, ...] | None
    assign: Callable[[Any], None]


class History:
    """What an optimizer's hyperparameters have been."""

    def __init__(self) -> None:
        self._first: dict[tuple[Any, str], Any] = {}
        # By the constructor or a resume, and so not by the script.
        self._given: dict[tuple[Any, str], Any] = {}
        self.rate_was_set = False  # perhaps to the value that it had

    def note_new(self, present: Iterable[Hyperparameter]) -> None:
        """Takes these values as the first ones of owners that were not seen before."""
        for kind, owners, value, _ in present:
            for owner in owners:
                self._first.setdefault((owner, kind), value)
                self._given.setdefault((owner, kind), value)

    def values(self, present: Sequence[Hyperparameter]) -> dict[Any, dict[str, list[Any]]]:
        self.note_new(present)
        values: dict[Any, dict[str, list[Any]]] = {}
        for kind, owners, value, _ in present:
            for owner in owners:
                values.setdefault(owner, {})[kind] = [self._first[owner, kind], value]
        return values

    def plan_restore(
        self,
        present: Sequence[Hyperparameter],
        saved: Values,
        *,
        in_graph: bool,
        keep_changes: bool,
    ) -> Callable[[], None]:
        """With `keep_changes`, what the script has set on this optimizer wins over `saved`."""
        self.note_new(present)
        restored = []
        for now in present:
            is_fixed = in_graph and now.kind != RATE
            if keep_changes and self._was_set(now):
                continue
            votes = set()
            for owner in now.owners:
                if pair := saved.get(owner, {}).get(now.kind):
                    first, last = (tuple(v) if isinstance(v, list) else v for v in pair)
                    is_same_run = first == self._first[owner, now.kind] and not is_fixed
                    votes.add(last if last != first or is_same_run else now.value)
            if len(votes) != 1:  # nothing was saved, or this group is a new mix of saved ones
                continue
            value = votes.pop()
            if is_fixed and value != now.value:
                raise ValueError(
                    f"the saved run changed its {now.kind} to {value}, but this static graph is "
                    f"built with {now.value}. Give the optimizer that value before minimize"
                )
            restored.append((now, value))

        def restore() -> None:
            for now, value in restored:
                if value != now.value:
                    now.assign(value)
                self._given.update({(owner, now.kind): value for owner in now.owners})
                self.rate_was_set &= now.kind != RATE

        return restore

    def _was_set(self, now: Hyperparameter) -> bool:
        if now.kind == RATE and self.rate_was_set:
            return True
        return any(now.value != self._given[owner, now.kind] for owner in now.owners)
