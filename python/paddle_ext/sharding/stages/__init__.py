"""The stages that turn a marked program into steps, which are the same for all ranks.

In order: `check`, `source`, `contractions`, `training` with `backward`, `read`, `propagate`,
`explicit`, `sums` and `lower`. After `read`, `rules.rule_of` gives each op its rule.
"""
