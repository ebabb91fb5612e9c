"""Old-IR programs that hold Paddle's own two LAMB ops."""

import runpy

import paddle
from paddle.incubate.optimizer import distributed_fused_lamb as stock_module

# Paddle's class as it is shipped. The one that `import paddle_ext` has mended appends our ops.
UnpatchedLamb = runpy.run_path(stock_module.__file__)["DistributedFusedLamb"]


def op_types(program):
    return [op.type for op in program.global_block().ops]


def reloaded(program):
    return paddle.base.framework.Program.parse_from_string(program.desc.serialize_to_string())
