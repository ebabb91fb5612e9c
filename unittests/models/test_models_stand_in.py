"""Published model code, converted, against itself in eager mode."""

import paddle
import pytest
from support.paddlenlp_models import FAMILIES, paddleformers_llama, token_ids
from support.stand_in import Twins, assert_close

SHAPES = [(2, 8), (2, 5), (2, 6), (2, 9), (2, 3), (2, 7)]


def test_varying_lengths_with_dropout_take_two_traces(family):
    pair = Twins(family.build)
    for shape in SHAPES:
        pair.step(token_ids(*shape))
    assert [len(each.recompute.layers) for each in pair.reports] == [family.layers] * 2


def test_llama_with_flash_attention_runs_with_its_layers_traced():
    (llama,) = (family for family in FAMILIES if family.name == "Llama")
    pair = Twins(lambda: llama.build(use_flash_attention=True))
    with pytest.warns(UserWarning, match="traces only its sublayers"):
        pair.step(token_ids())
    for shape in SHAPES:
        pair.step(token_ids(*shape))
    recomputed = [each.part for each in pair.reports if each.recompute and each.recompute.layers]
    assert recomputed == ["body.layers.0", "body.layers.1"] * 2


def test_paddleformers_llama_trains_in_two_traces():
    pair = Twins(paddleformers_llama)
    for shape in SHAPES:
        pair.step(token_ids(*shape), labels=token_ids(*shape))
    done = [(len(each.fuse_norms.fused), len(each.recompute.layers)) for each in pair.reports]
    assert done == [(5, 2)] * 2


def test_paddleformers_llama_generates_without_a_trace_for_each_token():
    pair, counts = Twins(paddleformers_llama), []

    @paddle.no_grad()
    def generate(model):
        model.eval()
        ids, cache, logits = token_ids(1, 4), None, []
        for _ in range(12):
            output = model(ids, use_cache=True, past_key_values=cache, return_dict=True)
            ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            logits.append(output.logits)
            counts.append(len(pair.reports))
        return logits

    with pytest.warns(UserWarning, match="traces only its sublayers"):
        assert_close(*pair.both(generate))
    assert counts[1] == counts[-1]
