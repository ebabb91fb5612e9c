"""Runs the stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext import _pir
from paddle_ext._optimizer.lamb import DistributedFusedLamb

from . import graph
from .mesh import Mesh
from .rules import lookup as rules
from .run.plan import Plan, Stages
from .run.source import Source
from .stages import effects, lower, sums, training
from .stages.explicit import make_explicit
from .stages.propagate import propagate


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
    _pir.require_program(program, "partition")
    grid = Mesh.of(mesh)
    if startup_program is None:
        startup_program = paddle.pir.core.default_startup_program()
    _pir.require_program(startup_program, "partition's startup_program")
    _pir.settle(program)
    fetches = _fetches(program, fetch_list)
    effects.require_single_device(program)
    effects.require_no_write_through_views(program, fetches)
    if optimizer is not None:
        training.require_usable(optimizer, program, fetches[0])

    source = Source(program)
    loss, copy, fetches = fetches[0], source.copy, list(map(source.in_copy, fetches))
    lamb, gradients = None, []
    if optimizer is not None:
        with _pir.inserting_after(copy.global_block().back()):
            params = training.parameters(optimizer, program, startup_program)
            if isinstance(optimizer, DistributedFusedLamb):
                lamb = training.Lamb(optimizer, params)
            else:  # it adds its state
                startup_program = _copy_of_startup(startup_program)
            with paddle.pir.core.program_guard(copy, startup_program):
                copies, before = list(map(source.in_copy, params)), training.with_state(optimizer)
                gradients = training.add_backward(
                    optimizer, fetches[0], params, copies, startup_program
                )
                training.guard_state(optimizer, loss, before)

    read = graph.read(copy, grid, fetches, gradients)
    found = rules.find(read)
    shardings = propagate(read, found, grid)
    explicit = make_explicit(read, found, shardings, grid)
    merged = sums.merge(explicit)
    if lamb is not None:
        state = {tensor: shardings[tensor] for tensor in read.sources if tensor.persistent}
        merged = sums.leave_to_optimizer(merged, training.replica_axes(state, grid))
    stages = Stages(read, found, shardings, explicit, lower.lower(merged))
    plan = Plan(grid, source, stages, startup_program, lamb)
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


def _copy_of_startup(startup: _pir.Program) -> _pir.Program:
    copy = startup.clone()
    copy.set_parameters_from(startup)
    return copy
