"""A saved model names the packages of its ops, and a load without them says which to import."""

import json

import numpy as np
import paddle
import pytest
from support.modes import needs_paddle3

import paddle_ext

pytestmark = needs_paddle3("the old IR names the op itself")
X = np.float32([[3, 4]])


class Norm(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter(
            [2], default_initializer=paddle.nn.initializer.Constant(2)
        )

    def forward(self, x):
        return paddle_ext.rms_norm(x, self.weight, epsilon=0.0)


def by_jit(path):
    return paddle.jit.load(path)(paddle.to_tensor(X)).numpy()


def by_executor(path):
    with paddle.pir_utils.IrGuard(), paddle.static.scope_guard(paddle.static.Scope()):
        executor = paddle.static.Executor()
        program, feeds, fetches = paddle.static.load_inference_model(path, executor)
        return executor.run(program, {feeds[0]: X}, fetches)[0]


def by_predictor(path):
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    config.switch_ir_optim(False)
    return paddle.inference.create_predictor(config).run([paddle.to_tensor(X)])[0].numpy()


@pytest.mark.parametrize("load", [by_jit, by_executor, by_predictor])
def test_missing_op_is_named_with_its_package(tmp_path, load):
    path, file = str(tmp_path / "model"), tmp_path / "model.json"
    spec = [paddle.static.InputSpec([1, 2])]
    paddle.jit.save(paddle.jit.to_static(Norm(), spec, full_graph=True), path)
    text = file.read_text()
    assert json.loads(text)["import_before_loading"] == {"paddle_ext": ["pd_op.ext_rms_norm"]}
    np.testing.assert_allclose(load(path), 2 * X / np.sqrt(12.5), rtol=1e-6)

    foreign = text.replace("ext_rms_norm", "their_norm").replace('"paddle_ext"', '"their_ops"')
    file.write_text(foreign)
    with pytest.raises(ImportError, match=r"not registered: pd_op.their_norm. Import their_ops "):
        load(path)

    file.write_text("{" + foreign[foreign.index('"base_code"') :])  # as it was saved earlier
    with pytest.raises(ImportError, match=r"pd_op.their_norm. Import the package that defines"):
        load(path)
