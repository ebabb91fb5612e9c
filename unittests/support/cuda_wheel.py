"""Makes Paddle's Python choose the ops that it chooses in a CUDA wheel. They still run on the CPU.

`make test-cuda-wheel` sets PADDLE_EXT_AS_CUDA_WHEEL=1 for the tests marked `cuda_wheel`, and ranks
inherit it. A single test can use `imitated()` instead.
"""

import contextlib
import importlib
from unittest import mock

import paddle

# Only these are told. The rest of Paddle, and our package, would go on to ask for a GPU.
BRANCHING = (
    "paddle.nn.functional.common",  # linear
    "paddle.compat.nn.functional",  # linear
    "paddle.tensor.stat",  # var and std
)


class _Paddle:
    def __init__(self, **replaced):
        vars(self).update(replaced)

    def __getattr__(self, name):
        return getattr(paddle, name)


@contextlib.contextmanager
def imitated(with_cuda=True):
    """Without CUDA, it is the CPU wheel's graphs, also inside the mode."""
    told = _Paddle(is_compiled_with_cuda=lambda: with_cuda)
    with contextlib.ExitStack() as stack:
        for name in BRANCHING:
            with contextlib.suppress(ModuleNotFoundError):  # in an older Paddle
                module = importlib.import_module(name)
                stack.enter_context(mock.patch.object(module, "paddle", told))
        yield
