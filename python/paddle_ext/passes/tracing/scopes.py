"""Keeps track of which call's activations each of a runner's scopes holds."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Lease:
    """One call's use of a scope. It lives as long as that call's node in the autograd graph."""

    scope: Any
    is_over: bool = False
    has_run: bool = False  # whether a backward pass has gone through the call

    def is_spent(self) -> bool:
        """Whether the call has lost its activations."""
        return self.is_over or bool(self.scope._can_reused)


class Scopes:
    """Where a runner keeps each call's activations. A backward pass frees one for a later call."""

    def __init__(self, runner: Any) -> None:
        self._cache, self._find = runner._scope_cache, runner._get_scope
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._latest: Any = None
        runner._get_scope = self._take

    def count_waiting(self) -> int:
        """The calls whose backward pass is yet to come. Each has executors of its own."""
        return sum(not scope._can_reused for scopes in self._cache.values() for scope in scopes)

    def lease_latest(self) -> Lease:
        self._leases.add(lease := Lease(self._latest))
        return lease

    def _take(self, *args: Any, **options: Any) -> Any:
        for lease in [each for each in self._leases if each.is_spent()]:
            self._leases.remove(lease)
            lease.is_over = True
            # `paddle.grad` has freed it with a copy of the node. A node that has not run frees it
            # again when it dies, so no other call may have it until then.
            if not lease.has_run:
                lease.scope._can_reused = False
        self._latest = self._find(*args, **options)
        return self._latest
