import numpy as np
import paddle
import pytest
from support.modes import assert_close, assert_same, mixed, randoms, with_adamw, with_amsgrad


def through_a_file(state, tmp_path):
    paddle.save(state, str(tmp_path / "state.pdopt"))
    return paddle.load(str(tmp_path / "state.pdopt"))


@pytest.mark.parametrize("half", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("weights_first", [True, False])
def test_resumes_exactly(rule, native_mode, half, accumulate, weights_first, tmp_path):
    dtypes = mixed(half)
    first, second = (
        rule.run(
            native_mode,
            randoms(seed, dtypes),
            dtypes,
            gradient_accumulation_steps=accumulate,
            alignment=alignment,
        )
        for seed, alignment in ((0, 128), (9, 16))
    )
    state = through_a_file(first.train((1, 2, 3)).call("state_dict"), tmp_path)
    weights = first.weights()
    first.train((4, 5, 6))  # must not reach into the saved state
    second.train([8])
    if not weights_first:
        second.call("set_state_dict", state)
    for param, weight in zip(second.params, weights, strict=True):
        second.write(param, weight)
    if weights_first:
        second.call("set_state_dict", state)
    assert_same(second.train((4, 5, 6)).state(), first.state())


@with_amsgrad
def test_switching_from_paddles_optimizer_and_back(rule, native_mode, tmp_path):
    def schedule():
        return paddle.optimizer.lr.StepDecay(0.05, step_size=1, gamma=0.8)

    def train(run, seeds):
        for seed in seeds:
            run.train([seed]).optimizer._learning_rate.step()
        return run

    first = train(rule.stock_run(randoms(0), lr=schedule()), (1, 2, 3))
    second = rule.run(native_mode, first.weights(), lr=schedule())
    second.call("set_state_dict", through_a_file(first.optimizer.state_dict(), tmp_path))
    assert second.state()[-1] == 3
    state = through_a_file(train(second, (4, 5)).call("state_dict"), tmp_path)
    third = rule.stock_run(second.weights(), lr=schedule())
    with third.build():  # Paddle names its moments when it first steps
        third.optimizer.set_state_dict(state)
        train(third, (6, 7))
    assert_close(third.weights(), train(first, (4, 5, 6, 7)).weights())


def test_state_of_a_new_optimizer_of_paddles_is_a_fresh_state(rule):
    run = rule.run("dygraph", randoms(0)).train([1])
    run.optimizer.set_state_dict(rule.stock_run(randoms(0)).optimizer.state_dict())
    assert_same(run.state(), rule.run("dygraph", run.weights()).state())


@with_adamw
def test_paddles_optimizer_with_masters_and_a_name(rule):
    """The CPU cannot run it on half parameters, so this only lets it create its state."""
    source = rule.stock_run([np.ones(3)], ["float16"], multi_precision=True, name="opt")
    stock = source.optimizer
    stock.helper = paddle.base.layer_helper.LayerHelper(rule.name.lower())
    stock._create_accumulators(paddle.base.default_main_program().global_block(), source.params)
    state = stock.state_dict()
    next(iter(state["master_weights"].values())).fill_(1.0001)
    next(value for key, value in state.items() if "moment2" in key).fill_(7)
    run = rule.run("dygraph", [np.ones(3)], ["float16"])
    run.optimizer.set_state_dict(state)
    assert_close(run.masters(), [np.full(3, 1.0001)])
    assert [7] * 3 in [np.asarray(value).tolist() for value in run.state()]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state, key: (state.clear(), state.update(weight=0)), "it has no moments"),
        (lambda state, key: state.pop(key), "it has no moment1 for"),
        (
            lambda state, key: state.update({"other.w_0_moment1_0": 0}),
            "belongs to none of the parameters",
        ),
        (
            lambda state, key: state.update({key.replace("_moment1", "_1_moment1"): state[key]}),
            "or is a second moment1 of one",
        ),
        (lambda state, key: state.update({key: np.zeros(7, "f")}), r"has shape \[200\], not \[7\]"),
        (lambda state, key: next(iter(state.values())).update(format=2), "upgrade paddle_ext"),
    ],
)
def test_unusable_state_is_refused_and_changes_nothing(rule, damage, message):
    state = rule.run("dygraph", randoms(0)).train([1]).optimizer.state_dict()
    run = rule.run("dygraph", randoms(0)).train([2])
    damage(state, f"{run.params[-1].name}_moment1_0")
    before = run.state()
    with pytest.raises(ValueError, match=message):
        run.optimizer.set_state_dict(state)
    assert_same(run.state(), before)
