"""Programs that hold the op types distributed_fused_lamb_init and distributed_fused_lamb."""

import numpy as np
import paddle
import pytest
from support import reference
from support.modes import LAMB, Run, Session, Training, assert_close, mixed, needs_paddle3, randoms
from support.stock_ops import UnpatchedLamb, op_types, reloaded

pytestmark = needs_paddle3("Paddle 2 has the stock op, and it runs only on a GPU")
both_irs = pytest.mark.parametrize("mode", ["old_ir", "translated"])
DTYPES = {"float32": ["float32"] * 6, "float16": ["float16"] * 6, "mixed": mixed("float16")}


def masters(run):
    names = [run.optimizer._param_to_master_param[param.name] for param in run.params]
    return [np.array(run.scope.find_var(name).get_tensor()) for name in names]


@both_irs
def test_a_model_trains_as_with_paddles_lamb(mode):
    def options():
        return {
            "lamb_weight_decay": 0.2,
            "beta1": 0.7,
            "grad_clip": paddle.nn.ClipGradByGlobalNorm(0.3),
            "exclude_from_weight_decay_fn": lambda param: len(param.shape) == 1,
        }

    run = Training(mode, lambda _: UnpatchedLamb(0.01, **options()))
    expected = Training("dygraph", LAMB.stock(**options()))
    assert_close(run.train(range(6)), expected.train(range(6)), rtol=1e-5)
    assert_close(run.weights(), expected.weights(), atol=2e-6)


@both_irs
@pytest.mark.parametrize("dtypes", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("calls", [1, 3])
def test_scaled_and_accumulated_steps(mode, dtypes, calls):
    weights = randoms(0, dtypes)
    options = {"scale": 4.0, "clip": 50.0, "gradient_accumulation_steps": calls}
    run = Run(mode, weights, dtypes, cls=UnpatchedLamb, **options).train(range(1, 7))
    expected = reference.Lamb(weights, clip=50)
    for first in range(1, 7, calls):
        grads = [randoms(seed, dtypes) for seed in range(first, first + calls)]
        expected.step([sum(each) / 4 for each in zip(*grads, strict=True)])
    assert_close(masters(run), expected.weights, atol=2e-6)
    assert run.read(run.optimizer._step) == 6 // calls


@both_irs
def test_an_overflow_skips_the_step(mode):
    run, grads = Run(mode, randoms(0), cls=UnpatchedLamb), randoms(1)
    grads[1][0] = np.inf
    run.step(grads)
    assert_close(run.weights(), randoms(0))
    assert run.read(run.optimizer._step) == 0


def test_the_program_itself_keeps_the_stock_types():
    run = Run("old_ir", randoms(0), cls=UnpatchedLamb).train([1])
    paddle.pir.translate_to_pir(run.main.desc)
    assert "distributed_fused_lamb_init" in op_types(run.startup)
    with run.running():
        assert op_types(reloaded(run.main))[-1] == "distributed_fused_lamb"


@both_irs
def test_programs_that_were_saved(mode):
    saved, loaded = Run("old_ir", randoms(0), cls=UnpatchedLamb), Session(mode)
    with loaded.build():
        loaded.main, loaded.startup = reloaded(saved.main), reloaded(saved.startup)
    loaded.start()
    for param, weight in zip(saved.params, randoms(0), strict=True):
        loaded.write(param, weight)
    loaded.fetch([], {f"g{i}": np.asarray(grad, "f") for i, grad in enumerate(randoms(1))})
    expected = reference.Lamb(randoms(0))
    expected.step(randoms(1))
    assert_close([loaded.read(param) for param in saved.params], expected.weights)


@pytest.mark.parametrize("dtypes", DTYPES.values(), ids=DTYPES)
def test_paddles_save_and_load_resume(tmp_path, dtypes):
    first, second = (Run("old_ir", randoms(0, dtypes), dtypes, cls=UnpatchedLamb) for _ in range(2))
    first.train([1, 2, 3])
    with first.running():
        paddle.static.save(first.main, str(tmp_path / "model"))
    with second.running():
        paddle.static.load(second.main, str(tmp_path / "model"))
    assert_close(masters(second.train([4, 5, 6])), masters(first.train([4, 5, 6])), atol=0)


def test_an_update_translates_without_its_startup_program():
    run = Run("old_ir", randoms(0), cls=UnpatchedLamb, gradient_accumulation_steps=2)
    program, values = paddle.pir.translate_to_pir_with_param_map(run.main.desc)
    assert "pd_op.ext_distributed_fused_lamb_" in [op.name() for op in program.global_block().ops]
    assert run.params[0].name in values


def test_a_bad_attribute_is_named():
    with pytest.raises(ValueError, match="beta1"):
        Run("old_ir", randoms(0), cls=UnpatchedLamb, beta1=1.5)
