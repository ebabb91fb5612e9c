"""Finds the mistake in a library that the linker accepts.

An InferMeta function with one of Paddle's names is declared weak, so that it may be left to Paddle.
One that is defined with other parameters, or in another namespace, would then never be called.
"""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from .environment import BuildError


def check_infer_meta(work: Path, prefix: str) -> None:
    target = f"{prefix}_ops"
    generated = sorted(work.glob(f"CMakeFiles/{target}.dir/Unity/*generated*.o"))
    declared = {s for file in generated for s in _functions(file, "w") if s.startswith(target)}
    if not declared:
        return
    defined = _functions(work / "out" / f"lib{target}.so", "TW")
    for missing in sorted(declared - defined):
        for stray in sorted(defined - declared):
            if _name(stray) == _name(missing) and not stray.startswith("phi::"):
                raise BuildError(
                    f"Paddle's {_name(missing)} would run instead of yours. The spec asks for\n"
                    f"  {missing}\nbut the library defines\n  {stray}\n"
                    "Make them agree, or rename yours if the spec means Paddle's."
                )


def _functions(file: Path, kinds: str) -> set[str]:
    listing = subprocess.check_output(["nm", "-gC", file], text=True)  # CMake has required nm
    return set(re.findall(rf"^[0-9a-f ]+ [{kinds}] ([\w:]+\(.*\))$", listing, re.MULTILINE))


def _name(function: str) -> str:
    return function.partition("(")[0].rpartition("::")[2]
