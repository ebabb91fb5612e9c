"""Rewrites codegen/emit/paddle_functions.py from the headers of the installed Paddle."""

from __future__ import annotations

import re
import subprocess
import textwrap
from pathlib import Path

from paddle_ext_codegen.builder import find_paddle

MODULE = Path(__file__).resolve().parents[1] / "codegen" / "emit" / "paddle_functions.py"
TEMPLATE = '''\
"""The names of Paddle's InferMeta functions. `python tools/paddle_functions.py` writes this."""

# Without their common ending.
_STEMS = """
{stems}
"""
_OTHERS = """
{others}
"""

INFER_META = frozenset([*(f"{{stem}}InferMeta" for stem in _STEMS.split()), *_OTHERS.split()])
'''


def installed() -> set[str]:
    """Those that its headers declare and its library exports."""
    root = find_paddle().root
    headers = "".join(map(Path.read_text, (root / "include/paddle/phi/infermeta").glob("*.h")))
    symbols = subprocess.check_output(["nm", "-DC", root / "libs/libphi_core.so"], text=True)
    return {*re.findall(r"void\s+(\w+)\(", headers)} & {*re.findall(r" T phi::(\w+)\(", symbols)}


if __name__ == "__main__":
    names = sorted(installed())
    stems = [name.removesuffix("InferMeta") for name in names if name.endswith("InferMeta")]
    others = [name for name in names if not name.endswith("InferMeta")]
    filled = [textwrap.fill(" ".join(words), 100) for words in (stems, others)]
    MODULE.write_text(TEMPLATE.format(stems=filled[0], others=filled[1]))
