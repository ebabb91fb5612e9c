"""Overlaps the all-reduce with the backward pass, in a way that a program cannot see.

When a gradient looks final, a copy of it is averaged in the background. The step uses that mean
only if, on every rank, the copy is what the step itself would have sent. So a wrong guess costs
time, and never changes a result.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from paddle_ext import _arrivals, _devices, _native

from ..arguments.groups import has_main_grad
from ..buffers.config import StateConfig
from .memory import Memory, places_of
from .stream import Leg, Stream

LEAST_BYTES = 4 << 20  # of all gradients. Fewer are not worth the extra messages.


class _Guess(IntEnum):
    """The worst of any rank decides."""

    NONE = 0
    RIGHT = 1
    WRONG = 2
    WRONG_AND_SENT = 3


def can_pay(config: StateConfig, handles: Mapping[str, Any]) -> bool:
    """What does not depend on the route. All replicas give the same answer."""
    settings, ranks = config.settings, config.ranks
    buffers = (handles.get(f"{group}_fused_grad") for group in ("fp32", "fp16"))
    return (
        settings.overlap_allreduce
        and ranks.size > 1
        and not ranks.hierarchical
        and _devices.gpu_of(handles["step"].place) is None
        and sum(Memory.of(flat).nbytes for flat in buffers if flat is not None) >= LEAST_BYTES
    )


def crosses_network(config: StateConfig) -> bool:
    """Through shared memory, a reduction is work for the cores that run the backward pass."""
    route, _ = _native.explain_route(
        None, config.ranks.ring_ids[0], "all_reduce", "float32", 1, "mean"
    )
    return route in ("paddle", "hierarchical")


class Overlap:
    takes_gradients = False

    def __init__(self, config: StateConfig, handles: Mapping[str, Any]) -> None:
        """Collective over the replicas."""
        self._params = [param.handle for param in config.trained]
        self._accumulates = config.settings.gradient_accumulation_steps > 1
        buffer = "acc_fused_grad" if self._accumulates else "fused_grad"
        self._homes = [
            Memory.of(handles[f"{place.group}_{buffer}"]).part(place.begin, place.size)
            for place in places_of(config, handles)
        ]
        legs = [[Leg(0, home.size, home.dtype)] for home in self._homes]
        self._stream = Stream(config.ranks, legs, is_threaded=True)
        weakref.finalize(self, self._stream.cancel)

        # A gradient looks final when it has arrived as often as it did before the last step.
        self._expected = [1] * len(legs)
        self._is_trusted = [True] * len(legs)  # whether the last guess was right on all ranks
        self._digests: dict[int, bytes] = {}
        self._sent: dict[int, Memory] = {}
        self.await_call(reduces=False)
        for index, param in enumerate(self._params):
            _arrivals.listen(param, self, index)

    def await_call(self, *, reduces: bool) -> None:
        """After each call of the step. `reduces` says whether the next will end an accumulation."""
        self._is_guessing = reduces
        self._arrived = [0] * len(self._params)
        self._from_trace: set[int] = set()

    def notice(self, index: int) -> None:
        if index in self._from_trace:  # autograd visits the leaf too, with nothing to add
            self._from_trace.remove(index)
        else:
            self._count(index)

    def notice_from_trace(self, index: int, gradient: Any) -> None:
        self._from_trace.add(index)
        self._count(index)

    def reduce(self) -> None:
        """Collective. Replaces the gradients in the flat buffers with their means."""
        stream = self._stream
        guesses = stream.largest([self._judge(index) for index in range(len(self._homes))])
        sent, self._sent, self._digests = self._sent, {}, {}
        for index, guess in enumerate(guesses):
            if guess != _Guess.NONE:
                self._is_trusted[index] = guess == _Guess.RIGHT
            self._expected[index] = self._arrived[index] or self._expected[index]
            if guess == _Guess.WRONG_AND_SENT and sent.pop(index, None) is None:
                stream.offer(index, None)  # to match the peer's useless copy
            if index not in sent:
                stream.offer(index, self._homes[index])
        stream.close()
        stream.finish(is_even=True)
        for index, mean in sent.items():
            self._homes[index].assign(mean)

    def _count(self, index: int) -> None:
        self._arrived[index] += 1
        if not self._is_guessing or self._arrived[index] != self._expected[index]:
            return
        if index in self._digests or (copy := self._copy(index)) is None:
            return
        self._digests[index] = copy.digest()
        if self._is_trusted[index]:
            self._sent[index] = copy
            self._stream.offer(index, copy)

    def _copy(self, index: int) -> Memory | None:
        """What the step would send if it came now."""
        param, home = self._params[index], self._homes[index]
        grad = param.main_grad if has_main_grad(param) else param._grad_ivar()
        if grad is None or not (grad.is_dense() and grad._is_initialized()):
            return None
        own = Memory.of(grad if grad.is_contiguous() else grad.detach().contiguous())
        if own.size != home.size or own.dtype not in ("float32", "float16", "bfloat16"):
            return None  # the step says what is wrong
        copy = home.like_on_host()
        copy.assign(home if self._accumulates else own)
        if self._accumulates:
            copy.add(own)
        return copy

    def _judge(self, index: int) -> _Guess:
        if index not in self._digests:
            return _Guess.NONE
        if self._digests[index] == self._homes[index].digest():
            return _Guess.RIGHT
        return _Guess.WRONG_AND_SENT if index in self._sent else _Guess.WRONG
