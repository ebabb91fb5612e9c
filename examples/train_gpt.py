"""Trains a character-level GPT on several ranks with all passes on, then writes some text."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import launch
import numpy as np
import paddle
import paddle.distributed as dist
from gpt import GPT, mark_for_tensor_parallelism
from paddle import static
from progress import progress_bar

import paddle_ext
from paddle_ext import passes, sharding

CONTEXT = 32
BATCH = 16  # sequences on each rank along dp
RATE = 0.005  # at its peak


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


def make_mesh() -> dist.ProcessMesh:
    """Ranks along dp share out the batch and the optimizer's state, those along mp the weights."""
    ranks = np.arange(dist.get_world_size())
    split = 2 if ranks.size >= 4 and ranks.size % 2 == 0 else 1
    return dist.ProcessMesh(ranks.reshape(-1, split), dim_names=["dp", "mp"])


def plan_training(model: GPT, mesh: dist.ProcessMesh, schedule: Any) -> sharding.Plan:
    """Writes the step for one device. Then, in this order: fuse, partition, recompute."""
    shape = [BATCH * mesh.get_dim_size("dp"), CONTEXT]
    tokens, following = (
        sharding.constrain(static.data(name, shape, "int64"), ("dp", None))
        for name in ("tokens", "next")
    )
    mark_for_tensor_parallelism(model)
    loss = paddle.nn.functional.cross_entropy(model(tokens), following)
    matrices = {param.name for param in model.parameters() if len(param.shape) > 1}
    optimizer = paddle_ext.DistributedFusedAdamW(
        schedule,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
        apply_decay_param_fun=lambda name: name in matrices,
    )

    norms = passes.fuse_norms(static.default_main_program())
    plan = sharding.partition(static.default_main_program(), mesh, [loss], optimizer=optimizer)
    memory = passes.recompute_layers(plan.program)

    sent = sum(call.bytes for call in plan.collectives) / 2**20
    peak = str(memory).splitlines()[-1]
    say(f"{len(norms.fused)} norms are fused and {len(memory.layers)} layers recomputed. {peak}")
    say(f"{str(plan).splitlines()[0]}: {len(plan.collectives)} collectives, {sent:.1f} MiB a step.")
    return plan


def train(args: argparse.Namespace) -> None:
    launch.join_ranks()
    paddle.enable_static()
    alphabet, data = np.unique(list(args.corpus), return_inverse=True)
    model, mesh = GPT(len(alphabet), CONTEXT, width=96, heads=4, layers=2), make_mesh()
    decay = paddle.optimizer.lr.CosineAnnealingDecay(RATE, T_max=args.steps)
    schedule = paddle.optimizer.lr.LinearWarmup(decay, args.steps // 10 + 1, 0.0, RATE)
    plan = plan_training(model, mesh, schedule)

    plan.initialize(executor := static.Executor())
    random = np.random.default_rng(0)  # every rank passes the whole batch, and the plan cuts it
    losses = []
    with progress_bar(args.steps) as bar:
        for _ in range(args.steps):
            starts = random.integers(len(data) - CONTEXT, size=(BATCH * mesh.shape[0], 1))
            batch = data[starts + np.arange(CONTEXT + 1)]
            (loss,) = plan.run(executor, {"tokens": batch[:, :-1], "next": batch[:, 1:]})
            losses.append(loss.item())
            schedule.step()
            bar.set_postfix_str(f"loss {np.mean(losses[-20:]):.3f}", refresh=False)
            bar.update()
    say(f"\nThe loss fell from {losses[0]:.2f} to {np.mean(losses[-20:]):.2f}. A sample:\n")

    # A second plan has only the ops that its result needs, and shares the first one's weights.
    logits = model(static.data("prompt", [1, CONTEXT], "int64"))[0, -1]
    predict = sharding.partition(static.default_main_program(), mesh, [logits])
    tokens = list(data[:CONTEXT])
    for _ in range(400):
        (scores,) = predict.run(executor, {"prompt": [tokens[-CONTEXT:]]})
        tokens.append(np.argmax(scores / 0.7 + random.gumbel(size=scores.shape)))
    say("".join(alphabet[tokens]))


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    arguments = parse_arguments()
    if launch.is_worker():
        train(arguments)
    else:
        sys.exit(launch.start_workers(arguments.ranks))
