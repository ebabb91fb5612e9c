"""Shards a dygraph Layer, by partitioning the forward pass of each of its traces.

parallelize.py  the call, which puts the rest together
weights.py      this rank's pieces of the parameters
partition.py    the passes that turn a trace into this rank's
gather.py       the passes of `shard_parameters=True`
dispatch.py     chooses or makes a trace, together with the other ranks
averaging.py    averages gradients along the data axis
buckets.py      all-reduces small gradients together
optimizers.py   fits Paddle's optimizers, clips and scaler to pieces
reads.py        refuses a method that computes with a piece
guards.py       refuses what else would take a piece for the whole
"""
