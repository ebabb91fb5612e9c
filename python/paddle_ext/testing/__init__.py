"""Checks an op in every mode against one NumPy reference. It needs no test framework."""

from paddle_ext.testing._check import CHECKS, check_op

__all__ = ["CHECKS", "check_op"]
