"""This rank's pieces of the parameters and other persistent tensors, in Paddle's global scope."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
import xxhash

from paddle_ext import _host, _pir
from paddle_ext._host import Array
from paddle_ext._paddle import patches
from paddle_ext._pir import facts
from paddle_ext._pir.dataflow import Tensor
from paddle_ext._pir.partitioned import ORIGIN

from ..mesh import Mesh, Sharding
from .job import Job
from .startup import created_by, parts

_PARAMETERS = "_paddle_ext_parameters"

# How `initialize` cut each tensor, by scope and name. Pieces of two cuts may have the same shape.
_cuts: dict[int, dict[str, tuple[Mesh | None, Sharding]]] = {}


class Stored:
    def __init__(self, state: Mapping[Tensor, Sharding], job: Job) -> None:
        self._state, self._job = state, job
        self._shapes = {
            tensor.name: tuple(job.mesh.local_shape(tensor.shape, sharding, job.place))
            for tensor, sharding in state.items()
        }
        self._cuts = {t.name: (job.mesh if any(cut) else None, cut) for t, cut in state.items()}

    def initialize(self, executor: Any, startup: _pir.Program) -> None:
        """Creates a large tensor only once the one before it has been cut."""
        everyone, created = self._job.everyone, created_by(startup)
        waiting = {tensor.name: tensor for tensor in self._state}
        given = [tensor for tensor in self._state if tensor.name not in created]
        everyone.together(lambda: _require_in_scope(given))
        names = created.intersection(waiting)
        for variable in filter(None, map(_variable, names)):
            variable.get_tensor()._clear()  # it may be a view of an optimizer's flat buffer
        for part in parts(startup) if names else ():
            everyone.together(functools.partial(executor.run, part))
            self._cut([waiting[name] for name in sorted(created_by(part) & names)], executor.place)
        self._cut(given, executor.place)
        _cuts.setdefault(paddle.static.global_scope().raw_address(), {}).update(self._cuts)
        if any(map(any, self._state.values())):
            _guard_executor()

    def _cut(self, tensors: Sequence[Tensor], place: Any) -> None:
        """Keeps this rank's piece of the first rank's values."""
        everyone = self._job.everyone
        sums = everyone.gather(
            [xxhash.xxh3_64_hexdigest(_host.view(t.name).reshape(-1).data) for t in tensors]
        )
        for index, tensor in enumerate(tensors):
            differs = len({checksums[index] for checksums in sums}) > 1
            if differs or any(self._state[tensor]):
                values = _host.view(tensor.name)
                values = everyone.from_first(values) if differs else values
                piece = self._job.piece_of(values, self._state[tensor])
                dense = _variable(tensor.name).get_tensor()
                dense._clear()  # or the piece would keep the memory of the whole
                dense.set(piece, place)

    def require_pieces(self) -> None:
        cuts = _cuts.get(paddle.static.global_scope().raw_address(), {})
        for name, shape in self._shapes.items():
            if cuts.get(name) != self._cuts[name] or not _has_shape(name, shape):
                raise RuntimeError(
                    f"the scope does not hold this plan's piece of '{name}'. Call plan.initialize "
                    "in place of running the startup program, and set weights with "
                    "plan.set_state_dict. Plans that share a parameter must shard it alike"
                )

    def read(self) -> dict[str, Array]:
        self.require_pieces()
        return {
            tensor.name: self._job.joined(_host.view(tensor.name).copy(), tensor.shape, sharding)
            for tensor, sharding in self._state.items()
        }

    def write(self, arrays: Mapping[str, Any]) -> None:
        self.require_pieces()
        tensors = {tensor.name: tensor for tensor in self._state}
        pieces = {}
        for name, given in arrays.items():
            if (tensor := tensors.get(name)) is None:
                raise ValueError(f"the program has no parameter or persistent tensor '{name}'")
            values = np.asarray(given)
            if (values.shape, values.dtype) != (tensor.shape, _host.numpy_dtype(tensor.dtype)):
                raise ValueError(
                    f"'{name}' is {tensor.dtype}{list(tensor.shape)}, "
                    f"but was given as {values.dtype}{list(values.shape)}"
                )
            # A copy, so that a mapping that reads from a file holds one whole array at a time.
            pieces[name] = self._job.piece_of(values, self._state[tensor]).copy()
        with _host.editing():
            for name, piece in pieces.items():
                _host.view(name)[...] = piece


def _require_in_scope(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not _has_shape(tensor.name, tensor.shape):
            raise ValueError(
                f"the startup program does not initialise '{tensor.name}', and the scope does "
                "not have all of it. Pass the model's startup_program to partition"
            )


@functools.cache
def _guard_executor() -> None:
    """Paddle would run the user's own program on this rank's pieces, and often not notice."""
    patches.wrap(paddle.base.executor.Executor, "_run_pir_impl", _run)


def _run(stock: Any, executor: Any, program: Any, *args: Any, **options: Any) -> Any:
    target = paddle.pir.core.default_main_program() if program is None else program
    if isinstance(target, paddle.pir.Program) and not hasattr(target, ORIGIN):
        _require_whole(target, options.get("scope") or paddle.static.global_scope())
    return stock(executor, program, *args, **options)


def _require_whole(program: _pir.Program, scope: Any) -> None:
    cuts, parameters = _cuts.get(scope.raw_address(), {}), _parameters_read_by(program)
    for name in sorted(cuts.keys() & parameters.keys()):
        if cuts[name][0] is None or (variable := scope.find_var(name)) is None:
            continue
        held, wanted = list(variable.get_tensor().shape()), parameters[name]
        if held != wanted:
            raise RuntimeError(
                f"this program needs all of '{name}', {wanted}, but since plan.initialize the "
                f"scope holds only this rank's piece, {held}. Use plan.run, with a second plan "
                "for other results, or run the startup program to start afresh"
            )


def _parameters_read_by(program: _pir.Program) -> dict[str, list[int]]:
    """Their shapes. Kept with the program, as reading its ops may take longer than running them."""
    size, shapes = getattr(program, _PARAMETERS, (None, {}))
    if size != program.num_ops():
        created = created_by(program)
        shapes = {
            name: list(op.result(0).shape)
            for op in program.global_block().ops
            if op.name() == facts.PARAMETER
            and (name := op.str_attr("parameter_name")) not in created
        }
        setattr(program, _PARAMETERS, (program.num_ops(), shapes))
    return shapes


def _variable(name: str) -> Any:
    return paddle.static.global_scope().find_var(name)


def _has_shape(name: str, shape: tuple[int, ...]) -> bool:
    if (variable := _variable(name)) is None:
        return False
    dense = variable.get_tensor()
    return bool(dense._is_initialized()) and tuple(dense.shape()) == shape
