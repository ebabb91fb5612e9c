"""A pytest plugin for the build in cuda/behind_paddle. Our Python takes its device for a GPU."""

import ctypes
from types import SimpleNamespace

import paddle
from paddle.base import core

from paddle_ext import _devices, _groups

runtime = ctypes.CDLL("libpaddle_ext_runtime.so")


def counters():
    values = (ctypes.c_int64 * 6)()
    runtime.read_counters(values)
    names = ("calls", "launches", "copies", "synchronizations", "allocations", "on_default_stream")
    return dict(zip(names, values, strict=True))


def create_nccl_comm_context(store, key, rank, size):
    assert isinstance(store, core.Store)
    runtime.create_nccl_comm_context(key.encode(), rank, size)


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
core.CommContextManager = SimpleNamespace(
    set_device_id=lambda gpu: None, create_nccl_comm_context=create_nccl_comm_context
)
