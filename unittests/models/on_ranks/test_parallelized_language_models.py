"""PaddleNLP's language models with Megatron's marks, on batches of varying shape."""

import importlib
from collections import Counter

import numpy as np
import paddle
import pytest
from support.jobs import Job
from support.paddlenlp_models import BY_COLUMNS, BY_ROWS, DROPOUTS, FAMILIES, LAYERS, token_ids
from support.parallelized import (
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    mesh_of,
    twins,
)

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


def with_initializers(name):
    """As docs/reference/sharded-parameters.md says."""
    FAMILIES[0].language_model()  # which imports the package
    with importlib.import_module("paddlenlp.transformers.model_utils").no_init_weights():
        model = WithLoss(name)
    for weight in model.parameters():
        if weight.ndim == 2:
            paddle.nn.initializer.Normal(0.0, 0.02)(weight)
    return model


@pytest.mark.slow
@pytest.mark.ranks(Job(2, "models"))
@pytest.mark.parametrize(
    ("name", "build"),
    [(name, WithLoss) for name in ("Bert", "Llama")]
    + [(name, with_initializers) for name in ("Bert", "Llama", "Qwen2")],
)
def test_a_lazy_model_is_that_of_one_device(name, build):
    plain = build(name)
    with paddle.LazyGuard():
        model = build(name)
    has_memory = any(weight._is_initialized() for weight in model.parameters())
    assert has_memory == (build is WithLoss)
    sharding.parallelize(model, mesh_of(2), "dp", shard_parameters=True)
    assert_same_weights(plain, model, atol=0)
    stored, whole = (sum(np.prod(p.shape) for p in each.parameters()) for each in (model, plain))
    assert stored == whole / 2
    backward_both(plain, model, [[ids, ids.flip(1)] for ids in token_ids(4).split(2)])
    assert_same_gradients(plain, model)


@pytest.mark.slow
@pytest.mark.ranks(Job(2, "models"))
def test_generate_calls_the_model_and_a_method_that_copies_weights_is_refused():
    plain, model = twins(FAMILIES[2].language_model, 2, shard_parameters=True)
    options = {"max_new_tokens": 2, "decode_strategy": "greedy_search", "use_cache": True}
    options["attention_mask"] = paddle.ones_like(token_ids())
    expected, found = (each.generate(token_ids(), **options)[0] for each in (plain, model))
    np.testing.assert_array_equal(found.numpy(), expected.numpy())
    with pytest.raises(RuntimeError, match="is used outside"):
        model.resize_token_embeddings(64)
