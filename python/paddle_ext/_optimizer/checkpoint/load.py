"""Reads a checkpoint. Every rank verifies all that it needs before any rank changes anything."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_ext import _host
from paddle_ext._host import Array

from ..buffers.shard import Piece
from ..distributed.layout import Box
from ..distributed.placement import whole_box
from . import folders, generators, manifest
from .entries import Entry, Inventory, match, take_inventory
from .recut import Stretch, copy_shared, count_shared
from .run import NO_SCHEDULER, Restore, Run
from .tensor_file import Progress, Reader

_LARGE = 1 << 20


def load(folder: Path, run: Run, model: Any, *, recut: bool) -> None:
    """Takes no lock, so that it works on a read-only disk and never holds up a training job.

    A save may therefore remove the files that it is about to read. It then starts again.
    """
    ranks = run.shard.config.everyone
    live = take_inventory(run, model)
    names = [entry.name for entry in live.entries]
    all_names = set().union(*ranks.gather(names)) if live.is_divided else set(names)

    def read_manifest() -> tuple[dict[str, Any], list[str]]:
        content = ranks.together(lambda: manifest.read(folder))
        return content, ranks.gather(manifest.shards_name(content))

    def attempt(content: dict[str, Any], seen: list[str]) -> None:
        if len(set(seen)) > 1:
            raise ValueError(f"the ranks see different checkpoints in {folder}")
        saved = content.get("optimizer", manifest.ASSUMED_OPTIMIZER)
        if saved != (title := run.shard.config.settings.rule.title):
            raise ValueError(f"{folder} was saved by {saved}, but this optimizer is {title}")
        saved, now = content.get("tensor_parallel", 1), run.grid.pieces
        if saved != now and not recut:
            raise ValueError(
                f"{folder} was saved with an mp_degree of {saved}, and this job has {now}. A fused "
                "weight, such as a gate and an up projection in one, would be scrambled. If "
                "each piece is a plain slice of its tensor, pass recut=True"
            )
        with ExitStack() as resources:
            plan = _Plan(folder, content, run, resources)
            restore = ranks.together(lambda: plan.prepare(live, all_names))
            ranks.together(restore.apply)

    content, seen = read_manifest()
    while True:
        try:
            return attempt(content, seen)
        except Exception:
            content, now = read_manifest()
            if now == seen:
                raise
            seen = now


class _Read(NamedTuple):
    rank: int
    key: str
    first: int
    target: Array
    recut: tuple[Stretch, Stretch] | None = None  # the saved and the wanted, if their boxes differ

    def run(self, reader: Reader) -> None:
        if self.recut is None:
            reader.read_into(self.key, self.first, self.target)
            return
        saved, wanted = self.recut
        values = np.empty(saved.end - saved.begin, self.target.dtype)
        reader.read_into(self.key, 0, values)
        copy_shared(values, saved, self.target, wanted)


class _Plan:
    def __init__(
        self, folder: Path, content: dict[str, Any], run: Run, resources: ExitStack
    ) -> None:
        self._folder, self._content, self._run = folder, content, run
        self._resources = resources
        self._files = content["files"]
        self._rank = run.shard.config.everyone.rank
        self._same_ranks = len(self._files) == run.shard.config.everyone.size
        self._progress = resources.enter_context(Progress(f"Loading {folder}", 0, self._rank))
        self._readers: dict[int, Reader] = {}
        self._reads: list[_Read] = []
        self._dropped_moments = 0
        self._holders: dict[str, list[int]] = defaultdict(list)

    def prepare(self, live: Inventory, all_names: set[str | None]) -> Restore:
        folder = self._folder
        folders.refresh(folder / manifest.shards_name(self._content))
        for rank, file in enumerate(self._files):
            _check_size(folder / file["name"], file["size"])
            for key in file["ranges"]:
                self._holders[key].append(rank)
        try:
            self._restore = Restore(self._run, self._content["counters"])
            self._restore.add(lambda: self._for_each_read(_Read.run))
            self._check_layout(live.layout)
            records, values = self._content["tensors"], {}
            for entry, index in match(live.entries, records, self._rank, all_names):
                self._plan_entry(entry, index)
                values[entry.handle] = records[index].get("dials", {})
            self._plan_scheduler()
            self._restore.controls(self._content.get("controls"), values, keep_changes=False)
        except ValueError as error:
            raise ValueError(f"cannot load {folder}: {error}") from None
        self._plan_generators()
        sizes = ((read, self._reader(read.rank).size_of(read.key)) for read in self._reads)
        # All is verified, and then read.
        self._progress.total = sum(n + (n if r.recut else r.target.nbytes) for r, n in sizes)
        self._for_each_read(lambda read, reader: reader.verify(read.key))
        if self._dropped_moments:
            warnings.warn(
                f"{folder} has moments for {self._dropped_moments} tensors that this optimizer "
                "does not train, and they are not loaded. To keep them, freeze after loading",
                stacklevel=2,
            )
        return self._restore

    def _check_layout(self, layout: str | None) -> None:
        private = [record for record in self._content["tensors"] if "ranks" in record]
        saved = self._content.get("layout")
        if private and not (self._same_ranks and saved == layout):
            what = f"'{name}'" if (name := private[0]["name"]) else "without model=, a position"
            raise ValueError(
                f"{what} stood for another tensor in each stage or expert, so it loads only on "
                f"{len(self._files)} ranks that divide the model as they did"
            )

    def _plan_generators(self) -> None:
        now = self._run.shard.counters().get("partition")
        is_same_job = self._same_ranks and self._content["counters"].get("partition") == now
        if is_same_job and manifest.GENERATORS in self._files[self._rank]["tensors"]:
            saved = np.empty(self._reader(self._rank).size_of(manifest.GENERATORS), np.uint8)
            self._reads.append(_Read(self._rank, manifest.GENERATORS, 0, saved))
            self._restore.add(lambda: generators.restore(saved.tobytes()))

    def _for_each_read(self, action: Callable[[_Read, Reader], None]) -> None:
        """Large reads overlap on a few threads, which pays for reading everything twice."""
        large, small = list[tuple[_Read, Reader]](), list[tuple[_Read, Reader]]()
        for read in self._reads:  # a recut needs a buffer, so those go one at a time
            is_large = read.target.nbytes >= _LARGE and not read.recut
            (large if is_large else small).append((read, self._reader(read.rank)))
        with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(lambda job: action(*job), large))
        for job in small:
            action(*job)

    def _plan_scheduler(self) -> None:
        saved, *state = self._content["scheduler"] or [NO_SCHEDULER]
        if self._run.scheduler is None:
            return
        if saved == (now := self._run.scheduler_kind()):
            self._restore.scheduler(*state)
        else:
            warnings.warn(
                f"{self._folder} was saved with a {saved}, so the {now} is left as it is",
                stacklevel=2,
            )

    def _plan_entry(self, entry: Entry, index: int) -> None:
        weight = _host.view(entry.handle)
        if not weight.flags.c_contiguous:
            weight, strided = np.empty(weight.shape, weight.dtype), weight
            self._restore.assign(strided, weight)
        beta_pows = self._content["tensors"][index]["beta_pows"]
        holders = self._holders[f"weight/{index}"]
        if beta_pows is None and not any(self._box(rank, index) for rank in holders):
            # Each has all of it, and a buffer may differ between them.
            own = entry.is_buffer and self._same_ranks and self._rank in holders
            holders = [self._rank] if own else holders[:1]
        self._assemble("weight", index, entry, holders, 0, weight.reshape(-1))

        if (piece := entry.piece) is None:
            self._dropped_moments += beta_pows is not None
            return
        if beta_pows is None:
            self._restore.reset(piece)
            return
        for power, value in zip(piece.powers.values(), beta_pows, strict=True):
            self._restore.assign(power, value)
        for kind, target in piece.sharded.items():
            holders = self._holders[f"{kind}/{index}"]
            self._assemble(kind, index, entry, holders, piece.begin, target)
        if self._content["counters"]["accumulated_steps"]:
            self._plan_accumulated(piece, f"accumulated/{index}")

    def _plan_accumulated(self, piece: Piece, key: str) -> None:
        assert piece.accumulated_any is not None
        sums, saved = piece.accumulated(), self._rank in self._holders[key]
        self._restore.assign(piece.accumulated_any, saved)
        if not saved:
            self._restore.assign(sums, 0)
        elif self._run.shard.config.shards_gradients and (
            self._files[self._rank]["ranges"][key] != [piece.begin, piece.end]
        ):
            raise ValueError("its half-done accumulation is of other shards of the gradients")
        elif self._reader(self._rank).size_of(key) == sums.nbytes:
            self._reads.append(_Read(self._rank, key, 0, sums))
        else:
            raise ValueError("its half-done accumulation has another use_master_acc_grad")

    def _assemble(
        self, kind: str, index: int, entry: Entry, holders: list[int], begin: int, target: Array
    ) -> None:
        """Plans to fill `target` with elements from `begin` on, from whichever ranks saved them."""
        key, end, filled = f"{kind}/{index}", begin + target.size, 0
        everything = whole_box(entry.whole_shape)
        wanted = Stretch(entry.box or everything, begin, end)
        for rank in holders:
            box = self._box(rank, index) or everything
            saved = Stretch(box, *self._files[rank]["ranges"][key])
            if saved.box != wanted.box:
                if shared := count_shared(saved, wanted):
                    self._reads.append(_Read(rank, key, 0, target, (saved, wanted)))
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

    def _reader(self, rank: int) -> Reader:
        if rank not in self._readers:
            file = self._files[rank]
            path = self._folder / file["name"]
            self._readers[rank] = Reader(path, file, self._progress, self._resources)
        return self._readers[rank]


def _check_size(path: Path, size: int) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"the checkpoint's file {path} is missing")
    if (actual := path.stat().st_size) != size:
        problem = "truncated" if actual < size else "not the file that was saved"
        raise ValueError(f"{path} is {problem}: it has {actual} bytes instead of {size}")
