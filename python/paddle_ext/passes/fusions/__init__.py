"""Replaces several ops with one. Each rule has a file here, and a place in `run.RULES`."""

from .report import FusionReport
from .run import RULES, Choice, apply, fuse, fuse_norms, only_norms

__all__ = ["RULES", "Choice", "FusionReport", "apply", "fuse", "fuse_norms", "only_norms"]
