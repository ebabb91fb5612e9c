"""Inputs for examples/finetune.py, and what it leaves behind."""

import json
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import ROOT

SCRIPT = ROOT / "examples" / "finetune.py"
WORDS = "the quick brown fox jumps over a lazy dog".split()  # noqa: SIM905
LAYERS, POSITIONS = 2, 16


def tiny_job(folder, width=32):
    """The arguments that train a random GPT-2 on a text, and its number of parameters."""
    block = {
        "ln_1": (width,),
        "ln_2": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    shapes = {"wte.weight": (len(WORDS), width), "wpe.weight": (POSITIONS, width)}
    for name, shape in {**layers, "ln_f": (width,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.1, shape).astype("f") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")

    config = {"model_type": "gpt2", "activation_function": "gelu_new", "vocab_size": len(WORDS)}
    config |= {"n_positions": POSITIONS, "n_embd": width, "n_head": 2, "n_layer": LAYERS}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="the")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text").write_text(" ".join(WORDS * 20))
    arguments = [SCRIPT, folder / "text", "--model", folder, "--context", POSITIONS]
    return [*map(str, arguments), "--rate", "0.01"], sum(w.size for w in weights.values())


def command(*arguments):
    return [sys.executable, *map(str, arguments)]


def losses(output, run="paddle_ext"):
    file = output / f"{run}.csv"
    rows = file.read_text().split("\n")[1:-1] if file.exists() else []  # the last may be partial
    return [float(row.split(",")[1]) for row in rows]


def wait_for_step(output, step, *jobs):
    deadline = time.monotonic() + 300
    while len(losses(output)) < step:
        assert time.monotonic() < deadline
        assert all(job.poll() is None for job in jobs)
        time.sleep(0.02)
