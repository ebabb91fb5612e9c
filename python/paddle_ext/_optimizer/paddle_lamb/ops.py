"""Runs old-IR programs that hold Paddle's own two LAMB ops.

Paddle 3 has removed the update op, and its init op only raises on the CPU. A program keeps their
types, and the copy of it that is run or translated has our ops in their place.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core, executor
from paddle.base.data_feeder import convert_dtype
from paddle.base.framework import OpProtoHolder

from paddle_ext import _ext_ops, _groups, _native, _paddle
from paddle_ext._dispatch import old_ir, stock_names
from paddle_ext._dispatch.schema import Schema
from paddle_ext._paddle import patches

_INIT, _UPDATE = "distributed_fused_lamb_init", "distributed_fused_lamb"
_OURS = {
    _INIT: _ext_ops._distributed_fused_lamb_init_op.schema,
    _UPDATE: _ext_ops._distributed_fused_lamb_op.schema,
}
# Paddle's update op has these only as outputs, though it reads them too.
_READ_OUTPUTS = ("Step", "FP32AccFusedGrad", "FP16AccFusedGrad", "AccStep")
_Type = core.VarDesc.VarType


class _Zeros(NamedTuple):
    beside: str  # a tensor of the same optimizer, whose scope and device it shares
    dtype: str
    size: int | None = None  # or that tensor's
    on_host: bool = False


_accumulators: dict[str, _Zeros] = {}


def patch() -> None:
    if _paddle.PADDLE2:
        return
    _declare_update()
    for name, schema in _OURS.items():
        stock_names.stand_in(name, schema, _replace)


def _declare_update() -> None:
    """So that `append_op` accepts the type. Our slots and attributes include all of Paddle's."""
    protos = OpProtoHolder.instance().op_proto_map
    proto = type(protos[_OURS[_UPDATE].type])()
    proto.CopyFrom(protos[_OURS[_UPDATE].type])
    proto.type = _UPDATE
    for slot in proto.inputs:
        slot.dispensable |= slot.name in _READ_OUTPUTS
    for slot in proto.outputs:
        slot.dispensable |= slot.name in ("StopUpdate", "GradOut")
    _native.register_old_ir_type(_UPDATE)
    protos[_UPDATE] = proto


def _replace(block: Any, position: int) -> None:
    op = block.op(position)
    stock_type = op.type()
    _retype(op, _OURS[stock_type])
    if stock_type == _INIT:
        _adapt_init(block, position)
    else:
        _adapt_update(block, op)


def _retype(op: Any, schema: Schema) -> None:
    op.set_type(schema.type)
    for attribute in schema.attributes:  # whose widths differ between Paddle's versions
        value = op.attr(attribute.name) if op.has_attr(attribute.name) else attribute.default
        old_ir.set_attribute(op, attribute, value)
    for name in [name for name, variables in op.inputs().items() if not variables]:
        op.remove_input(name)


def _unused_buffers(block: Any, op: Any) -> list[str]:
    """Paddle's ops name the buffers of both precisions, even if one has no parameter."""
    dtypes = {_variable(block, name).dtype() for name in op.input("Param")}
    if dtypes == {_Type.FP32}:
        return ["FP16FusedParam", "FP16FusedParamOut", "FP16FusedGrad", "FP16AccFusedGrad"]
    return [] if _Type.FP32 in dtypes else ["FP32FusedGrad", "FP32AccFusedGrad"]


def _adapt_init(block: Any, position: int) -> None:
    op = block.op(position)
    written = {name for before in range(position) for name in block.op(before).output_arg_names()}
    outputs = op.outputs()
    # In PIR an output is a new tensor, which would lose the loss scale that is there already.
    if written.issuperset(scale := op.output("GlobalScale")):
        op.set_output("GlobalScale", [_new_variable(block, f"{scale[0]}.unused")])
    op.infer_shape(block)

    # A GPU's translated program keeps host state only as an op's single result.
    for slot in _OURS[_INIT].outputs:
        if slot.on_host:
            (name,) = op.output(slot.legacy_name)
            source = _new_variable(block, f"{name}.on_host", like=_variable(block, name))
            op.set_output(slot.legacy_name, [source])
            _insert(block, position + 1, "assign", name).set_input("X", [source])

    # Neither PIR nor `static.load` accepts a tensor that nothing has written.
    zeros = {name: [0] for slot in _unused_buffers(block, op) for name in outputs.get(slot, ())}
    for param, grad in zip(op.input("Param"), op.inputs().get("Grad", ()), strict=False):
        if grad not in written:
            zeros[grad] = _variable(block, param).shape()
    for name, shape in zeros.items():
        fill = _insert(block, position, "fill_constant", name)
        fill._set_int64s_attr("shape", shape)
        fill._set_int32_attr("dtype", int(_variable(block, name).dtype()))
        fill.infer_shape(block)


