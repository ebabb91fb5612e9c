"""Makes Paddle's Python choose the ops that it chooses in a CUDA wheel. They still run on the CPU.

PADDLE_EXT_AS_CUDA_WHEEL=1 does so for all tests, also on ranks, and `imitated()` within one.
"""

import contextlib
import ctypes
import importlib
from unittest import mock

import paddle

# Only these are told. The rest of Paddle, and our package, would go on to ask for a GPU.
BRANCHING = (
    "paddle.nn.functional.common",  # linear
    "paddle.compat.nn.functional",  # linear
    "paddle.tensor.stat",  # var and std
)
GPU_OPS = """flash_attn flash_attn_v3 flashmask_attention memory_efficient_attention rms_norm
    fused_rms_norm_ext fused_rotary_position_embedding fused_softmax_mask_upper_triangle
    flash_attn_qkvpacked min_with_index max_with_index"""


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


def declare_gpu_ops(library, in_bfloat16=False):
    for name in GPU_OPS.split():
        for op in (name, f"{name}_grad"):
            ctypes.CDLL(str(library)).DeclareGpuKernel(op.encode(), in_bfloat16)


def attention(backend, *tensors, **options):
    """As Paddle builds it on a GPU. It picks "flash_attn" for half types, else "mem_efficient"."""
    with mock.patch("paddle.nn.functional.sdpa.select_sdp_for_sdpa", return_value=backend):
        return paddle.nn.functional.scaled_dot_product_attention(*tensors, **options)
