"""What a user can do, after fuse_norms, with the Values from before it."""

import gc

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.autograd.ir_backward import grad
from support.norm_graphs import Inputs, layer, mean, new_program, rms

from paddle_ext import passes

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have 'place'")


@pytest.mark.parametrize("norm", [layer, lambda x: F.layer_norm(x, 8)])
def test_a_held_result_can_be_fetched_extended_differentiated_and_saved(norm, tmp_path):
    def run(fuse):
        with new_program() as program:
            t = Inputs()
            y = norm(x := t(3, 8))
            early = y.sin().sum()
            if fuse:
                assert passes.fuse_norms(program).fused
            executor, prefix = paddle.static.Executor(), str(tmp_path / str(fuse))
            paddle.static.save_inference_model(prefix, [x], [y], executor, program=program)
            loss = early + y.exp().sum()
            arrays = executor.run(program, t.feed, [y, loss, *grad(loss, [x, y])])
            loaded, _, outputs = paddle.static.load_inference_model(prefix, executor)
            return arrays + executor.run(loaded, t.feed, outputs)

    for found, expected in zip(run(True), run(False), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_held_result_can_be_the_loss_and_can_be_frozen():
    with new_program() as program:
        weight = paddle.create_parameter([8], "float32")
        frozen, loss = rms(weight), layer(weight)
        total = (frozen * 2).sum()
        passes.fuse_norms(program)
        frozen.stop_gradient = True
        assert grad(total, weight) == [None]
        ((_, gradient),) = paddle.static.append_backward(loss)
        assert gradient.get_defining_op().name() == "pd_op.ext_layer_norm_grad"


def test_a_held_intermediate_gives_an_error_unless_it_is_kept():
    with new_program() as program:
        t = Inputs()
        x = t(3, 8)
        y = rms(x - (center := mean(x)))
        executor = paddle.static.Executor()
        assert "kept" in passes.fuse_norms(program, keep=[center]).skipped[0].reason
        assert executor.run(program, t.feed, [center])[0].shape == (3, 1)
        passes.fuse_norms(program)
        for use in (
            lambda: executor.run(program, t.feed, [center, y]),
            lambda: grad(y.sum(), [center]),
            lambda: grad((y * center).sum(), [x]),
        ):
            with pytest.raises(ValueError, match=r"result of mean is no longer.*keep="):
                use()


def test_fused_values_and_the_report_outlive_the_program():
    with new_program() as program:
        x = Inputs()(3, 8)
        rms(x - (center := mean(x)))
        report = passes.fuse_norms(program)
    del program
    gc.collect()
    assert center.shape == [3, 1]
    assert "pd_op.mean" in str(center)
    assert "1 fused, 0 skipped\n  fused layer_norm at " in str(report)


def saved_and_loaded(program, value, path):
    paddle.save(program, path)
    return paddle.load(path)


@pytest.mark.parametrize(
    "copy",
    [
        lambda program, value, path: program.clone(),
        lambda program, value, path: program._prune([value]),
        saved_and_loaded,
    ],
    ids=["clone", "prune", "save"],
)
def test_a_copy_of_the_program_has_what_was_built_on_a_held_value(copy, tmp_path):
    path = str(tmp_path / "program.json")
    with new_program() as program:
        t = Inputs()
        x = t(3, 8)
        y = rms(x - (center := mean(x)))
        executor = paddle.static.Executor()
        passes.fuse_norms(program)
        copied = copy(program, sine := y.sin(), path)
        (found,) = executor.run(copied, t.feed, [copied.global_block().ops[-1].result(0)])
        np.testing.assert_array_equal(found, executor.run(program, t.feed, [sine])[0])
        with pytest.raises(ValueError, match="result of mean is no longer"):
            copy(program, center.sin(), path)
