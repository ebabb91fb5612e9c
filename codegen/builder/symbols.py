"""What the symbols of a package's library tell about it."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from .environment import BuildError


def custom_ops(library: Path) -> list[str]:
    """The names given to PD_BUILD_OP, which defines a variable for each."""
    listing = subprocess.check_output(["nm", "-C", library], text=True)
    names = sorted(re.findall(r" __op_meta_info_(\w+)__$", listing, re.MULTILINE))
    if twice := [name for name in names if names.count(name) > 1]:  # loading it would abort
        raise BuildError(f"two sources have PD_BUILD_OP({twice[0]}). Remove or rename one.")
    return names


def check_infer_meta(work: Path, prefix: str) -> None:
    """An InferMeta function with one of Paddle's names is declared weak, so that it may be left to
    Paddle. One with other parameters, or in another namespace, would then never be called."""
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
