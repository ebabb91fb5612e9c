"""One LAMB step on two ranks, communication included, beside stock Paddle."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from common import bert_base, parameters, print_table
from lamb_step import OURS, Step, ours
from ranks import join, median_seconds, repeated


def stock(clip: Any = None) -> Step:
    """Sums and does not divide, which is the least that a stock script could do."""
    params = parameters(bert_base())
    optimizer = paddle.optimizer.Lamb(1e-3, parameters=params, grad_clip=clip, always_adapt=True)

    def step() -> None:
        for param in params:
            dist.all_reduce(param.grad)
        optimizer.step()

    return step


def main() -> None:
    join(2)
    contenders = {
        OURS: ours(bert_base()).step,
        "paddle_ext, bfloat16": ours(bert_base(), "bfloat16").step,
        "paddle.distributed.all_reduce, then paddle.optimizer.Lamb": stock(),
        "the same, clip on": stock(paddle.nn.ClipGradByGlobalNorm(1.0)),
    }
    times = median_seconds({name: repeated(step) for name, step in contenders.items()}, rounds=7)
    rows = ([name, f"{1e3 * s:.1f}", f"{s / times[OURS]:.2f}x"] for name, s in times.items())
    if dist.get_rank() == 0:
        print_table("BERT-base shapes, 2 ranks of 1 thread", ["step", "ms", "time / ours"], rows)


if __name__ == "__main__":
    main()
