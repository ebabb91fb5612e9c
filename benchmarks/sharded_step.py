"""One optimizer step on two ranks, communication included, beside stock Paddle."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from common import bert_base, print_table
from optimizer_step import STOCK_LAMB, Step, build
from ranks import join, median_seconds, repeated

from paddle_ext import DistributedFusedAdamW, DistributedFusedLamb

OURS = "our AdamW"


def stock(cls: Any) -> Step:
    """Sums and does not divide, which is the least that a stock script could do."""
    optimizer = build(cls, bert_base())

    def step() -> None:
        for param in optimizer._parameter_list:
            dist.all_reduce(param.grad)
        optimizer.step()

    return step


def main() -> None:
    join(2)
    contenders = {
        OURS: build(DistributedFusedAdamW, bert_base()).step,
        "our AdamW, bfloat16": build(DistributedFusedAdamW, bert_base(), "bfloat16").step,
        "our LAMB": build(DistributedFusedLamb, bert_base()).step,
        "Paddle's all_reduce and AdamW": stock(paddle.optimizer.AdamW),
        "Paddle's all_reduce and Lamb": stock(STOCK_LAMB),
    }
    times = median_seconds({name: repeated(step) for name, step in contenders.items()}, rounds=7)
    rows = ([name, f"{1e3 * s:.1f}", f"{s / times[OURS]:.2f}x"] for name, s in times.items())
    if dist.get_rank() == 0:
        print_table("BERT-base shapes, 2 ranks of 1 thread", ["step", "ms", "time / ours"], rows)


if __name__ == "__main__":
    main()
