"""The training steps of training_step.py in PyTorch, with its fused attention and AdamW."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from typing import Any

import torch
from step_workloads import (
    DECAY,
    NORM_EPSILON,
    RATE,
    Trainer,
    Workload,
    initial_weight,
    rotary_tables,
)
from torch import Tensor, nn
from torch.nn import functional

PADDLE_NAMES = {
    r"^model\.(model\.|bert\.)?": "",
    r"encoder\.layer\.": "encoder.layers.",
    r"attention\.self\.(.)[a-z]+": r"self_attn.\1_proj",
    r"attention\.output\.dense": "self_attn.out_proj",
    r"intermediate\.dense": "linear1",
    r"output\.dense": "linear2",
    r"transform\.dense": "transform",
}


def heads_of(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return attended.transpose(1, 2).flatten(2)


class GPTBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, inner, self.heads = workload.width, workload.inner, workload.heads
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, NORM_EPSILON) for _ in range(2))
        self.attn, self.mlp = (
            nn.ModuleDict(
                {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
            ),
            nn.ModuleDict({"c_fc": nn.Linear(width, inner), "c_proj": nn.Linear(inner, width)}),
        )
        self.drop = nn.Dropout(workload.dropout)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attn.c_attn(self.ln_1(x)).chunk(3, -1)
        x = x + self.drop(self.attn.c_proj(attend(*(heads_of(each, self.heads) for each in parts))))
        inner = functional.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh")
        return x + self.drop(self.mlp.c_proj(inner))


class LlamaBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, inner, self.heads = workload.width, workload.inner, workload.heads
        self.ln_1, self.ln_2 = (nn.RMSNorm(width, NORM_EPSILON) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)
        self.cos, self.sin = map(torch.from_numpy, rotary_tables(workload))

    def rotated(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        normed = self.ln_1(x)
        q, k, v = (heads_of(linear(normed), self.heads) for linear in (self.q, self.k, self.v))
        x = x + self.o(attend(self.rotated(q), self.rotated(k), v))
        normed = self.ln_2(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.is_gpt, width = workload.family == "gpt", workload.width
        block, norm = (GPTBlock, nn.LayerNorm) if self.is_gpt else (LlamaBlock, nn.RMSNorm)
        self.wte = nn.Embedding(workload.words, width)
        self.h = nn.Sequential(*(block(workload) for _ in range(workload.layers)))
        self.ln_f = norm(width, NORM_EPSILON)
        if self.is_gpt:
            self.wpe = nn.Embedding(workload.length, width)
        else:
            self.head = nn.Linear(width, workload.words, bias=False)

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe.weight if self.is_gpt else self.wte(tokens)
        weight = (self.wte if self.is_gpt else self.head).weight
        logits = functional.linear(self.ln_f(self.h(x)), weight)
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten())


class LibraryModel(nn.Module):  # type: ignore[misc]
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        import transformers

        family, self.is_causal = workload.family, workload.family != "Bert"
        config = getattr(transformers, f"{family}Config")(**workload.library_config())
        task = "ForCausalLM" if self.is_causal else "ForMaskedLM"
        self.model = getattr(transformers, family + task)(config)

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        shifted = {"shift_labels": following} if self.is_causal else {}
        return self.model(input_ids=tokens, labels=following, **shifted).loss


def paddle_name(name: str) -> str:
    """The same name gives the same initial weight."""
    for pattern, replacement in PADDLE_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated() -> int:
    """PyTorch keeps no count on the CPU, but takes its tensors from malloc."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = MallocInfo
    mapped, in_heap = 4, 7  # hblkhd and uordblks in glibc's malloc.h
    counts = ask().counts
    return int(counts[mapped] + counts[in_heap])


def build(workload: Workload) -> Any:
    model = (LibraryModel if workload.is_from_library else Model)(workload)
    for name, parameter in model.named_parameters():
        is_transposed = parameter.ndim == 2 and not re.search("wte|wpe|embed", name)
        values = parameter.data.T if is_transposed else parameter.data
        values.copy_(torch.from_numpy(initial_weight(paddle_name(name), values.shape)))
    return model


def trainer(workload: Workload, compiles: bool) -> Trainer:
    model = build(workload)
    return stepping(model, torch.compile(model) if compiles else model)


def stepping(model: nn.Module, run: Callable[..., Tensor]) -> Trainer:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)

    def update(loss: Tensor) -> float:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return Trainer(lambda *batch: run(*map(torch.from_numpy, batch)), update, allocated)
