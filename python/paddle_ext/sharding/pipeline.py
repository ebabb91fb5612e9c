"""Runs the stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext import _pir

from .mesh import Mesh
from .rules import rule_of
from .run.plan import Plan, Stages
from .stages import check, contractions, lower, sums, training
from .stages.explicit import make_explicit
from .stages.propagate import propagate
from .stages.read import MarkedGraph
from .stages.source import Source


def partition(
    program: paddle.static.Program,
    mesh: paddle.distributed.ProcessMesh,
    fetch_list: Sequence[paddle.pir.Value],
    startup_program: paddle.static.Program | None = None,
    optimizer: paddle.optimizer.Optimizer | None = None,
) -> Plan:
    """Plans how the ranks of `mesh` run a single-device program, which is left as it is.

    In a job, every rank calls this. A lone process may plan for any mesh, but not run the plan.

    Args:
        program: A PIR program, some of whose tensors are marked with `constrain`.
        mesh: Its axes are those that the marks name.
        fetch_list: What `plan.run` returns. With an optimizer, the first is the loss.
        startup_program: What initialises the parameters. By default, Paddle's default one.
        optimizer: Makes each run a training step. Do not call its `minimize` as well.
    """
    if isinstance(program, paddle.nn.Layer):
        raise TypeError("partition takes a static program. For a Layer, use sharding.parallelize")
    _pir.require_program(program, "partition")
    grid = Mesh.of(mesh)
    default = paddle.pir.core.default_startup_program
    startup = default() if startup_program is None else startup_program
    _pir.require_program(startup, "partition's startup_program")
    _pir.settle(program)
    fetches = _fetches(program, fetch_list)
    check.require_partitionable(program, fetches)

    source = Source(program)
    contractions.restore(source.copy)
    fused = None
    if optimizer is not None:
        training.require_usable(optimizer, program, fetches[0])
        startup, fused = training.add(optimizer, source, fetches[0], startup)
    copies = list(map(source.in_copy, fetches))
    graph = MarkedGraph(source.copy, grid, copies, fused.gradients if fused else ())
    rules = {node: rule_of(node) for node in graph.nodes if not node.is_input}
    shardings = propagate(graph, rules, grid)
    explicit = make_explicit(graph, rules, shardings, grid)
    merged = sums.merge(explicit)
    if fused:
        replicas = grid.replicating(shardings[t] for t in graph.inputs if t.persistent)
        merged = sums.leave_to_optimizer(merged, replicas)
    stages = Stages(graph, rules, shardings, explicit, lower.lower(merged))
    plan = Plan(grid, source, stages, startup, fused)
    source.note_planned()
    return plan


def _fetches(program: _pir.Program, fetch_list: Any) -> list[_pir.Value]:
    if isinstance(fetch_list, paddle.pir.Value):
        fetch_list = [fetch_list]
    if not isinstance(fetch_list, (list, tuple)) or not fetch_list:
        raise TypeError(f"fetch_list must be a list of at least one tensor, got {fetch_list!r}")
    own = {_pir.key(value) for op in program.global_block().ops for value in op.results()}
    fetches = []
    for index, item in enumerate(fetch_list):
        if not isinstance(item, paddle.pir.Value):
            raise TypeError(f"fetch_list[{index}] must be a tensor, got a {type(item).__name__}")
        value = _pir.current(program, item)
        if _pir.key(value) not in own or not value.is_dense_tensor_type():
            raise ValueError(
                f"fetch_list[{index}] is not a dense tensor of the program's top block"
            )
        fetches.append(value)
    return fetches
