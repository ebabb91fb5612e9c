"""Adds our optimizer to a rank's program, with the groups and the regions that the mesh implies."""

from __future__ import annotations

from collections.abc import Mapping

import paddle

from paddle_ext._optimizer.distributed.placement import Part, Region
from paddle_ext._pir import Program
from paddle_ext._pir.dataflow import Tensor

from ..emit.program import RankProgram, building, scaled
from ..mesh import Axes, Mesh, Sharding, axes_of, show
from ..stages.lower import Collective
from ..stages.read import MarkedGraph
from ..stages.training import Lamb, replica_axes
from ..steps import Steps
from .job import Job


def lamb_collectives(steps: Steps, replicas: Axes, mesh: Mesh) -> list[Collective]:
    """The two large ones. Those of the norms have 24 bytes for each parameter."""
    if not replicas:
        return []
    size = sum(
        mesh.largest_piece(param.shape, piece.sharding) * param.itemsize
        for param, piece in steps.gradients.items()
    )
    return [
        Collective("all_reduce", replicas, size, "DistributedFusedLamb (gradients)", "sum"),
        Collective("all_gather", replicas, size, "DistributedFusedLamb (weights)"),
    ]


def add_lamb(
    lamb: Lamb,
    graph: MarkedGraph,
    steps: Steps,
    state: Mapping[Tensor, Sharding],
    local: RankProgram,
    job: Job,
) -> Program:
    """Returns the program that creates its state, once each parameter has been cut."""
    mesh, replicas = job.mesh, replica_axes(state, job.mesh)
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
    with building(graph, local.program, startup):
        grads = {}
        for param, piece in steps.gradients.items():
            # The optimizer sums over all replicas, also those that have the same gradient.
            repeats = mesh.count(axis for axis in replicas if axis not in piece.partial)
            grads[param.name] = scaled(local.gradients[param.name], 1 / repeats)
        pairs = [(param, grads[param.name]) for param in lamb.params if param.name in grads]
        lamb.optimizer._apply_to_part(part, job.along(replicas), lamb.params, pairs, local.sources)
    return startup
