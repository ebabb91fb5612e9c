"""Replaces several ops with one. Each rule has a file here, and a place in `run.RULES`."""

from .report import FusionReport
from .run import RULES, fuse, fuse_norms

__all__ = ["RULES", "FusionReport", "fuse", "fuse_norms"]
