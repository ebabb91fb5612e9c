"""Turns a single-device program or Layer with a few marked tensors into a program for each rank.

`pipeline.py` runs it all, and each folder imports only those above it here:

    rules/   how each op may be cut. A new sharding rule goes there
    stages/  from the user's program to steps, which are the same for all ranks
    emit/    from those steps to one rank's program
    run/     the plan, which runs that program and stores the rank's part of the weights
    zero/    the pass that gathers weights which are stored in pieces along the data axis
    layer/   `parallelize`, which does the same to each trace of a dygraph Layer

The other files are what they share: the `mesh`, the user's `marks` and the `steps`.
"""

from .layer.parallelize import parallelize, whole_state_dict
from .marks import constrain
from .pipeline import partition
from .run.plan import Plan
from .stages.lower import Collective

__all__ = ["Collective", "Plan", "constrain", "parallelize", "partition", "whole_state_dict"]
