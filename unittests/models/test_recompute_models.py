"""Recompute on PaddleNLP's models."""

import paddle
import pytest
from support.paddlenlp_models import token_ids
from support.transformers import one_thread

import paddle_ext


@one_thread()
def train(family, **options):
    model = paddle_ext.to_static(family.build(), **options)
    model.train()
    model(token_ids()).backward()
    gradients = [p.grad.numpy().tobytes() for p in model.parameters() if p.grad is not None]
    return gradients, model.forward.reports[-1].recompute


def check(family, recompute, compare=True, **options):
    gradients, report = train(family, recompute=recompute, **options)
    assert len(report.layers) == family.layers
    assert [(layer.recomputed, layer.kept) for layer in report.layers] == [
        (True, ())
    ] * family.layers
    if compare:
        assert gradients == train(family, recompute=False, **options)[0]
    return report


def test_every_layer_is_recomputed(family):
    # A second trace is slow, so the slow test compares the others' gradients.
    report = check(family, True, compare=family.name == "Mistral", fuse_norms=False)
    assert report.peak_bytes < report.peak_bytes_before
    assert all(layer.saved_bytes > 0 for layer in report.layers)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [True, "selective"])
def test_with_fused_norms(family, recompute):
    check(family, recompute, fuse=recompute != "selective")  # fused attention holds no scores


@pytest.mark.slow
def test_dynamic_sizes_predict_as_static_ones(family, monkeypatch):
    # Only fixed sizes could show that rotary has few rows, and both graphs must be the same.
    monkeypatch.setattr("paddle_ext.passes.fusions.formula.gain._FEW_ROWS", -1)
    spec = [paddle.static.InputSpec([None, None], "int64", "ids")]
    dynamic = check(family, {"feed_shapes": {"ids": token_ids().shape}}, input_spec=spec)
    assert dynamic.peak_bytes == pytest.approx(train(family)[1].peak_bytes, rel=0.1)
