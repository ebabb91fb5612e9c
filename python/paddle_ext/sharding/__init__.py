"""Turns a single-device PIR program with a few marked tensors into one program for each rank.

docs/sharding.md is the manual, and `pipeline.py` runs the stages.
"""

from .marks import constrain
from .pipeline import partition
from .run.plan import Plan
from .stages.lower import Collective

__all__ = ["Collective", "Plan", "constrain", "partition"]
