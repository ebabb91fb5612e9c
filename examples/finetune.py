"""Fine-tunes a GPT-2 model on a text file. Run it again to resume from its last checkpoint."""

from __future__ import annotations

import argparse
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpt2
import history
import launch
import numpy as np
import origin
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray
from paddle.base import core
from progress import progress_bar
from tokenizers import Tokenizer

import paddle_ext
from paddle_ext import collectives


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file")
    add("--model", default="distilbert/distilgpt2", help="a folder, or a name on Hugging Face")
    add("--output", type=Path, default=Path("finetuned"), help="for the model, checkpoint and plot")
    add("--steps", type=int, default=200, help="in all, with those of earlier runs")
    add("--batch", type=int, default=4, help="sequences in a step, over all ranks")
    add("--context", type=int, default=128, help="tokens in a sequence")
    add("--rate", type=float, default=1e-4, help="the highest learning rate")
    add("--dropout", type=float, default=0.0, help="after attention and the MLP")
    add("--save-every", type=int, default=50, help="steps between checkpoints")
    add("--ranks", type=int, default=2, help="unless paddle.distributed.launch starts them")
    add("--timeout", type=float, default=300, help="seconds to wait for another rank")
    add("--stock", action="store_true", help="compare: plain Paddle, and no checkpoints")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.context, args.save_every, args.ranks) < 1:
        parser.error("--steps, --batch, --context, --save-every and --ranks must be at least 1")
    if args.batch % (ranks := dist.get_world_size() if launch.is_worker() else args.ranks):
        parser.error(f"--batch {args.batch} cannot be divided among {ranks} ranks")
    if not (args.rate >= 0 and 0 <= args.dropout <= 1 and args.timeout > 0):
        parser.error("--rate must be at least 0, --dropout from 0 to 1, and --timeout positive")
    try:
        text = read_text(args.text)  # before a download
        args.model = find_model(args.model)
        if args.context > (config := gpt2.read_config(args.model)).n_positions:
            parser.error(f"--context is at most {config.n_positions} for this model")
        gpt2.check_weights(args.model)
        args.tokens = tokenize(text, args.model / "tokenizer.json", config.vocab_size)
        args.origin = origin.of(args.model, args.tokens)
        if args.model.resolve() == (args.output / "model").resolve():
            parser.error(f"the result would overwrite {args.model}. Give another --output")
        args.resumes = not args.stock and (args.output / "checkpoint/manifest.json").exists()
        if args.resumes:
            origin.require_same(args.output, args.origin)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(args.tokens) <= args.context:
        parser.error(
            f"{args.text} has {len(args.tokens)} tokens, but a sequence takes {args.context + 1}. "
            "Give a longer text or a smaller --context"
        )
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the --output folder {args.output}: {error.strerror}")
    return args


def read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {file} as UTF-8 text: {error}") from None


def find_model(name: str) -> Path:
    if not (folder := Path(name)).is_dir():
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(name, allow_patterns=gpt2.FILES))
        except Exception as error:  # the hub's, its HTTP client's or the disk's
            raise ValueError(
                f"--model {name} is no folder, and Hugging Face did not supply it: {error}"
            ) from None
    if missing := [file for file in gpt2.FILES if not (folder / file).is_file()]:
        raise ValueError(f"{name} has no {missing[0]}. A model needs {', '.join(gpt2.FILES)}")
    return folder


def tokenize(text: str, file: Path, vocabulary: int) -> NDArray[np.int64]:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except ValueError as error:
        raise ValueError(f"{file} is not a tokenizer: {error}") from None
    tokenizer.truncation = tokenizer.padding = None  # which a trainer may have saved with it
    tokens = np.array(tokenizer.compile().encode(text).ids, np.int64)
    if tokens.max(initial=0) >= vocabulary:
        raise ValueError(f"{file} gives the token {tokens.max()}, but the model has {vocabulary}")
    return tokens


