"""A pytest plugin for the build in cuda/behind_paddle. Our Python takes its device for a GPU."""

import ctypes

import paddle

from paddle_ext import _devices, _groups, _native

runtime = ctypes.CDLL("libpaddle_ext_runtime.so")


def counters():
    values = (ctypes.c_int64 * 6)()
    runtime.read_counters(values)
    names = ("calls", "launches", "copies", "synchronizations", "allocations", "on_default_stream")
    return dict(zip(names, values, strict=True))


def define_nccl(group_id: int, nccl_id: bytes, rank: int, size: int) -> None:
    runtime.name_nccl_id(nccl_id, group_id)
    real_define_nccl(group_id, nccl_id, rank, size)


def lending(switch_mode, lend):
    def switch(*arguments):
        ctypes.CDLL("libaccelerator.so").lend_cpu_kernels(lend)
        switch_mode(*arguments)

    return switch


if paddle.get_device().startswith("accelerator"):
    _devices.gpu_of = lambda place: 0 if place.is_custom_place() else None
    paddle.enable_static = lending(paddle.enable_static, lend=True)
    paddle.disable_static = lending(paddle.disable_static, lend=False)
else:
    _devices.gpu_of = lambda place: 0
_groups.dist.get_backend = lambda group: "NCCL"
real_define_nccl, _native.define_nccl = _native.define_nccl, define_nccl
