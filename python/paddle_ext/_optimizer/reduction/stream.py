"""Averages gradients over the ranks as they become ready, in any order.

Each rank offers gradients. The n-th offers of a parameter on all ranks are averaged together, and a
rank that has closed its stream counts as offering zeros. The ranks tell each other what they have,
and reduce what all of them have. So timing decides what shares a bucket, but never a sum.

On the CPU a thread does that, over a group that nothing else uses. So an offer cannot meet another
collective, and the backward pass never depends on a peer's. On GPUs, two communicators that run at
once can deadlock, so the caller does the work itself, in the optimizer's group.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _native
from paddle_ext._host import Array

from ..distributed.ranks import Ranks
from .memory import WIDTHS, Memory

BUCKET_BYTES = 1 << 20  # what is worth a message between the ranks
STAGING_BYTES = 4 << 20  # the most that one collective reduces
WINDOW_BYTES = 8 << 20  # of offers, beyond which `make_room` waits
_GPU_FACTOR = 16  # each bucket makes the host wait for the device
_PATIENCE_SECONDS = 1.0
_NO_LIMIT = np.iinfo(np.int32).max

_next_group_id = 1 << 29  # above Paddle's ids, and below those of subgroups


class Leg(NamedTuple):
    """Some elements of a parameter, and who gets their mean."""

    begin: int
    size: int
    dtype: str  # in which they travel
    owner: int | None = None  # by default all ranks, and the mean replaces the offer
    total: Memory | None = None  # on the owner, what the mean is added to


class _Item(NamedTuple):
    size: int
    source: Memory | None  # None stands for zeros
    total: Memory | None


class Stream:
    def __init__(self, ranks: Ranks, legs: Sequence[Sequence[Leg]], *, is_threaded: bool) -> None:
        """Collective. `legs` has a list for each parameter. Buffers go to the current device."""
        self._ranks, self._legs, self._is_threaded = ranks, legs, is_threaded
        self._group = background_group(ranks) if is_threaded else ranks.ring_ids[0]
        factor = 1 if is_threaded else _GPU_FACTOR
        self._bucket, self._window = BUCKET_BYTES * factor, WINDOW_BYTES
        self._staging = Memory.of(paddle.empty([STAGING_BYTES * factor // 4], "float32"))
        self._votes = Memory.of(paddle.empty([3 * len(legs) + 1], "int32"))
        self._flags = Memory.of(paddle.empty([len(legs) + 1], "int32"))

        self._changed = threading.Condition()  # guards the rest
        self._offers: list[deque[Memory | None]] = [deque() for _ in legs]
        self._held = 0  # bytes that are offered, and not yet reduced
        self._fresh = 0  # those among them that the peers have not heard of
        self._is_closed = self._is_awaited = self._is_moving = self._was_uneven = False
        self._reduced: set[int] = set()
        self._thread: threading.Thread | None = None
        self._failure: str | None = None

    def offer(self, index: int, values: Memory | None) -> None:
        """They must stay as they are until `finish`. None stands for zeros."""
        with self._changed:
            if self._failure is not None:
                return
            size = values.nbytes if values else 0
            self._offers[index].append(values)
            self._held, self._fresh = self._held + size, self._fresh + size
            if self._fresh < self._bucket:
                return
            if self._is_threaded:
                self._wake()
                return
        self._exchange()

    def make_room(self) -> None:
        """Waits until few offers are held. It gives up on peers that have nothing to match them."""
        with self._changed:
            while self._thread and self._held > self._window and self._failure is None:
                if not (self._changed.wait(_PATIENCE_SECONDS) or self._is_moving):
                    self._window = 2 * self._held

    def close(self) -> None:
        """This rank offers nothing more until it has called `finish`."""
        with self._changed:
            self._is_closed = True
            if self._is_threaded:
                self._wake()
        while not self._is_threaded and not self._exchange():
            pass

    def largest(self, flags: Sequence[int]) -> list[int]:
        """Collective in the optimizer's own group, so it finds a rank that is doing something else.

        It takes two numbers, or one for each parameter, and returns the largest over the ranks.
        """
        try:
            return list(_largest(self._ranks.ring_ids[0], self._flags, np.array(flags)).tolist())
        except BaseException:
            self.cancel()
            raise

    def finish(self, *, is_even: bool = False) -> set[int]:
        """After `close` and `largest`, waits for all means. Returns who was offered on any rank.

        With `is_even`, all ranks must have offered each parameter equally often.
        """
        if thread := self._thread:
            with self._changed:
                self._is_awaited = True
                self._set_timeout(None)
            try:
                thread.join()
            except BaseException:
                self.cancel()
                raise
        if is_even and self._was_uneven:
            self._failure = self._failure or "a backward pass was interrupted"
        if self._failure is not None:
            raise RuntimeError(f"the gradients could not be reduced: {self._failure}")
        if not self._was_uneven:  # or each step would wait for the same offers in vain
            self._window = WINDOW_BYTES
        reduced, self._reduced, self._thread = self._reduced, set(), None
        self._is_closed = self._is_awaited = self._was_uneven = False
        return reduced

    def cancel(self) -> None:
        """Ends the thread. If one was running, the stream is of no more use."""
        thread = self._thread
        if thread is None or not thread.is_alive():
            return
        with self._changed:
            self._set_timeout(0)
            self._failure = self._failure or "an earlier step was cut short"
            self._changed.notify_all()
        if thread is not threading.current_thread():  # where the garbage collector may call this
            thread.join()

    def _wake(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="gradients", daemon=True)
            self._thread.start()
        self._changed.notify_all()

    def _set_timeout(self, seconds: float | None) -> None:
        if self._is_threaded and self._failure is None:
            _native.set_background_timeout(self._group, seconds)

    def _serve(self) -> None:
        try:
            while self._await_offers() and not self._exchange():
                pass
        except Exception as error:  # which `finish` raises
            with self._changed:
                self._failure = self._failure or str(error)
                self._changed.notify_all()

    def _await_offers(self) -> bool:
        with self._changed:
            while not (self._failure or self._is_closed or self._fresh >= self._bucket):
                # What the peers lacked last time, they may have by now.
                is_behind = self._held >= self._bucket
                if not self._changed.wait(0.005 if is_behind else None):
                    break
            return self._failure is None

    def _exchange(self) -> bool:
        """Reduces what all ranks have. Returns whether that was the end on all of them."""
        with self._changed:
            own = np.array([len(offers) for offers in self._offers])
            limits = np.full_like(own, _NO_LIMIT) if self._is_closed else own
            votes = np.concatenate([own, -own, -limits, [not self._is_closed]])
            self._fresh = 0
            # Until the step, a peer owes this rank nothing.
            self._set_timeout(None if self._is_awaited else math.inf)
        votes = _largest(self._group, self._votes, votes)
        most, least, allowed = votes[:-1].reshape(3, -1) * [[1], [-1], [-1]]
        counts = np.minimum(most, allowed)
        with self._changed:
            self._set_timeout(None)
            self._is_moving = True
        for turn in range(counts.max()):
            self._reduce(np.flatnonzero(counts > turn).tolist())
        with self._changed:
            self._is_moving = False
            self._was_uneven |= bool((counts > least).any())
        return not votes[-1]

    def _reduce(self, indices: Sequence[int]) -> None:
        """The first offer of each."""
        with self._changed:
            offers = [self._offers[i].popleft() if self._offers[i] else None for i in indices]
        routes: dict[tuple[str, int | None], list[_Item]] = defaultdict(list)
        for index, offer in zip(indices, offers, strict=True):
            for leg in self._legs[index]:
                source = offer and offer.part(leg.begin, leg.size)
                routes[leg.dtype, leg.owner].append(_Item(leg.size, source, leg.total))
        for (dtype, owner), items in routes.items():
            for bucket in _buckets(items, self._staging.nbytes // WIDTHS[dtype]):
                self._reduce_bucket(bucket, dtype, owner)
        with self._changed:
            self._reduced.update(indices)
            self._held -= sum(offer.nbytes for offer in offers if offer)
            self._changed.notify_all()

    def _reduce_bucket(self, items: Sequence[_Item], dtype: str, owner: int | None) -> None:
        staging, parts, filled = replace(self._staging, dtype=dtype), [], 0
        for size, source, _ in items:
            parts.append(part := staging.part(filled, size))
            part.assign(source) if source else part.zero()
            filled += size
        _native.reduce(staging.gpu, self._group, staging.part(0, filled).span, "mean", owner)
        for (_, source, total), mean in zip(items, parts, strict=True):
            if total:
                total.add(mean)
            elif source and owner is None:
                source.assign(mean)


def _buckets(items: Sequence[_Item], capacity: int) -> Iterator[list[_Item]]:
    """All but the last are full."""
    bucket: list[_Item] = []
    room = capacity
    for item in items:
        done = 0
        while done < item.size:
            size = min(room, item.size - done)
            source, total = (each and each.part(done, size) for each in item[1:])
            bucket.append(_Item(size, source, total))
            done, room = done + size, room - size
            if not room:
                yield bucket
                bucket, room = [], capacity
    if bucket:
        yield bucket


def _largest(group: int, buffer: Memory, values: Any) -> Array:
    numbers, buffer = np.array(values, np.int32), buffer.part(0, len(values))
    _native.upload(buffer.gpu, buffer.address, numbers.ctypes.data, numbers.nbytes)
    _native.reduce(buffer.gpu, group, buffer.span, "max", None)
    _native.finish_collectives(buffer.gpu)
    _native.download(buffer.gpu, numbers.ctypes.data, buffer.address, numbers.nbytes)
    return numbers


def background_group(ranks: Ranks) -> int:
    """Collective. Its id is new to every member."""
    global _next_group_id
    group_id = int(max(ranks.gather(_next_group_id)))
    _next_group_id = group_id + 1
    _native.define_background_group(group_id, ranks.ring_ids[0])
    return group_id
