"""The figures that benchmarks hand to the headline table."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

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
        FOLDER.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"\W+", "-", self.part)
        (FOLDER / f"{name}.json").write_text(json.dumps(asdict(self)))


def recorded() -> list[Result]:
    """In the order in which they were measured."""
    files = sorted(FOLDER.glob("*.json"), key=lambda file: file.stat().st_mtime_ns)
    return [Result(**json.loads(file.read_text())) for file in files]
