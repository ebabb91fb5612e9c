"""Reduces gradients while the backward pass is still running, in dygraph.

overlap.py  sends copies ahead, and leaves `p.grad` as it would be without that
sharded.py  sends the gradients themselves, and keeps only this rank's shard of their mean
guards.py   raises where a program would miss a gradient that has been sent
stream.py   reduces, in buckets, whatever all ranks have ready
memory.py   runs of elements, which any thread may copy and add
"""
