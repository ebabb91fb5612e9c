"""Adds our optimizer to a rank's program, with the groups and the regions that the mesh implies."""

from __future__ import annotations

from collections.abc import Mapping

import paddle

from paddle_ext._optimizer.distributed.placement import Part, Region
from paddle_ext._pir import Program
from paddle_ext._pir.dataflow import Tensor

from ..emit.program import RankProgram
from ..emit.rank import scaled
from ..mesh import Axes, Mesh, Sharding, axes_of, show
from ..stages.lower import Collective
from ..stages.training import Fused
from ..steps import Steps
from .job import Job


def collectives(fused: Fused, steps: Steps, replicas: Axes, mesh: Mesh) -> list[Collective]:
    """The two large ones. Those of the norms have 24 bytes for each parameter."""
    if not replicas:
        return []
    name = type(fused.optimizer).__name__
    size = sum(
        mesh.largest_piece(param.shape, piece.sharding) * param.itemsize
        for param, piece in steps.gradients.items()
    )
    return [
        Collective("all_reduce", replicas, size, f"{name} (gradients)", "sum"),
        Collective("all_gather", replicas, size, f"{name} (weights)"),
    ]


def add(fused: Fused, state: Mapping[Tensor, Sharding], local: RankProgram, job: Job) -> Program:
    """Returns the program that creates its state, once each parameter has been cut."""
    optimizer, params, _ = fused
    mesh, replicas = job.mesh, job.mesh.replicating(state.values())
    parts = mesh.ordered(mesh.sizes.keys() - set(replicas))
    regions = {
        tensor.name: Region(
            tensor.shape,
            tuple((cut.start, cut.stop) for cut in mesh.box(tensor.shape, sharding, job.place)),
            is_copy=any(job.place[axis] for axis in parts if axis not in axes_of(sharding)),
            index=index,
        )
        for index, (tensor, sharding) in enumerate(state.items())
    }
    layout = f"{mesh} {mesh.ranks} " + " ".join(map(show, state.values()))
    part = Part(job.everyone, job.group_id(parts) if parts else None, regions, layout, len(regions))

    startup = paddle.pir.Program()
    with local.building(startup):
        grads = {}
        for param, piece in local.steps.gradients.items():
            # The optimizer sums over all replicas, also those that have the same gradient.
            repeats = mesh.count(axis for axis in replicas if axis not in piece.partial)
            grads[param.name] = scaled(local.values[piece], 1 / repeats)
        pairs = [(param, grads[param.name]) for param in params if param.name in grads]
        optimizer._apply_to_part(part, job.along(replicas), params, pairs, local.sources)
    return startup
