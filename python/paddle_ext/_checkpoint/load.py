"""Reads a checkpoint. Every rank verifies all that it needs before any rank changes anything."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_ext import _host
from paddle_ext._host import Array
from paddle_ext._optimizer import schedule
from paddle_ext._optimizer.part import Box
from paddle_ext._optimizer.shard import Piece, Shard

from . import boxes, manifest
from .entries import Entry, live_entries, match
from .tensor_file import Reader

_LARGE = 1 << 20


def load(folder: Path, shard: Shard, model: Any, scheduler: Any) -> None:
    ranks = shard.recipe.everyone
    with ExitStack() as open_files:
        plan = ranks.together(lambda: _Plan(folder, shard, model, scheduler, open_files))
        if len(set(ranks.gather(plan.identity))) > 1:
            raise ValueError(f"the ranks see different checkpoints in {folder}")
        plan.apply()


@dataclass(frozen=True)
class _Read:
    rank: int
    key: str
    first: int
    target: Array


class _Plan:
    def __init__(
        self, folder: Path, shard: Shard, model: Any, scheduler: Any, open_files: ExitStack
    ) -> None:
        self._folder, self._shard, self._open_files = folder, shard, open_files
        self._content = manifest.read(folder)
        self._files = self._content["files"]
        self.identity: str = self._files[0]["name"]
        self._readers: dict[int, Reader] = {}
        self._reads: list[_Read] = []
        self._recuts: list[tuple[int, str, boxes.Stretch, boxes.Stretch, Array]] = []
        self._assignments: list[tuple[Array, Any]] = []
        self._untrained: list[Piece] = []
        self._dropped_moments = 0
        self._holders: dict[str, list[int]] = defaultdict(list)
        for rank, file in enumerate(self._files):
            _check_size(folder / file["name"], file["size"])
            for key in file["ranges"]:
                self._holders[key].append(rank)

        live = live_entries(shard, model)
        try:
            shard.check_counters(self._content["counters"])
            for entry, index in zip(live, match(live, self._content["tensors"]), strict=True):
                self._plan_entry(entry, index)
            self._restore_scheduler = self._plan_scheduler(scheduler)
        except ValueError as error:
            raise ValueError(f"cannot load {folder}: {error}") from None
        self._for_each_read(lambda reader, read: reader.verify(read.key))
        for rank, key, *_ in self._recuts:
            self._reader(rank).verify(key)
        if self._dropped_moments:
            warnings.warn(
                f"{folder} has moments for {self._dropped_moments} tensors that this optimizer "
                "does not train, and they are not loaded. To keep them, freeze after loading",
                stacklevel=2,
            )

    def apply(self) -> None:
        self._restore_scheduler()
        self._for_each_read(
            lambda reader, read: reader.read_into(read.key, read.first, read.target)
        )
        for rank, key, saved, wanted, target in self._recuts:
            values = np.empty(saved.end - saved.begin, target.dtype)
            self._reader(rank).read_into(key, 0, values)
            boxes.copy_shared(values, saved, target, wanted)
        for target, values in self._assignments:
            target[...] = values
        for piece in self._untrained:
            self._shard.reset(piece)
        self._shard.restore_counters(self._content["counters"])

    def _for_each_read(self, action: Callable[[Reader, _Read], None]) -> None:
        """Large reads overlap on a few threads, which pays for reading everything twice."""
        jobs = [(self._reader(read.rank), read) for read in self._reads]
        with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
            large = [pool.submit(action, *job) for job in jobs if job[1].target.nbytes >= _LARGE]
            for future in large:
                future.result()
        for job in jobs:
            if job[1].target.nbytes < _LARGE:
                action(*job)

    def _plan_scheduler(self, scheduler: Any) -> Callable[[], None]:
        if scheduler is not None:
            kind, *state = self._content["scheduler"] or [schedule.kind(None)]
            if kind == schedule.kind(scheduler):
                return schedule.plan_restore(scheduler, *state)
            warnings.warn(
                f"{self._folder} was saved with a {kind}, so the {schedule.kind(scheduler)} is "
                "left as it is",
                stacklevel=2,
            )
        return lambda: None

    def _plan_entry(self, entry: Entry, index: int) -> None:
        weight = _host.view(entry.handle)
        if not weight.flags.c_contiguous:
            weight, strided = np.empty(weight.shape, weight.dtype), weight
            self._assignments.append((strided, weight))
        beta_pows = self._content["tensors"][index]["beta_pows"]
        holders = self._holders[f"weight/{index}"]
        if beta_pows is None and not any(self._box(rank, index) for rank in holders):
            # Each has all of it, and a buffer may differ between them.
            rank = self._shard.recipe.ranks.rank
            own = self._same_ranks() and rank in holders and not self._shard.recipe.part
            holders = [rank] if own else holders[:1]
        self._assemble("weight", index, entry, holders, 0, weight.reshape(-1))

        if (piece := entry.piece) is None:
            self._dropped_moments += beta_pows is not None
            return
        if beta_pows is None:
            self._untrained.append(piece)
            return
        self._assignments += zip((piece.beta1_pow, piece.beta2_pow), beta_pows, strict=True)
        for kind, target in piece.sharded().items():
            holders = self._holders[f"{kind}/{index}"]
            self._assemble(kind, index, entry, holders, piece.begin, target)
        if self._content["counters"]["accumulated_steps"]:
            self._plan_accumulated(piece, f"accumulated/{index}")

    def _plan_accumulated(self, piece: Piece, key: str) -> None:
        assert piece.accumulated is not None
        assert piece.accumulated_any is not None
        rank = self._shard.recipe.everyone.rank
        saved = rank in self._holders[key]
        self._assignments.append((piece.accumulated_any, saved))
        if not saved:
            self._assignments.append((piece.accumulated, 0))
        elif self._reader(rank).size_of(key) == piece.accumulated.nbytes:
            self._reads.append(_Read(rank, key, 0, piece.accumulated))
        else:
            raise ValueError("its half-done accumulation has another use_master_acc_grad")

    def _assemble(
        self, kind: str, index: int, entry: Entry, holders: list[int], begin: int, target: Array
    ) -> None:
        """Plans to fill `target` with elements from `begin` on, from whichever ranks saved them."""
        key, end, filled = f"{kind}/{index}", begin + target.size, 0
        everything = tuple((0, size) for size in entry.whole_shape)
        wanted = boxes.Stretch(entry.box or everything, begin, end)
        for rank in holders:
            box = self._box(rank, index) or everything
            saved = boxes.Stretch(box, *self._files[rank]["ranges"][key])
            if saved.box != wanted.box:
                if shared := boxes.count_shared(saved, wanted):
                    self._recuts.append((rank, key, saved, wanted, target))
                    filled += shared
            elif (low := max(begin, saved.begin)) < (high := min(end, saved.end)):
                self._reads.append(
                    _Read(rank, key, low - saved.begin, target[low - begin : high - begin])
                )
                filled += high - low
        if filled != target.size:
            raise ValueError(f"its files do not cover '{key}'")

    def _box(self, rank: int, index: int) -> Box | None:
        box = self._files[rank].get("boxes", {}).get(str(index))
        return box and tuple(map(tuple, box))

    def _same_ranks(self) -> bool:
        return len(self._files) == self._shard.recipe.ranks.size

    def _reader(self, rank: int) -> Reader:
        if rank not in self._readers:
            reader = Reader(self._folder / self._files[rank]["name"], self._files[rank])
            self._readers[rank] = self._open_files.enter_context(closing(reader))
        return self._readers[rank]


def _check_size(path: Path, size: int) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"the checkpoint's file {path} is missing")
    if (actual := path.stat().st_size) != size:
        problem = "truncated" if actual < size else "not the file that was saved"
        raise ValueError(f"{path} is {problem}: it has {actual} bytes instead of {size}")
