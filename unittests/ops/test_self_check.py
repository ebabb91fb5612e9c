"""The comparison with NumPy that `paddle-ext doctor` runs."""

import paddle
import pytest

from paddle_ext import _ext_ops, _self_check


def test_the_kernels_pass():
    assert _self_check.run().endswith(f"agree with NumPy on {paddle.get_device()}")


@pytest.mark.parametrize(("factor", "error"), [(1.001, "1.0e-03"), (float("nan"), "nan")])
def test_a_wrong_kernel_is_named(monkeypatch, factor, error):
    right = _ext_ops.replay_dropout
    monkeypatch.setattr(_ext_ops, "replay_dropout", lambda *arguments: right(*arguments) * factor)
    with pytest.raises(ArithmeticError, match=rf"^on \S+, replay_dropout is off by {error}$"):
        _self_check.run()
