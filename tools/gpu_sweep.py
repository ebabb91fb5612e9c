"""The other values of kernels/gpu/shapes.h that check_gpu.py builds and times."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from support import ROOT, gpu_build

KERNELS = ROOT / "kernels" / "gpu"


@dataclass(frozen=True)
class Variant:
    family: str  # of benchmarks/on_gpu
    sources: str  # patterns for all that depend on the values
    values: dict[str, int]

    @property
    def name(self) -> str:
        return "_".join(f"{name}{value}" for name, value in self.values.items())


FORMULAS = "formula/run.cu ../../unittests/cuda/harness/formulas.cu"


def vary(family: str, sources: str, *others: dict[str, int]) -> list[Variant]:
    return [Variant(family, sources, values) for values in others]


VARIANTS = [
    *vary("lamb", "convert.cu optim/backend.cu", {"Tile": 4096}, {"Tile": 16384}, {"Tile": 32768}),
    *vary("lamb", "optim/backend.cu", {"SquarePacks": 1}),
    *vary("masks", "convert.cu mask/mask.cu", {"ElementPacks": 2}, {"ElementPacks": 8}),
    *vary(
        "loss",
        "loss/loss.cu",
        {"LossPacks": 2},
        {"LossPacks": 2, "LossResident": 2048},
        {"LossPacks": 8, "LossResident": 512},
    ),
    *vary(
        "formulas",
        FORMULAS,
        {"FormulaLead": 0},
        {"FormulaBlocks": 1},
        {"FormulaFewTensors": 5},
        {"FormulaBlocks": 3, "FormulaPacks": 4, "FormulaLead": 0},
        {"FormulaColumns": 128, "FormulaRowColumns": 64, "FormulaRows": 16},
        {"FormulaColumns": 32, "FormulaRowColumns": 16, "FormulaRows": 4},
    ),
    *vary(
        "norms",
        "norm/*.cu",
        # The passes are timed apart, so each variant changes both.
        {"ForwardThreads": 256, "BackwardLead": 1},
        {"ForwardThreads": 128, "BackwardThreads": 512},
        {"ForwardThreads": 32, "BackwardEarlyBytes": 128},
        {"ForwardPacks": 2, "ForwardResident": 1536, "BackwardEarlyBytes": 0},
        {"ForwardPacks": 8, "ForwardResident": 512, "BackwardThreads": 128},
    ),
]


def write_script(folder: Path, build: str, variants: list[Variant]) -> Path:
    """Returns the CMake script that adds each of `variants` of `build` as a target."""
    script = ""
    for variant in variants:
        header = (KERNELS / "shapes.h").read_text()
        for name, value in variant.values.items():
            header, count = re.subn(rf"\bk{name} = \d+", f"k{name} = {value}", header)
            if count != 1:
                raise ValueError(f"shapes.h has no k{name}")
        copies = folder / variant.name / "kernels" / "gpu"
        gpu_build.write_if_changed(copies / "shapes.h", header)
        # Copies, as CMake gives a file one language, and the emulator takes the tree's for C++.
        paths = f"[[{folder / variant.name}]]"
        for pattern in variant.sources.split():
            for source in sorted(KERNELS.glob(pattern)):
                copy = (copies / source.relative_to(KERNELS)).resolve()
                gpu_build.write_if_changed(copy, source.read_text())
                paths += f" [[{copy}]]"
        script += f"add_variant({variant.name} {build} {paths})\n"
    gpu_build.write_if_changed(folder / "sweep.cmake", script)
    return folder / "sweep.cmake"
