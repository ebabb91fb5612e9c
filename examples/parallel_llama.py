"""Fine-tunes PaddleNLP's Llama with tensor parallelism and ZeRO stage 3. Run it again to resume."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import launch
import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from safetensors import safe_open
from tokenizers import Tokenizer

import paddle_ext
from paddle_ext import collectives, sharding

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
BY_COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
BY_ROWS = ("o_proj", "down_proj", "embed_tokens")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder, or a name on Hugging Face")
    add("--output", type=Path, default=Path("parallel_llama"), help="for the checkpoint")
    add("--steps", type=int, default=20, help="in all, with those of earlier runs")
    add("--batch", type=int, default=2, help="sequences in a step, over all ranks")
    add("--context", type=int, default=128, help="tokens in a sequence")
    add("--rate", type=float, default=5e-5, help="the learning rate")
    add("--dp", type=int, default=2, help="ranks that divide the batch, and store the weights")
    add("--mp", type=int, default=2, help="ranks that divide each matrix product")
    add("--stock", action="store_true", help="compare: plain Paddle on one device")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.context, args.dp, args.mp) < 1 or args.batch % args.dp:
        parser.error("all counts must be at least 1, and --dp must divide --batch")
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if not Path(args.model).is_dir():
        from huggingface_hub import snapshot_download

        args.model = snapshot_download(args.model, allow_patterns=FILES)
    args.model = Path(args.model)
    if missing := [file for file in FILES if not (args.model / file).is_file()]:
        parser.error(f"{args.model} has no {missing[0]}")
    tokenizer: Any = Tokenizer.from_file(str(args.model / "tokenizer.json"))
    args.tokens = np.array(tokenizer.encode(args.text.read_text("utf-8-sig")).ids, np.int64)
    if len(args.tokens) <= args.context:
        parser.error(f"{args.text} has only {len(args.tokens)} tokens. Give less --context")
    return args


class WithLoss(paddle.nn.Layer):  # type: ignore[misc]
    """Returns only the loss, so that no rank needs all the logits."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        settings = json.loads((folder / "config.json").read_text())
        settings |= {"dtype": "float32", "use_cache": False}
        self.model = LlamaForCausalLM(LlamaConfig(**settings))

    def forward(self, tokens: paddle.Tensor) -> paddle.Tensor:
        logits = self.model(tokens[:, :-1])[0]
        return F.cross_entropy(logits, tokens[:, 1:])


class Pretrained(Mapping[str, Any]):
    """Hugging Face's weights as a `state_dict`. Each is read only when it is asked for."""

    def __init__(self, file: Path, model: WithLoss) -> None:
        self._file = file
        # A tied weight is saved once, under its first name.
        firsts = {id(param): name for name, param in model.named_parameters()}
        self._keys = {
            name: firsts[id(param)].removeprefix("model.").replace("llama.", "model.")
            for name, param in model.state_dict().items()
        }

    def __getitem__(self, name: str) -> Any:
        key = self._keys[name]
        with safe_open(self._file, "numpy") as file:
            values = file.get_tensor(key).astype("float32")
        return values if "embed_tokens" in key else np.ascontiguousarray(values.T)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def mark(model: WithLoss) -> None:
    """Megatron's scheme. An output layer that is not tied is divided by its columns."""
    for name, param in model.named_parameters():
        if (layer := name.split(".")[-2]) in BY_ROWS:
            sharding.constrain(param, ("mp", None))
        elif layer in (*BY_COLUMNS, "lm_head"):
            sharding.constrain(param, (None, "mp"))


def batch_for(step: int, args: argparse.Namespace) -> NDArray[np.int64]:
    """This rank's part. The whole depends on the step alone, and so do the losses."""
    starts = np.random.default_rng(step).integers(len(args.tokens) - args.context, size=args.batch)
    if not args.stock:
        starts = np.split(starts, args.dp)[dist.get_rank() // args.mp]
    batch: NDArray[np.int64] = args.tokens[starts[:, None] + np.arange(args.context + 1)]
    return batch


def train(args: argparse.Namespace) -> None:
    if args.stock:
        model, build_optimizer = WithLoss(args.model), paddle.optimizer.AdamW
    else:
        launch.join_ranks()
        with paddle.LazyGuard():  # so that no rank ever holds the whole model
            model = WithLoss(args.model)
        mark(model)
        ranks = np.arange(args.dp * args.mp).reshape(args.dp, args.mp)
        mesh = dist.ProcessMesh(ranks, dim_names=["dp", "mp"])
        model = sharding.parallelize(model, mesh, data_axis="dp", shard_parameters=True)
        build_optimizer = paddle_ext.DistributedFusedAdamW

    schedule = paddle.optimizer.lr.LinearWarmup(args.rate, 2, args.rate / 3, args.rate)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = build_optimizer(schedule, parameters=model.parameters(), grad_clip=clip)
    if not args.stock and (args.output / "manifest.json").exists():
        optimizer.load(args.output, model)
    else:
        model.set_state_dict(Pretrained(args.model / "model.safetensors", model))

    for step in range(schedule.last_epoch, args.steps):
        loss = model(paddle.to_tensor(batch_for(step, args)))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        mean = collectives.all_reduced(loss.detach(), collectives.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"Step {step + 1}: loss {mean.item():.5f}", flush=True)
    if not args.stock:
        optimizer.save(args.output, model)


def main() -> None:
    args = parse_arguments()
    if args.stock or launch.is_worker():
        train(args)
    else:
        sys.exit(launch.start_workers(args.dp * args.mp, "--model", str(args.model)))


if __name__ == "__main__":
    main()
