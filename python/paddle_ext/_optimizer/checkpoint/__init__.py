"""Checkpoints that load on any number of ranks. docs/reference/checkpoints.md gives the format."""

from .load import load
from .save import save

__all__ = ["load", "save"]
