"""The optimizer in a static graph: PIR or the old IR."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import static
from paddle.base import core
from paddle.framework import in_pir_mode

from paddle_ext import _ext_ops, _host, _pir
from paddle_ext._paddle import identity

from ..arguments.groups import Groups, by_parameter
from ..arguments.settings import Settings
from ..buffers.config import FLAT_BUFFERS, HOST_INPUTS, StateConfig
from ..buffers.shard import Shard
from ..distributed.placement import Part
from ..distributed.ranks import Ranks


class GraphMode:
    """Adds the state to the default startup program, and the update to the default main one."""

    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        groups: Groups,
        params: Sequence[Any],
        params_grads: Sequence[tuple[Any, Any]],
        part: Part | None = None,
        pieces: Mapping[str, Any] | None = None,
    ) -> None:
        """In a `part` of a model, the main program has `pieces` in place of the parameters."""
        grads = _grads_by_name(params_grads)
        listed, holders = {param.name for param in params}, _coalesced()
        params = [*params, *(param for param, _ in params_grads if param.name not in listed)]

        def is_trained(param: Any) -> bool:
            # Another rank's graph may have a gradient that this one lacks.
            may_get_one = ranks.size > 1 and param.name not in holders
            return not param.stop_gradient and (param.name in grads or may_get_one)

        wide = {name for name, grad in grads.items() if _host.dtype_name(grad.dtype) == "float32"}
        infos = tuple(
            groups.info(p, trained=is_trained(p), master_grad=p.name in wide) for p in params
        )
        for info in infos if part is None and ranks.size > 1 else ():
            if info.expert or info.distributed:
                raise ValueError(
                    f"'{info.name}' is marked {'no_sync' if info.expert else 'is_distributed'}, "
                    "which works only in dygraph. In a static graph, use sharding.partition"
                )
        if pieces:
            infos = tuple(
                replace(info, shape=tuple(pieces[info.name].shape), expert=False) for info in infos
            )
        self.config = StateConfig(settings, ranks, infos, part)
        self._pieces = pieces or {}
        self._params = [p for p, info in zip(params, infos, strict=True) if info.trained]
        self._grads = [grads.get(param.name) for param in self._params]
        self.handles: dict[str, Any] = {}
        self.masters: list[Any] = []

    def append(self, learning_rate: Any, scale: Any, skip: Any) -> Any:
        """`scale` is None, a number or a variable. Returns the update op's outputs."""
        config, startup = self.config, static.default_startup_program()
        with static.program_guard(startup, startup):
            initial = self._in_the_startup_program()
            created = config.create([initial[info.name] for info in config.trained], None)
            tensors, self.masters = created.state, created.masters
            initial |= zip((info.name for info in config.trained), created.params, strict=True)
            config.broadcast(list(initial.values()))  # last, so that a bad argument changes nothing
            _keep_only_tails(tensors)
            if isinstance(scale, float):
                tensors["global_scale"] = config.filled([1], "float32", scale)
            self.handles = {name: _keep(config, name, tensor) for name, tensor in tensors.items()}
        inputs = {
            kind: _declare(config, kind, self.handles[kind], tensors[kind]) for kind in tensors
        }
        if scale is not None and not isinstance(scale, float):
            inputs["global_scale"] = scale
            self.handles["global_scale"] = _host.handle_of(scale)

        with as_optimizer():
            grads = _persistent_grads(config, self._params, self._grads)
            inputs |= {"learning_rate": learning_rate, "skip_update": skip, "adopt_grad": True}
            params = [self._pieces.get(param.name, param) for param in self._params]
            result = config.update(params, grads, lr_ratios=config.rates(), **inputs)
            _copy_to_coalesced({info.name for info in config.trained})
        return result

    def shard(self) -> Shard:
        return Shard((self.config, self.handles))

    def master_of(self, name: str, scope: Any) -> Any:
        """A view of a half parameter's master, or None. Outside this rank's shard it is stale."""
        trained = self.config.trained
        index = next((i for i, info in enumerate(trained) if info.name == name and info.half), None)
        if index is None:
            return None
        order, offsets, masters = (
            scope.find_var(self.handles[kind]).get_tensor()
            for kind in ("param_order", "fused_param_offsets", "fp32_fused_param")
        )
        starts = np.array(offsets).tolist()
        # Only the buffer's tail is kept, so its elements are counted from the end.
        begin = starts[np.array(order).tolist().index(index)] - starts[-1] + masters.shape()[0]
        master = masters._slice(begin, begin + math.prod(trained[index].shape))
        master._set_dims(trained[index].shape)
        return master

    def _in_the_startup_program(self) -> dict[str, Any]:
        """By name, the parameters that it trains or broadcasts."""
        reads_all = self._pieces or self.config.ranks.size > 1
        names = [info.name for info in self.config.params if info.trained or reads_all]
        if self._pieces:  # which are in the scope by the time that it runs
            readers = _pir.clone([self._pieces[name].get_defining_op() for name in names], {})
            return {name: op.result(0) for name, op in zip(names, readers, strict=True)}
        block = static.default_startup_program().global_block()
        known = set(_set_in_pir_startup() if in_pir_mode() else block.vars)
        if missing := [name for name in names if name not in known]:
            raise ValueError(
                f"the startup program does not initialise '{missing[0]}'. Call minimize inside the "
                "model's program_guard, or pass it the model's startup_program"
            )
        # In PIR the initialiser's own result cannot feed a list once its name is in the scope.
        read = paddle._pir_ops.parameter if in_pir_mode() else block.var
        return {name: read(name) for name in names}


