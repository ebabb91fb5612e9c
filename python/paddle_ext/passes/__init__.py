"""Passes that rewrite a PIR program in place. They need Paddle 3."""

from .fusions import fuse, fuse_norms
from .recompute import recompute_layers

__all__ = ["fuse", "fuse_norms", "recompute_layers"]
