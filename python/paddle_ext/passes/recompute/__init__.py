"""Trades time for memory: a layer's activations are computed again in its backward pass."""

from .run import recompute_layers

__all__ = ["recompute_layers"]
