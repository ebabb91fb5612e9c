"""Finds layer norms and RMS norms in a program, and replaces each with one op.

`terms` reads ops as arithmetic, `grammar` matches that against `spellings`, `checks` decides
whether a match may be fused, `find` puts these together, and only `fuse` changes the program.
"""

from .find import find_norms
from .fuse import fuse_norms, rewrite
from .report import FusionReport

__all__ = ["FusionReport", "find_norms", "fuse_norms", "rewrite"]
