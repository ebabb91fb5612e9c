"""Trains a character-level GPT as a static PIR graph on several ranks, then writes some text."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import launch
import numpy as np
import paddle
import paddle.distributed as dist
from gpt import GPT
from paddle import static
from progress import progress_bar

import paddle_ext

CONTEXT = 32
BATCH = 16  # sequences on each rank


def help_topics() -> str:
    """Python's own documentation, without the rules that draw its headings and tables."""
    return re.sub(r"[-+=*|]{4,}", " ", "\n".join(topics.values()))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file (default: Python's own help topics)"
    )
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--terminal", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps < 1 or args.ranks < 1:
        parser.error("--steps and --ranks must be at least 1")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else help_topics()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    args.corpus = " ".join(text.split())
    if len(args.corpus) <= CONTEXT:
        parser.error(f"{args.text} is too short: it needs more than {CONTEXT} characters")
    return args


def train(args: argparse.Namespace) -> None:
    dist.init_parallel_env()
    paddle.enable_static()
    alphabet, data = np.unique(list(args.corpus), return_inverse=True)

    model = GPT(len(alphabet), CONTEXT, width=96, heads=4, layers=2)
    logits = model(static.data("tokens", [-1, CONTEXT], "int64"))
    names = paddle.pir.IrMapping()
    predict = static.default_main_program().clone(names)
    loss = paddle.nn.functional.cross_entropy(logits, static.data("next", [-1, CONTEXT], "int64"))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.015, T_max=args.steps)
    optimizer = paddle_ext.DistributedFusedLamb(
        schedule,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
        exclude_from_weight_decay_fn=lambda param: len(param.shape) == 1,
    )
    optimizer.minimize(loss)

    executor = static.Executor()
    executor.run(static.default_startup_program())
    random = np.random.default_rng(dist.get_rank())
    losses = []
    with progress_bar(args.steps, args.terminal) as bar:
        for _ in range(args.steps):
            starts = random.integers(len(data) - CONTEXT, size=(BATCH, 1))
            batch = data[starts + np.arange(CONTEXT + 1)]
            feed = {"tokens": batch[:, :-1], "next": batch[:, 1:]}
            losses.append(executor.run(feed=feed, fetch_list=[loss])[0].item())
            schedule.step()
            bar.set_postfix_str(f"loss {np.mean(losses[-20:]):.3f}", refresh=False)
            bar.update()

    if dist.get_rank() == 0:
        print(f"\nThe loss fell from {losses[0]:.2f} to {np.mean(losses[-20:]):.2f}. A sample:\n")
        tokens = list(data[:CONTEXT])
        for _ in range(400):
            feed = {"tokens": np.array([tokens[-CONTEXT:]])}
            scores = executor.run(predict, feed, [names.look_up(logits)])[0][0, -1]
            tokens.append(np.argmax(scores / 0.7 + random.gumbel(size=scores.shape)))
        print("".join(alphabet[tokens]), flush=True)


if __name__ == "__main__":
    arguments = parse_arguments()
    if launch.is_worker():
        train(arguments)
    else:
        sys.exit(launch.start_workers(arguments.ranks))
