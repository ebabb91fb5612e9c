"""Plans the training step of ever deeper GPTs for 1,024 devices, in one process."""

from __future__ import annotations

import time

import numpy as np
import paddle
from common import example, print_table

import paddle_ext
from paddle_ext import sharding

gpt = example("gpt")
MESH = paddle.distributed.ProcessMesh(np.arange(1024).reshape(128, 8), dim_names=["dp", "mp"])


def plan(layers: int) -> list[str]:
    program, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(program, startup):
        tokens, labels = (
            sharding.constrain(paddle.static.data(name, [1024, 256], "int64"), ("dp", None))
            for name in ("tokens", "labels")
        )
        model = gpt.GPT(vocabulary=50257, context=256, width=12288, heads=96, layers=layers)
        gpt.mark_for_tensor_parallelism(model)
        loss = paddle.nn.functional.cross_entropy(model(tokens), labels)
    start = time.perf_counter()
    made = sharding.partition(program, MESH, [loss], startup, paddle_ext.DistributedFusedLamb())
    seconds = time.perf_counter() - start
    reduces = sum(call.axes == ("mp",) for call in made.collectives)
    return [str(layers), f"{seconds:.2f}", str(reduces)]


if __name__ == "__main__":
    paddle.enable_static()
    rows = [plan(layers) for layers in (12, 48, 96)]
    print_table("partition on a 128 x 8 mesh", ["Layers", "Seconds", "All-reduces over mp"], rows)
