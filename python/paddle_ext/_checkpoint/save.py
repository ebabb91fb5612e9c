"""Writes a checkpoint. Until the manifest is replaced, the previous one is not touched."""

from __future__ import annotations

import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_ext import _host
from paddle_ext._host import Array
from paddle_ext._optimizer import schedule
from paddle_ext._optimizer.shard import Shard

from . import manifest, tensor_file
from .entries import Entry, live_entries

_SHARDS = re.compile(r"shards-[0-9a-f]{32}")


def save(folder: Path, shard: Shard, model: Any, scheduler: Any) -> None:
    ranks = shard.recipe.everyone
    entries = ranks.together(lambda: live_entries(shard, model))
    shards = folder / ranks.gather(f"shards-{uuid.uuid4().hex}")[0]

    def write_own_file() -> dict[str, Any]:
        if manifest.is_foreign(folder):
            raise FileExistsError(f"{folder / manifest.NAME} is not ours, and would be overwritten")
        shards.mkdir(parents=True, exist_ok=True)
        path = shards / f"rank-{ranks.rank:05}.safetensors"
        tensors, ranges = _own_tensors(shard, entries)
        try:
            record = tensor_file.write(path, tensors)
            manifest.sync_folder(shards)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        if boxes := {str(index): entry.box for index, entry in enumerate(entries) if entry.box}:
            record["boxes"] = boxes
        return {"name": f"{shards.name}/{path.name}", "ranges": ranges, **record}

    def stage_manifest(files: list[dict[str, Any]]) -> None:
        if missing := [file["name"] for file in files if not (folder / file["name"]).exists()]:
            raise FileNotFoundError(
                f"rank 0 cannot see {folder / missing[0]}; all ranks must save to one shared folder"
            )
        content = {
            "counters": shard.counters(),
            "scheduler": scheduler
            and [schedule.kind(scheduler), scheduler.state_dict(), schedule.omitted(scheduler)],
            "tensors": [_describe(entry) for entry in entries],
            "files": files,
        }
        manifest.write(shards / manifest.NAME, content)
        manifest.sync_folder(folder)

    try:
        files = ranks.gather(ranks.together(write_own_file))
        ranks.together(lambda: stage_manifest(files) if ranks.rank == 0 else None)
    except BaseException:
        if ranks.rank == 0:  # another rank cannot know that this one will not commit
            shutil.rmtree(shards, ignore_errors=True)
        raise
    ranks.together(lambda: _commit(folder, shards) if ranks.rank == 0 else None)


def _commit(folder: Path, shards: Path) -> None:
    (shards / manifest.NAME).replace(folder / manifest.NAME)
    manifest.sync_folder(folder)
    for old in folder.iterdir():
        if old != shards and _SHARDS.fullmatch(old.name):
            shutil.rmtree(old, ignore_errors=True)


def _describe(entry: Entry) -> dict[str, Any]:
    piece = entry.piece
    beta_pows = piece and [piece.beta1_pow.item(), piece.beta2_pow.item()]
    return {**entry.describe(), "beta_pows": beta_pows}


def _own_tensors(
    shard: Shard, entries: Sequence[Entry]
) -> tuple[dict[str, Array], dict[str, tuple[int, int]]]:
    """What this rank writes, keyed `<kind>/<entry>`, and the elements of each that it covers."""
    ranks = shard.recipe.ranks
    half_done = shard.counters()["accumulated_steps"] > 0
    tensors, ranges = {}, {}

    def add(kind: str, index: int, values: Array, begin: int = 0) -> None:
        if values.size:
            whole = values.size == entries[index].size
            tensors[f"{kind}/{index}"] = values.reshape(entries[index].shape) if whole else values
            ranges[f"{kind}/{index}"] = (begin, begin + values.size)

    for index, entry in enumerate(entries):
        piece = entry.piece
        is_copy = entry.region is not None and entry.region.is_copy
        if piece is None:
            holders = ranks if entry.region else shard.recipe.everyone
            if (holders.rank == 0 and not is_copy) or entry.is_buffer:
                add("weight", index, _host.view(entry.handle))
            continue
        if ranks.rank < ranks.nshards and not is_copy:  # the other nodes hold copies
            for kind, values in {"weight": piece.weight(), **piece.sharded()}.items():
                add(kind, index, values, piece.begin)
        if half_done and piece.accumulated is not None and piece.accumulated_any:
            add("accumulated", index, piece.accumulated)
    return tensors, ranges
