"""manifest.json, which describes a checkpoint. Replacing it is what commits a save."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from . import folders
from .tensor_file import checksum

NAME = "manifest.json"
FORMAT = "paddle_ext.checkpoint"
# For pieces of tensors. A release that knows no boxes refuses it, where it would misread them.
PARTITIONED_FORMAT = f"{FORMAT}.partitioned"
PER_RANK_FORMAT = f"{FORMAT}.per_rank"  # likewise, for tensors that belong to some ranks only
NAMED_FORMAT = f"{FORMAT}.named"  # likewise, for any optimizer but the one that it would assume
ASSUMED_OPTIMIZER = "LAMB"
_FORMATS = (FORMAT, PARTITIONED_FORMAT, PER_RANK_FORMAT, NAMED_FORMAT)
VERSION = 1
GENERATORS = "generators"  # a key of each rank's file


def _plain(value: Any) -> Any:
    """A scheduler's state may hold NumPy numbers and tensors."""
    if not hasattr(value, "__array__"):
        raise ValueError(f"the scheduler's state holds a {type(value).__name__}, which JSON cannot")
    values = np.asarray(value)
    return values.item() if values.size == 1 else values.tolist()


def _canonical(content: Any) -> str:
    return json.dumps(content, separators=(",", ":"), default=_plain)


def shards_name(content: dict[str, Any]) -> str:
    """No two saves have the same."""
    return str(content["files"][0]["name"].partition("/")[0])


def _format(content: dict[str, Any]) -> str:
    if content["optimizer"] != ASSUMED_OPTIMIZER:
        return NAMED_FORMAT
    if any("ranks" in record for record in content["tensors"]):
        return PER_RANK_FORMAT
    return PARTITIONED_FORMAT if any("boxes" in file for file in content["files"]) else FORMAT


def write(path: Path, content: dict[str, Any]) -> None:
    text = _canonical(content)
    head = {"format": _format(content), "version": VERSION, "checksum": checksum(text.encode())}
    with path.open("x", encoding="utf-8") as file:
        file.write(f'{_canonical(head)[:-1]},"content":{text}}}\n')
        file.flush()
        os.fsync(file.fileno())


def is_foreign(folder: Path) -> bool:
    """Whether a save would overwrite somebody else's file. A damaged one of ours may go."""
    path = folder / NAME
    return path.exists() and path.stat().st_size > 0 and FORMAT.encode() not in path.read_bytes()


def read(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    folders.refresh(folder)
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"{folder} holds no checkpoint: {path} is missing") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is corrupt or truncated: {error}") from None
    if not isinstance(document, dict) or document.get("format") not in _FORMATS:
        raise ValueError(f"{path} is not the manifest of a paddle_ext checkpoint")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than {VERSION}; upgrade paddle_ext"
        )
    content = document.get("content")
    if version != VERSION or checksum(_canonical(content).encode()) != document.get("checksum"):
        raise ValueError(f"{path} is corrupt: it does not match its checksum")
    assert isinstance(content, dict)
    return content
