"""Fuses the formula of any loaded op that has one.

`algebra` reads a formula's sums and products, `spellings` turns it into a pattern, `attributes`
recovers the op's attributes from a match, and `rule` decides whether the op may replace that.
"""

from .rule import loaded_rules

__all__ = ["loaded_rules"]
