"""The sharded fused optimizers. Each line here imports only from the lines below it.

paddle_lamb/    makes Paddle's own DistributedFusedLamb and its two op types run on ours
adamw.py        AdamW's rule and class; lamb.py has LAMB's
base.py         the class that all optimizers derive from
changes.py      follows what a script changes between steps
integrations/   fleet, DataParallel, paddle.Model, the Trainers, static AMP and translation
modes/          the step in dygraph and in a static graph
reduction/      reduces gradients during the backward pass
checkpoint/     save, load and state dicts, which see an optimizer only as a `Run`
buffers/        the flat buffers: the calls that create and update them, and one rank's shard
distributed/    the ranks, and which of them hold what of a model
arguments/      the checked settings and parameter groups
rule.py         what sets one optimizer apart from another
"""
