"""Keeps the process as small as its tensors; `runtime/host_allocator.h` says why it is not."""

import paddle

from paddle_ext import _native


def keep_compact() -> None:
    if paddle.get_device() == "cpu":
        _native.use_host_arena()
