"""Turns a single-device PIR program with a few marked tensors into one program for each rank.

docs/sharding.md is the manual, and `pipeline.py` runs the stages.
"""

from .lower import Collective
from .marks import constrain
from .pipeline import partition
from .plan import Plan

__all__ = ["Collective", "Plan", "constrain", "partition"]