def batch_for(step: int, args: argparse.Namespace) -> NDArray[np.int64]:
    """This rank's part. The whole depends on the step alone, and so do the losses."""
    starts = np.random.default_rng(step).integers(len(args.tokens) - args.context, size=args.batch)
    mine = np.split(starts, dist.get_world_size())[dist.get_rank()]
    batch: NDArray[np.int64] = args.tokens[mine[:, None] + np.arange(args.context + 1)]
    return batch


def prepare(model: gpt2.GPT2, schedule: Any, stock: bool) -> tuple[Any, Any]:
    """The model to call and its optimizer: all that differs from a plain Paddle script."""
    matrices = {param.name for param in model.parameters() if param.ndim > 1}
    settings = {
        "parameters": model.parameters(),
        "grad_clip": paddle.nn.ClipGradByGlobalNorm(1.0),
        "apply_decay_param_fun": matrices.__contains__,
    }
    if stock:
        optimizer = paddle.optimizer.AdamW(schedule, **settings)
        return paddle.DataParallel(model) if dist.get_world_size() > 1 else model, optimizer
    return paddle_ext.to_static(model), paddle_ext.DistributedFusedAdamW(schedule, **settings)


def listen_for_stop() -> Callable[[], bool]:
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    return lambda: bool(received)


def take_peak_memory() -> int:
    kind = "host" if paddle.get_device() == "cpu" else "device"
    device = int(paddle.get_device().partition(":")[2] or 0)
    peak: int = getattr(core, f"{kind}_memory_stat_peak_value")("Allocated", device)
    getattr(core, f"{kind}_memory_stat_reset_peak_value")("Allocated", device)
    return peak


def train(args: argparse.Namespace) -> None:
    launch.join_ranks()
    collectives.set_timeout(args.timeout)
    is_first = dist.get_rank() == 0
    model = gpt2.load(args.model, args.dropout)
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(args.rate, T_max=args.steps)
    run, optimizer = prepare(model, schedule, args.stock)

    checkpoint = args.output / "checkpoint"
    if args.resumes:
        optimizer.load(checkpoint, model)
    # Without a step's number, the schedule goes on from its last rate, and that ends at 0.
    schedule.base_lr, schedule.T_max = args.rate, args.steps
    schedule.step(done := schedule.last_epoch)
    logs = [args.output / "paddle_ext.csv", args.output / "stock.csv"]
    if is_first:
        history.restart(logs[args.stock], done)
        if not args.stock:
            origin.record(args.output, args.origin)
        finished = " That is all of --steps; raise it to train on." if done >= args.steps else ""
        print(f"Resuming after step {done}.{finished}" if done else "Starting.", flush=True)

    was_signalled, stop = listen_for_stop(), False
    with progress_bar(args.steps, done) as bar:
        while done < args.steps and not stop:
            start, batch = time.perf_counter(), batch_for(done, args)
            loss = run(paddle.to_tensor(batch[:, :-1]), paddle.to_tensor(batch[:, 1:]))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step(done := done + 1)
            # The ranks get a signal at different moments, but must stop after the same step.
            shared = paddle.to_tensor([loss.item(), float(was_signalled())])
            mean_loss, stop = collectives.all_reduce(shared, collectives.ReduceOp.AVG).tolist()
            if is_first:
                seconds = time.perf_counter() - start
                history.append(logs[args.stock], done, mean_loss, take_peak_memory(), seconds)
            if not args.stock and (stop or done == args.steps or done % args.save_every == 0):
                optimizer.save(checkpoint, model)
            bar.set_postfix_str(f"loss {mean_loss:.3f}", refresh=False)
            bar.update()

    if is_first:
        if not args.stock:
            gpt2.save(model, args.model, args.output / "model")
        history.plot([log for log in logs if log.exists()], args.output / "training.png")
        trained = "" if args.stock else f", and the model in {args.output}/model"
        print(f"\nStep {done}. See {args.output}/training.png{trained}.", flush=True)


if __name__ == "__main__":
    arguments = parse_arguments()
    if launch.is_worker():
        train(arguments)
    else:
        status = launch.start_workers(arguments.ranks, "--model", str(arguments.model))
        if status == launch.INTERRUPTED and not arguments.stock:
            print(f"\nStopped. See {arguments.output}, and run the same command to go on.")
        sys.exit(status)
