"""Compiles paddle_ext for the installed Paddle: from setup.py, the command or the first import."""

from .cache import build_into, build_key, ensure_built
from .environment import BuildError, find_paddle

__all__ = ["BuildError", "build_into", "build_key", "ensure_built", "find_paddle"]
