"""Passes that rewrite a PIR program in place. They need Paddle 3."""

from .norms import fuse_norms

__all__ = ["fuse_norms"]
