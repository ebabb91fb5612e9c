"""Turns a single-device PIR program with a few marked tensors into one program for each rank."""

from .marks import constrain
from .pipeline import partition
from .run.plan import Plan
from .stages.lower import Collective

__all__ = ["Collective", "Plan", "constrain", "partition"]
