"""Writes a checkpoint. Until the manifest is replaced, the previous one is not touched."""

from __future__ import annotations

import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from paddle_ext import _host
from paddle_ext._host import Array

from ..buffers.shard import Shard
from . import folders, generators, manifest, table, tensor_file
from .entries import Entry, take_inventory
from .run import Run

_LOCK_SECONDS = 1200  # the other ranks wait 30 minutes for the one that takes the lock


def save(folder: Path, run: Run, model: Any) -> None:
    shard, scheduler, ranks = run.shard, run.scheduler, run.shard.config.everyone
    live = take_inventory(run, model)
    controls, values = ranks.together(run.describe)
    records, placed = table.build(shard.config, live.entries, values, is_divided=live.is_divided)
    shards = folder / ranks.gather(f"shards-{uuid.uuid4().hex}")[0]

    def on_first_rank(action: Callable[[], None]) -> None:
        ranks.together(action if ranks.rank == 0 else lambda: None)

    def prepare() -> None:
        folders.refresh(folder)
        if manifest.is_foreign(folder):
            raise FileExistsError(f"{folder / manifest.NAME} is not ours, and would be overwritten")
        folder.mkdir(parents=True, exist_ok=True)
        # One save at a time. The system releases the lock if its holder is killed.
        held.enter_context(FileLock(folder / "save.lock", timeout=_LOCK_SECONDS))
        _remove_leftovers(folder)
        shards.mkdir()

    def stage_manifest(files: list[dict[str, Any]]) -> None:
        content = {
            "optimizer": shard.config.settings.rule.title,
            "counters": shard.counters(),
            "scheduler": scheduler
            and [run.scheduler_kind(), scheduler.state_dict(), run.scheduler_extras()],
            "controls": controls,
            "layout": live.layout,
            "tensor_parallel": run.grid.pieces,
            "tensors": records,
            "files": files,
        }
        manifest.write(shards / manifest.NAME, content)
        folders.sync(folder)

    with ExitStack() as held:
        try:
            on_first_rank(prepare)
            files = ranks.gather(ranks.together(lambda: _write_own_file(shards, shard, placed)))
            on_first_rank(lambda: stage_manifest(files))
        except BaseException:
            if ranks.rank == 0:  # another rank cannot know that this one will not commit
                shutil.rmtree(shards, ignore_errors=True)
            raise
        on_first_rank(lambda: _commit(folder, shards))


def _remove_leftovers(folder: Path) -> None:
    """Those of a killed save, which may fill the room that this one needs."""
    try:
        current = manifest.shards_name(manifest.read(folder))
    except FileNotFoundError:
        current = None
    except ValueError:
        return  # a damaged or newer manifest may name any of them
    _remove_shards(folder, keep=current)


def _commit(folder: Path, shards: Path) -> None:
    (shards / manifest.NAME).replace(folder / manifest.NAME)
    folders.sync(folder)
    _remove_shards(folder, keep=shards.name)


def _remove_shards(folder: Path, keep: str | None) -> None:
    """Only for the holder of the lock."""
    for shards in folder.iterdir():
        if shards.name != keep and re.fullmatch(r"shards-[0-9a-f]{32}", shards.name):
            shutil.rmtree(shards, ignore_errors=True)


def _write_own_file(shards: Path, shard: Shard, placed: Mapping[int, Entry]) -> dict[str, Any]:
    rank = shard.config.everyone.rank
    folders.refresh(shards)
    if not shards.is_dir():
        raise FileNotFoundError(
            f"rank {rank} cannot see {shards}; all ranks must save to one shared folder"
        )
    path = shards / f"rank-{rank:05}.safetensors"
    tensors, ranges = _own_tensors(shard, placed)
    tensors[manifest.GENERATORS] = np.frombuffer(generators.capture(), np.uint8)
    size = sum(values.nbytes for values in tensors.values())
    try:
        with tensor_file.Progress(f"Saving {shards.parent}", size, rank) as progress:
            record = tensor_file.write(path, tensors, progress)
        folders.sync(shards)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    if boxes := {str(index): entry.box for index, entry in placed.items() if entry.box}:
        record["boxes"] = boxes
    return {"name": f"{shards.name}/{path.name}", "ranges": ranges, **record}


def _own_tensors(
    shard: Shard, placed: Mapping[int, Entry]
) -> tuple[dict[str, Array], dict[str, tuple[int, int]]]:
    """What this rank writes, keyed `<kind>/<entry>`, and the elements of each that it covers."""
    ranks, everyone = shard.config.ranks, shard.config.everyone
    half_done = shard.counters()["accumulated_steps"] > 0
    tensors, ranges = {}, {}

    def add(kind: str, index: int, values: Array, begin: int = 0) -> None:
        if values.size:
            whole = values.size == placed[index].size
            tensors[f"{kind}/{index}"] = values.reshape(placed[index].shape) if whole else values
            ranges[f"{kind}/{index}"] = (begin, begin + values.size)

    for index, entry in placed.items():
        piece = entry.piece
        is_copy = entry.region is not None and entry.region.is_copy
        if piece is None:
            is_first = entry.replicas[0] == everyone.rank if entry.replicas else ranks.rank == 0
            if (is_first and not is_copy) or entry.is_buffer:
                add("weight", index, _host.view(entry.handle))
            continue
        if ranks.rank < ranks.nshards and not is_copy:  # the other nodes hold copies
            for kind, values in {"weight": piece.weight(), **piece.sharded}.items():
                add(kind, index, values, piece.begin)
        if half_done and piece.accumulated_any:
            begin = piece.begin if shard.config.shards_gradients else 0
            add("accumulated", index, piece.accumulated(), begin)
    return tensors, ranges
