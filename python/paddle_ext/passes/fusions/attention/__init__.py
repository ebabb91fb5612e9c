"""Attention, with the transposes, scalings and repeated heads around it."""

from .rule import RULE

__all__ = ["RULE"]
