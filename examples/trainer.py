"""Fine-tunes a Llama on a text file with PaddleFormers' Trainer. Run it again to resume."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import launch
import numpy as np
import paddle
from paddleformers.trainer import Trainer, TrainingArguments, get_last_checkpoint
from paddleformers.transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import paddle_ext


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder, or a name on Hugging Face",
    )
    add("--output", type=Path, default=Path("trained"), help="for the checkpoints")
    add("--steps", type=int, default=100, help="in all, with those of earlier runs")
    add("--context", type=int, default=128, help="tokens in a sequence")
    add("--rate", type=float, default=5e-5, help="the learning rate")
    add("--save-every", type=int, default=20, help="steps between checkpoints")
    add("--ranks", type=int, default=2, help="unless paddle.distributed.launch starts them")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if not Path(args.model).is_dir():
        from huggingface_hub import snapshot_download

        args.model = snapshot_download(args.model, allow_patterns=["*.json", "model*.safetensors"])
    return args


def sequences(args: argparse.Namespace) -> list[Any]:
    """Each has one token more than the context, for the last label."""
    tokens = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text("utf-8-sig"))
    starts = range(0, len(tokens) - args.context, args.context)
    if len(starts) < paddle.distributed.get_world_size():
        sys.exit(f"{args.text} has only {len(tokens)} tokens. Give a longer text or less --context")
    return [np.array(tokens[start : start + args.context + 1]) for start in starts]


def collate(rows: list[Any]) -> dict[str, Any]:
    tokens = np.stack(rows)
    return {
        "input_ids": paddle.to_tensor(tokens[:, :-1]),
        "labels": paddle.to_tensor(tokens[:, 1:]),
    }


def train(args: argparse.Namespace) -> None:
    settings = TrainingArguments(
        output_dir=str(args.output),
        max_steps=args.steps,
        save_steps=args.save_every,
        save_total_limit=2,
        logging_steps=1,
        per_device_train_batch_size=1,
        device=paddle.get_device().partition(":")[0],
        sharding="",  # the optimizer shards its state itself
        amp_master_grad=False,
        remove_unused_columns=False,
        report_to=["none"],
        disable_tqdm=True,
    )
    config = LlamaConfig.from_pretrained(args.model)
    config._attn_implementation, config.fuse_rms_norm = "eager", False  # which the CPU can run
    # The default format shares the reading among the ranks, which needs GPUs.
    model = LlamaForCausalLM.from_pretrained(
        args.model, config=config, dtype="float32", load_checkpoint_format="unified_checkpoint"
    )

    rate = paddle.optimizer.lr.LinearWarmup(args.rate, 5, 0.0, args.rate)
    matrices = {param.name for param in model.parameters() if param.ndim > 1}
    optimizer = paddle_ext.DistributedFusedAdamW(
        rate,
        parameters=model.parameters(),
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
        apply_decay_param_fun=lambda name: name in matrices,
    )
    trainer = Trainer(
        model=model,
        args=settings,
        train_dataset=sequences(args),
        data_collator=collate,
        optimizers=(optimizer, rate),
    )
    optimizer.attach(trainer)
    args.output.mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))


if __name__ == "__main__":
    arguments = parse_arguments()
    if launch.is_worker():
        train(arguments)
    else:
        sys.exit(launch.start_workers(arguments.ranks, "--model", arguments.model))
