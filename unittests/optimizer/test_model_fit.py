"""paddle.Model saves and resumes on one rank. on_ranks/test_savers.py has several."""

import paddle
import pytest
from support.fitting import Fitting
from support.modes import assert_same, with_amsgrad


@pytest.mark.parametrize("accumulate", [1, 2])
@with_amsgrad
def test_resumes_with_the_losses_of_the_unbroken_run(rule, native_mode, accumulate, tmp_path):
    first, second = (
        Fitting(rule, native_mode, gradient_accumulation_steps=accumulate) for _ in range(2)
    )
    unbroken = first.fit(epochs=2, save_dir=str(tmp_path))
    second.call("load", str(tmp_path / "0"))
    assert_same(second.fit(), unbroken[3:])


@pytest.mark.parametrize("mode", ["dygraph", "old_ir"])
def test_what_paddles_own_save_wrote_still_loads(rule, mode, tmp_path):
    first, second = Fitting(rule, mode), Fitting(rule, mode)
    first.fit()
    with first.running():
        paddle.Model.save.__wrapped__(first.model, str(tmp_path / "stock"))
        saved = first.model._optimizer.grad_norm
    second.call("load", str(tmp_path / "stock"))
    with second.running():
        assert second.model._optimizer.grad_norm == saved > 0


@pytest.mark.parametrize("option", ["reset_optimizer", "skip_mismatch"])
def test_only_the_weights_can_be_loaded(rule, option, tmp_path):
    first, second = Fitting(rule, "dygraph"), Fitting(rule, "dygraph")
    first.fit(save_dir=str(tmp_path))
    if option == "skip_mismatch":
        second.model.network.unused.extra = paddle.create_parameter([2], "float32")
    second.call("load", str(tmp_path / "final"), **{option: True})
    assert_same(*([run.model.network[0].weight.numpy()] for run in (first, second)))
    assert second.model._optimizer.state_dict()[rule.key]["step"] == 0