def parameters_in_order() -> list[Any]:
    """The main program's parameters as they were created, which is how a Layer lists them."""
    params: list[Any] = static.default_main_program().global_block().all_parameters()
    if in_pir_mode():  # which puts each new parameter first
        order = {name: index for index, name in enumerate(_set_in_pir_startup())}
        params.sort(key=lambda param: order.get(param.name, len(order)))
    return params


def _set_in_pir_startup() -> list[str]:
    ops = static.default_startup_program().global_block().ops
    return [op.attrs()["parameter_name"] for op in ops if op.name() == "builtin.set_parameter"]


def _grads_by_name(params_grads: Sequence[tuple[Any, Any]]) -> dict[str, Any]:
    grads = {name: grad for name, grad in by_parameter(params_grads).items() if grad is not None}
    for name, grad in grads.items():
        sparse = grad.is_selected_row_type() if in_pir_mode() else grad.type.name == "SELECTED_ROWS"
        if sparse:
            raise TypeError(
                f"the gradient of '{name}' is sparse, which is not supported; "
                "build its layer with sparse=False"
            )
    return grads


@contextmanager
def as_optimizer() -> Iterator[None]:
    """Marks old-IR ops so that `clone(for_test=True)` drops them."""
    if in_pir_mode():
        yield
    else:
        with static.default_main_program()._optimized_guard([]), static.name_scope("optimizer"):
            yield


def _keep_only_tails(tensors: dict[str, Any]) -> None:
    """Of the flat buffers, Paddle then saves and loads nothing but the masters."""
    masters = tensors["fp16_fused_param"].shape[0] if "fp16_fused_param" in tensors else 0
    for name in FLAT_BUFFERS:
        if name in tensors:
            size = masters if name == "fp32_fused_param" else 0
            tensors[name] = _ext_ops.buffer_tail(tensors[name], size)


def _keep(config: StateConfig, kind: str, tensor: Any) -> str:
    """Makes a startup tensor outlive the run, and returns its name in the scope."""
    on_host = kind in HOST_INPUTS
    if not in_pir_mode() and on_host and len(tensor.op.output_names) > 1:
        # Translation copies it to the device, and then loses one result among an op's several.
        copy = config.filled(tensor.shape, tensor.dtype, on_host=True)
        tensor = paddle.assign(tensor, copy)
    tensor.persistable = True
    if not in_pir_mode():
        return str(tensor.name)
    name = config.unique_name(f"_{kind}")
    paddle._pir_ops.set_persistable_value(tensor, name)
    return name


def _declare(config: StateConfig, kind: str, name: str, like: Any) -> Any:
    """A persistent tensor of the main program."""
    if in_pir_mode():
        # What has no place is copied to the executor's at every run, which would lose updates.
        place = core.Place()
        if kind in HOST_INPUTS:
            place.set_place(paddle.CPUPlace())
        # Not static.data, whose cost grows with the size of the program.
        tensor = paddle._pir_ops.data(name, like.shape, like.dtype, place)
        tensor.persistable = True
        return tensor
    block = static.default_main_program().global_block()
    return block.create_var(
        name=name, shape=like.shape, dtype=like.dtype, persistable=True, stop_gradient=True
    )


def _persistent_grads(
    config: StateConfig, params: Sequence[Any], grads: Sequence[Any]
) -> list[Any]:
    """Persistent, so that backward writes straight into the flat buffer from the second step on."""
    seen = set()
    result = []
    for param, grad in zip(params, grads, strict=True):
        if grad is None:
            grad = config.filled([0], param.dtype)  # which the op takes as no gradient
        elif identity(grad) in seen:
            grad = paddle.assign(grad)
        seen.add(identity(grad))
        grad.persistable = True
        if not in_pir_mode():
            grad.desc.set_need_check_feed(True)  # the one mark that keeps it out of static.save
            startup = static.default_startup_program().global_block()
            startup.create_var(name=grad.name, dtype=grad.dtype, persistable=True)
        result.append(grad)
    return result


def _coalesced() -> dict[str, list[str]]:
    """The names of the views, by the name of the parameter that holds them."""
    if in_pir_mode():
        return {}
    ops = static.default_startup_program().global_block().ops
    return {
        op.output("FusedOutput")[0]: op.input("Input") for op in ops if op.type == "coalesce_tensor"
    }


def _copy_to_coalesced(trained: Collection[str]) -> None:
    """The old IR's RNN layers keep their weights as views of one more parameter.

    The optimizer moves those weights into its own buffer. The extra parameter is still saved, and
    would overwrite them when loaded, so every step copies the weights back to it.
    """
    block = static.default_main_program().global_block()
    for name, views in _coalesced().items():
        if not (block.has_var(name) and any(view in trained for view in views)):
            continue
        whole, parts = block.var(name), [block.var(view) for view in views]
        if math.prod(whole.shape) != sum(math.prod(part.shape) for part in parts):
            raise ValueError(f"'{name}' holds padded views of {views}, which is not supported")
        flat = [paddle.reshape(part, [-1]) for part in parts]
        block.append_op(
            type="concat", inputs={"X": flat}, outputs={"Out": whole}, attrs={"axis": 0}
        )
