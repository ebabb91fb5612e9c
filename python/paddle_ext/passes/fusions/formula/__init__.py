"""Fuses the formula of any loaded op that has one.

`algebra` reads a formula's sums and products, `spellings` turns it into a pattern, and `attributes`
recovers the op's attributes from a match. `rule` decides whether the op may replace that match, and
`gain` whether it would be faster.
"""

from .rule import loaded_rules, rules
from .unread import release_unread_inputs

__all__ = ["loaded_rules", "release_unread_inputs", "rules"]
