"""Each step's loss and memory, as a CSV file and as a picture."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_HEADER = "step,loss,peak_mib,seconds\n"


def restart(file: Path, steps: int) -> None:
    """Forgets whatever came after the checkpoint that training resumes from."""
    rows = file.read_text().splitlines(keepends=True)[1 : steps + 1] if file.exists() else []
    file.write_text("".join([_HEADER, *rows]))


def append(file: Path, step: int, loss: float, peak_bytes: int, seconds: float) -> None:
    with file.open("a") as stream:
        stream.write(f"{step},{loss:.6f},{peak_bytes / 2**20:.1f},{seconds:.4f}\n")


def read(file: Path) -> NDArray[np.void]:
    return np.atleast_1d(np.genfromtxt(file, delimiter=",", names=True))


def plot(runs: list[Path], picture: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and only the first rank needs it

    figure = Figure((10, 4), layout="constrained")
    loss, memory = figure.subplots(1, 2)
    for file, style in zip(runs, ("-", "--"), strict=False):
        rows = read(file)
        loss.plot(rows["step"], rows["loss"], style, label=file.stem)
        memory.plot(rows["step"], rows["peak_mib"], style)
    loss.set(xlabel="Step", title="Loss")
    loss.legend()
    memory.set(xlabel="Step", title="Peak tensor memory of a rank, MiB", ylim=(0, None))
    figure.savefig(picture)