def _adapt_update(block: Any, op: Any) -> None:
    _drop(op, *_unused_buffers(block, op))
    if op.attr("acc_steps") > 1:
        _declare_accumulators(block, op)
    else:
        _drop(op, "FP32AccFusedGrad", "FP16AccFusedGrad", "AccStep")
    outputs = op.outputs()
    for slot in _READ_OUTPUTS:
        if outputs.get(slot):
            op.set_input(slot, outputs[slot])
    if not outputs.get("StopUpdate"):
        op.set_output("StopUpdate", [_new_variable(block, f"{op.output('Step')[0]}.stop_update")])
    op.set_output("GradOut", op.input("Grad"))
    op._set_bool_attr("adopt_grad", True)
    op.infer_shape(block)
    if op.attr("nranks") > 1 and paddle.distributed.is_initialized():
        _groups.resolve(None)  # which connects the GPUs


def _declare_accumulators(block: Any, op: Any) -> None:
    """Gives the variables of `op` the dtypes that our op needs, and adds the one that it lacks.

    Paddle's kernel allocates them at its first call, so no startup program does. Their size is
    known only once that has run, so they enter the scope just before an executor is made.
    """
    if not _accumulators:
        patches.wrap(executor._StandaloneExecutor, "__init__", _fill_scope)

    def want(slot: str, beside: str, dtype: Any, size: int | None = None) -> None:
        if not (names := op.outputs().get(slot)):
            raise ValueError(f"distributed_fused_lamb: acc_steps > 1 needs the output {slot}")
        variable = _variable(block, names[0]) or block.var(names[0].encode())
        variable.set_dtype(dtype)
        variable.set_shape([size or -1])
        variable.set_persistable(True)
        _accumulators[names[0]] = _Zeros(beside, convert_dtype(dtype), size, slot == "AccStep")

    for precision in ("FP32", "FP16"):
        for flat in op.inputs().get(f"{precision}FusedGrad", ()):
            own = _variable(block, flat).dtype()
            dtype = _Type.FP32 if op.attr("use_master_acc_grad") else own
            want(f"{precision}AccFusedGrad", flat, dtype)
    (moment,) = op.input("Moment1")
    want("AccStep", moment, _Type.INT64, 1)
    has_grad = [f"{op.output('AccStep')[0]}.has_grad"]
    op.set_input("AccHasGrad", has_grad)
    op.set_output("AccHasGrad", has_grad)
    want("AccHasGrad", moment, _Type.BOOL, len(op.input("Param")))


def _fill_scope(stock: Any, self: Any, place: Any, plan: Any, scope: Any) -> None:
    for name, zeros in _accumulators.items():
        if (beside := _tensor(scope, zeros.beside)) is None:
            continue
        shape = [zeros.size] if zeros.size else beside.shape()
        if (present := _tensor(scope, name)) is None or present.shape() != shape:
            home = paddle.CPUPlace() if zeros.on_host else place
            variable = scope.find_var(name) or scope.var(name)
            variable.get_tensor().set(np.zeros(shape, zeros.dtype), home)
    stock(self, place, plan, scope)


def _tensor(scope: Any, name: str) -> Any:
    variable = scope.find_var(name)
    return variable.get_tensor() if variable and variable.get_tensor()._is_initialized() else None


def _insert(block: Any, position: int, op_type: str, output: str) -> Any:
    op = block._insert_op(position)
    op.set_type(op_type)
    op.set_output("Out", [output])
    op.check_attrs()  # which sets the defaults
    return op


def _drop(op: Any, *slots: str) -> None:
    for slot in slots:
        op.remove_input(slot)
        op.remove_output(slot)


def _variable(block: Any, name: str) -> Any:
    return block.find_var_recursive(name.encode())


def _new_variable(block: Any, name: str, like: Any = None) -> str:
    variable = block.var(name.encode())
    if like is not None:
        variable.set_shape(like.shape())
        variable.set_dtype(like.dtype())
    return name
