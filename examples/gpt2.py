"""GPT-2 in plain Paddle, with the parameter names of its published checkpoints."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, nn
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# Other values describe models that have the same weights, but compute something else.
_ASSUMED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Config:
    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float = 1e-5


class Attention(nn.Layer):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.head_width = config.n_head, config.n_embd // config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = (
            part.reshape([0, 0, self.heads, self.head_width]).transpose([0, 2, 1, 3])
            for part in paddle.split(self.c_attn(x), 3, axis=-1)
        )
        scores = paddle.matmul(query * self.head_width**-0.5, key, transpose_y=True)
        attended = paddle.matmul(nn.functional.softmax(scores + mask), value)
        return self.c_proj(attended.transpose([0, 2, 1, 3]).flatten(2))


class Block(nn.Layer):  # type: ignore[misc]
    def __init__(self, config: Config, dropout: float) -> None:
        super().__init__()
        width = config.n_embd
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, config.layer_norm_epsilon) for _ in range(2))
        self.attn = Attention(config)
        self.mlp = nn.Sequential(
            ("c_fc", nn.Linear(width, 4 * width)),
            ("act", nn.GELU(approximate=True)),
            ("c_proj", nn.Linear(4 * width, width)),
        )
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), mask))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(nn.Layer):  # type: ignore[misc]
    def __init__(self, config: Config, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.LayerList(Block(config, dropout) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        """The mean loss of predicting `following`."""
        length = tokens.shape[1]
        x = self.wte(tokens) + self.wpe(paddle.arange(length))
        mask = paddle.triu(paddle.full([length, length], -1e9), 1)
        for block in self.h:
            x = block(x, mask)
        logits = paddle.matmul(self.ln_f(x), self.wte.weight, transpose_y=True)
        return nn.functional.cross_entropy(logits, following)


def read_config(folder: Path) -> Config:
    file = folder / "config.json"
    try:
        stated = dict(json.loads(file.read_text("utf-8")))
        if (stated.get("model_type"), stated.get("activation_function")) != ("gpt2", "gelu_new"):
            raise ValueError("it must have the model_type gpt2 and the activation gelu_new")
        for key, value in _ASSUMED.items():
            if stated.get(key, value) != value:
                raise ValueError(f"{key} must be {json.dumps(value)}")
        return Config(**{f.name: stated[f.name] for f in fields(Config) if f.name in stated})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} does not describe a GPT-2 model: {error}") from None


def check_weights(folder: Path) -> None:
    """Reads only the file's header."""
    path = folder / "model.safetensors"
    with paddle.LazyGuard():
        model = GPT2(read_config(folder))
    try:
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(key) for name, key in _keys(file).items()}
            shapes = {name: part.get_shape() for name, part in parts.items()}
            dtypes = {name: part.get_dtype() for name, part in parts.items()}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or only partly downloaded: {error}") from None
    for name, parameter in model.named_parameters():
        if shapes.get(name) != (wanted := list(parameter.shape)):
            raise ValueError(f"{path} has no {name} of shape {wanted}, which config.json implies")
        if dtypes[name] not in ("F16", "F32", "F64"):
            raise ValueError(f"{path} has {name} as {dtypes[name]}; convert it to F32 or F16")


def load(folder: Path, dropout: float = 0.0) -> GPT2:
    model = GPT2(read_config(folder), dropout)
    with safe_open(folder / "model.safetensors", "numpy") as file:
        keys = _keys(file)
        for name, parameter in model.named_parameters():
            parameter.set_value(file.get_tensor(keys[name]).astype("float32"))
    return model


def save(model: GPT2, source: Path, folder: Path) -> None:
    """As a folder like `source`, which the model was loaded from."""
    folder.mkdir(exist_ok=True)
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(source / name, folder / name)
    weights = {name: parameter.numpy() for name, parameter in model.named_parameters()}
    save_file(weights, partial := folder / "model.partial", {"format": "pt"})
    shutil.copymode(folder / "config.json", partial)  # save_file lets only its owner read it
    partial.replace(folder / "model.safetensors")


def _keys(file: Any) -> dict[str, str]:
    """The file's, by our names."""
    return {key.removeprefix("transformer."): key for key in file.keys()}  # noqa: SIM118
