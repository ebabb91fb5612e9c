"""The figures that benchmarks hand to the headline tables."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

FOLDER = Path(__file__).resolve().parents[1] / "build" / "bench"


@dataclass(frozen=True)
class Result:
    """Less is better."""

    part: str
    unit: str
    ours: float
    stock: float | None
    floor: float
    peer: float | None = None
    peer_name: str = ""

    def record(self) -> None:
        _write(self, self.part)


@dataclass(frozen=True)
class Step:
    """A whole training step of one model."""

    model: str
    threads: int
    floor: float  # ms
    figures: dict[str, dict[str, float]]  # by contender, and then by what was measured

    def record(self) -> None:
        _write(self, f"{self.model} {self.threads}")


Record = TypeVar("Record", Result, Step)


def recorded(kind: type[Record]) -> list[Record]:
    """In the order in which they were measured."""
    files = sorted(FOLDER.glob(f"{kind.__name__}-*.json"), key=lambda file: file.stat().st_mtime_ns)
    return [kind(**json.loads(file.read_text())) for file in files]


def _write(record: Any, title: str) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"\W+", "-", f"{type(record).__name__} {title}")
    (FOLDER / f"{name}.json").write_text(json.dumps(asdict(record)))
