"""Reads a checkpoint. Every rank verifies all that it needs before any rank changes anything."""

from __future__ import annotations

import warnings
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_ext import _host
from paddle_ext._host import Array
from paddle_ext._optimizer.shard import Piece, Shard

from . import manifest
from .entries import Entry, live_entries, match
from .tensor_file import Reader


def load(folder: Path, shard: Shard, model: Any, scheduler: Any) -> None:
    ranks = shard.recipe.ranks
    with ExitStack() as open_files:
        plan = ranks.together(lambda: _Plan(folder, shard, model, open_files))
        if len(set(ranks.gather(plan.identity))) > 1:
            raise ValueError(f"the ranks see different checkpoints in {folder}")
        plan.restore_scheduler(scheduler)
        plan.apply()


@dataclass(frozen=True)
class _Read:
    rank: int
    key: str
    first: int
    target: Array


class _Plan:
    def __init__(self, folder: Path, shard: Shard, model: Any, open_files: ExitStack) -> None:
        self._folder, self._shard, self._open_files = folder, shard, open_files
        self._content = manifest.read(folder)
        self._files = self._content["files"]
        self.identity: str = self._files[0]["name"]
        self._readers: dict[int, Reader] = {}
        self._reads: list[_Read] = []
        self._assignments: list[tuple[Array, Any]] = []
        self._untrained: list[Piece] = []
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
        except ValueError as error:
            raise ValueError(f"cannot load {folder}: {error}") from None
        for read in self._reads:
            self._reader(read.rank).verify(read.key)

    def restore_scheduler(self, scheduler: Any) -> None:
        if scheduler is None:
            return
        kind, state = self._content["scheduler"] or ("constant learning rate", None)
        if kind == type(scheduler).__name__:
            scheduler.set_state_dict(state)
        else:
            warnings.warn(
                f"{self._folder} was saved with a {kind}, so the {type(scheduler).__name__} is "
                "left as it is",
                stacklevel=4,
            )

    def apply(self) -> None:
        for read in self._reads:
            self._reader(read.rank).read_into(read.key, read.first, read.target)
        for target, values in self._assignments:
            target[...] = values
        for piece in self._untrained:
            self._shard.reset(piece)
        self._shard.restore_counters(self._content["counters"])

    def _plan_entry(self, entry: Entry, index: int) -> None:
        weight = _host.view(entry.handle)
        if not weight.flags.c_contiguous:
            weight, strided = np.empty(weight.shape, weight.dtype), weight
            self._assignments.append((strided, weight))
        beta_pows = self._content["tensors"][index]["beta_pows"]
        if beta_pows is not None:
            self._assemble(f"weight/{index}", 0, weight.reshape(-1))
        elif weight.size:
            rank = self._shard.recipe.ranks.rank
            own = self._same_ranks() and rank in self._holders[f"weight/{index}"]
            self._reads.append(_Read(rank if own else 0, f"weight/{index}", 0, weight))

        if (piece := entry.piece) is None:
            return
        if beta_pows is None:
            self._untrained.append(piece)
            return
        self._assignments += zip((piece.beta1_pow, piece.beta2_pow), beta_pows, strict=True)
        for kind, target in piece.sharded().items():
            self._assemble(f"{kind}/{index}", piece.begin, target)
        if self._content["counters"]["accumulated_steps"]:
            self._plan_accumulated(piece, f"accumulated/{index}")

    def _plan_accumulated(self, piece: Piece, key: str) -> None:
        assert piece.accumulated is not None
        assert piece.accumulated_any is not None
        rank = self._shard.recipe.ranks.rank
        saved = rank in self._holders[key]
        self._assignments.append((piece.accumulated_any, saved))
        if not saved:
            self._assignments.append((piece.accumulated, 0))
        elif self._reader(rank).size_of(key) == piece.accumulated.nbytes:
            self._reads.append(_Read(rank, key, 0, piece.accumulated))
        else:
            raise ValueError("its half-done accumulation has another use_master_acc_grad")

    def _assemble(self, key: str, begin: int, target: Array) -> None:
        """Plans to fill `target` with elements from `begin` on, from whichever ranks saved them."""
        end, filled = begin + target.size, 0
        for rank in self._holders[key]:
            held_begin, held_end = self._files[rank]["ranges"][key]
            low, high = max(begin, held_begin), min(end, held_end)
            if low < high:
                self._reads.append(
                    _Read(rank, key, low - held_begin, target[low - begin : high - begin])
                )
                filled += high - low
        if filled != target.size:
            raise ValueError(f"its files do not cover '{key}'")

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
