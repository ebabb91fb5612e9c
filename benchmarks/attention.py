"""Attention's forward plus backward beside PyTorch's fused kernel and stock Paddle."""

from __future__ import annotations

import argparse
import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from common import median_ms, print_table

import paddle_ext

THREADS = int(os.environ["OMP_NUM_THREADS"])  # which importing Paddle sets


class Case(NamedTuple):
    batch: int
    length: int
    heads: int
    size: int
    shared: int = 0  # the heads of k and v, if they are fewer
    causal: bool = True
    dropout: float = 0.0
    padded: bool = False


CASES = {
    "causal": Case(2, 128, 12, 64),
    "causal, small heads": Case(2, 512, 8, 32),
    "causal, dropout 0.1": Case(4, 256, 4, 64, dropout=0.1),
    "causal, 3 heads of keys": Case(1, 1024, 9, 64, shared=3),
    "causal, long": Case(1, 4096, 2, 64),
    "no mask": Case(2, 512, 4, 64, causal=False),
    "padded by 0 to 3/4": Case(4, 256, 12, 64, causal=False, padded=True),
}


def arrays(case: Case) -> tuple[list[Any], Any]:
    """q, k, v and the result's gradient, and then the mask."""
    random, shared = np.random.default_rng(0), case.shared or case.heads
    tensors = [
        random.standard_normal((case.batch, case.length, heads, case.size), np.float32)
        for heads in (case.heads, shared, shared, case.heads)
    ]
    lengths = case.length * np.arange(1, case.batch + 1).reshape(-1, 1, 1, 1) // case.batch
    return tensors, np.arange(case.length) < lengths if case.padded else None


def in_paddle(function: Callable[..., Any], case: Case) -> Callable[[], object]:
    tensors, mask = arrays(case)
    *inputs, out_grad = (paddle.to_tensor(a, stop_gradient=False) for a in tensors)
    settings = (mask if mask is None else paddle.to_tensor(mask), case.dropout, case.causal)
    return lambda: paddle.grad([function(*inputs, *settings)], inputs, [out_grad])


def in_torch(case: Case) -> Callable[[], object]:
    import torch

    torch.set_num_threads(THREADS)
    tensors, mask = arrays(case)
    *inputs, out_grad = (torch.tensor(a).transpose(1, 2).requires_grad_() for a in tensors)
    settings = (mask if mask is None else torch.tensor(mask), case.dropout, case.causal)
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda: torch.autograd.grad(
        attend(*inputs, *settings, enable_gqa=bool(case.shared)), inputs, out_grad
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    rows = []
    for name, case in CASES.items():
        contenders = {
            "paddle_ext.attention": in_paddle(paddle_ext.attention, case),
            **({"PyTorch": in_torch(case)} if importlib.util.find_spec("torch") else {}),
            "Paddle": in_paddle(paddle.nn.functional.scaled_dot_product_attention, case),
        }
        times = median_ms(contenders, rounds, seconds=0.15)
        title = f"{' x '.join(map(str, case[:4]))}, {name}"
        rows.append([title, *(f"{ms:.1f}" for ms in times.values())])
    print_table(f"Attention, {THREADS} thread(s)", ["ms", *times], rows)


if __name__ == "__main__":
    main()
