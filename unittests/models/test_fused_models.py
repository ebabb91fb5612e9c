import numpy as np
import paddle
import pytest
from support.norm_graphs import kinds
from support.paddlenlp_models import FAMILIES, token_ids

import paddle_ext

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "dropout_rate": 0.0}


def test_every_norm_is_fused_and_a_step_is_unchanged(family):
    reference = family.build(**NO_DROPOUT)
    model = paddle_ext.to_static(family.build(**NO_DROPOUT), recompute=False)
    found, expected = model(token_ids()), reference(token_ids())

    report = model.forward.reports[0].fuse_norms
    assert (len(report.fused), report.skipped) == (family.norms, [])
    assert all(
        entry.has_scale and entry.has_bias == (entry.kind == "layer_norm") for entry in report.fused
    )
    assert not {"layer_norm", "rsqrt", "pow"} & set(kinds(model.forward.main_program))

    np.testing.assert_allclose(found, expected, atol=1e-6)
    paddle.autograd.backward([found, expected])
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        if want.grad is not None:
            np.testing.assert_allclose(got.grad, want.grad, rtol=1e-3, atol=1e-6, err_msg=got.name)


def test_attention_is_fused_at_any_length_and_keeps_its_dropout(family):
    reference, model = family.build(), paddle_ext.to_static(family.build())
    for seed, length in enumerate((8, 9, 12)):
        losses = [(paddle.seed(seed), each(token_ids(2, length)))[1] for each in (model, reference)]
        np.testing.assert_allclose(*losses, atol=1e-6)
        paddle.autograd.backward(losses)
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        if want.grad is not None:
            np.testing.assert_allclose(got.grad, want.grad, rtol=1e-3, atol=1e-6, err_msg=got.name)
    for report in model.forward.reports:
        fused = [each.kind for each in report.fuse.fused].count("attention")
        reasons = {each.reason for each in report.fuse.skipped if each.kind == "attention"}
        if family.name == "T5":  # whose position bias is trained
            assert reasons == {"its mask needs a gradient"}
        else:
            assert (fused, reasons) == (family.layers, set())


@pytest.mark.parametrize("name", ["Llama", "Qwen2"])
def test_a_language_model_is_traced_whole_and_its_loss_fused_at_any_shape(name):
    (family,) = (each for each in FAMILIES if each.name == name)
    model, reference = family.language_model(), family.language_model()
    loss_of = paddle_ext.to_static(lambda ids, labels: model(ids, labels=labels)[0])
    for shape, ignored in [((2, 8), 3), ((3, 9), 3), ((2, 5), 5)]:
        ids, labels = token_ids(*shape), token_ids(*shape).flip(1)
        labels[:, :ignored] = -100
        losses = [loss_of(ids, labels), reference(ids, labels=labels)[0]]
        np.testing.assert_allclose(*losses, atol=1e-6)
        paddle.autograd.backward(losses)
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        np.testing.assert_allclose(got.grad, want.grad, rtol=1e-3, atol=1e-6, err_msg=got.name)
    assert [(each.part, each.not_traced) for each in loss_of.reports] == [("", None)] * 2
    for report in loss_of.reports:
        assert "linear_cross_entropy" in [each.kind for each in report.fuse.fused]
