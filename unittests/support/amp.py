import contextlib
import importlib
from unittest import mock

import paddle
from paddle.base import framework


class _OnGpu:
    """Dygraph's tracer, but for its place."""

    _expected_place = mock.Mock(is_xpu_place=lambda: False, is_custom_place=lambda: False)

    def __getattr__(self, name):
        return getattr(framework._dygraph_tracer(), name)

    def __setattr__(self, name, value):
        setattr(framework._dygraph_tracer(), name, value)


@contextlib.contextmanager
def auto_cast(**options):
    """The real one, which on the CPU would turn itself off. Here it is told that it has a GPU.

    Paddle's own ops still compute in float32 on CPU tensors in dygraph, but are cast in a graph.
    """
    module = importlib.import_module("paddle.amp.auto_cast")
    with contextlib.ExitStack() as stack:
        with (
            mock.patch.object(module, "_dygraph_tracer", return_value=_OnGpu()),
            mock.patch.object(module, "_is_gpu_float16_supported"),
            mock.patch.object(module, "_is_gpu_bfloat16_supported"),
        ):
            stack.enter_context(paddle.amp.auto_cast(**options))
        yield
