"""PaddleNLP's language models with Megatron's marks, on batches of varying shape."""

from collections import Counter

import paddle
import pytest
from support.jobs import Job
from support.paddlenlp_models import BY_COLUMNS, BY_ROWS, DROPOUTS, FAMILIES, LAYERS, token_ids
from support.parallelized import assert_same_gradients, backward_both, twins

from paddle_ext import sharding

COLUMNS, ROWS = (*BY_COLUMNS, "lm_head"), (*BY_ROWS, "embed_tokens", "word_embeddings")


class WithLoss(paddle.nn.Layer):
    def __init__(self, name):
        super().__init__()
        family = next(each for each in FAMILIES if each.name == name)
        dropouts = dict.fromkeys(DROPOUTS, 0.0)
        self.body = family.language_model(ignore_index=-100, **dropouts)
        for path, weight in self.body.named_parameters():
            if weight.ndim == 2 and (layer := path.split(".")[-2]) in COLUMNS + ROWS:
                sharding.constrain(weight, (None, "mp") if layer in COLUMNS else ("mp", None))

    def forward(self, ids, labels):
        return self.body(input_ids=ids, labels=labels)[0]


@pytest.mark.slow
@pytest.mark.ranks(Job(2, "models"))
@pytest.mark.parametrize("name", ["Bert", "GPT", "Llama", "Qwen2"])
def test_the_gradients_are_one_devices_with_megatrons_collectives(name):
    plain, model = twins(lambda: WithLoss(name))
    for shape in [(2, 8), (3, 5), (4, 7)]:
        ids = token_ids(*shape)
        labels = ids.flip(1)
        labels[0, :2] = -100
        backward_both(plain, model, [[ids, labels]])
    assert_same_gradients(plain, model)
    for report in model.forward.reports:
        plan = report.partition
        assert Counter(call.kind for call in plan.collectives) == {
            "all_reduce": 1 + 2 * LAYERS,  # the first is the embedding's
            "all_gather": 1,
        }, plan
        assert "cross_entropy" in plan.collectives[-1].cause
        assert {line.split()[0] for line in str(plan).splitlines() if "replicated" in line} <= {
            "if"
        }
