"""distilgpt2 on real text, with every default, against eager mode and Paddle's own optimizer."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support import ROOT
from support.jobs import Job
from support.ranks import RANK, SIZE

import paddle_ext

pytestmark = [pytest.mark.ranks(Job(2, "distilgpt2")), pytest.mark.slow]

STEPS, MICRO_BATCHES, RATE = 4, 2, 2e-3


def train(model, optimizer, tokens, before_step):
    paddle.seed(RANK)
    choose, losses = np.random.default_rng(RANK), []
    for _ in range(STEPS):
        for _ in range(MICRO_BATCHES):
            starts, length = choose.integers(64, size=(2, 1)), choose.integers(8, 32)
            batch = paddle.to_tensor(tokens[starts + np.arange(length + 1)])
            loss = model(batch[:, :-1], batch[:, 1:])
            (loss / MICRO_BATCHES).backward()
            losses.append(loss.item())
        before_step()
        optimizer.step()
        optimizer.clear_grad()
    return losses


def test_varying_lengths_and_accumulation_give_eager_modes_losses(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import finetune  # which needs packages that only the slow tests install
    import gpt2

    folder = Path(finetune.find_model("distilbert/distilgpt2"))
    text = re.sub(r"\s+", " ", topics["objects"])
    tokens = finetune.tokenize(text, folder / "tokenizer.json", gpt2.read_config(folder).vocab_size)

    model = paddle_ext.to_static(gpt2.load(folder, dropout=0.1))
    optimizer = paddle_ext.DistributedFusedLamb(RATE, parameters=model.parameters())
    found = train(model, optimizer, tokens, lambda: None)
    assert [len(each.recompute.layers) for each in model.forward.reports] == [6, 6]

    @paddle.no_grad()
    def average():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad.scale_(1 / SIZE)

    model = gpt2.load(folder, dropout=0.1)
    optimizer = paddle.optimizer.Lamb(RATE, parameters=model.parameters(), always_adapt=True)
    expected = train(model, optimizer, tokens, average)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert np.mean(found[-2:]) < np.mean(found[:2]) < 6  # a guess among all tokens would give 10.8
