"""What a script changes after it has built the optimizer takes effect, or raises."""

import numpy as np
import paddle
import pytest
from support.modes import (
    ADAMW,
    LAMB,
    Run,
    Session,
    assert_close,
    assert_same,
    mixed,
    randoms,
    with_adamw,
    with_amsgrad,
)

WEIGHTS = randoms(0)


def in_two_groups(params):
    return [{"params": params[:2], "learning_rate": 2.0}, {"params": iter(params[2:])}]


def assert_follows(rule, run, change, **now):
    expected = rule.exact(WEIGHTS, rates=[2, 2, 1, 1, 1, 1])
    run.train([1])
    expected.step(randoms(1))
    change(run.optimizer)
    vars(expected).update(now)
    expected.step(randoms(2))
    assert_close(run.train([2]).weights(), expected.weights)


@pytest.mark.parametrize(
    ("index", "entry", "now"),
    [
        (0, {"learning_rate": 5.0}, {"rates": [5, 5, 1, 1, 1, 1]}),
        (1, {"learning_rate": 0.0}, {"rates": [2, 2, 0, 0, 0, 0]}),
        (0, {"weight_decay": 0.5}, {"decays": [0.5] * 2 + [0.01] * 4}),
        (1, {"exclude_from_weight_decay_fn": lambda p: True}, {"decays": [0.01] * 2 + [0] * 4}),
    ],
)
def test_a_changed_group(rule, index, entry, now):
    run = rule.run("dygraph", WEIGHTS, groups=in_two_groups)
    assert_follows(rule, run, lambda optimizer: optimizer._param_groups[index].update(entry), **now)


@pytest.mark.parametrize("attribute", ["decay", "epsilon", "exclusion"])
@with_adamw
def test_a_changed_attribute(rule, attribute):
    run = rule.run("dygraph", WEIGHTS, groups=in_two_groups)
    name, value, now = {
        "decay": (rule.decay, 0.5, {"decays": [0.5] * 6}),
        "epsilon": ("epsilon", 0.5, {"epsilon": 0.5}),
        "exclusion": (
            rule.exclusion,
            rule.excluding(lambda p: True, run.params),
            {"decays": [0] * 6},
        ),
    }[attribute]
    assert_follows(rule, run, lambda optimizer: setattr(optimizer, f"_{name}", value), **now)


@with_adamw
def test_the_exclusion_is_asked_at_every_step(rule):
    answer = [rule is ADAMW]  # whose function says what is decayed
    options = {rule.exclusion: lambda _: answer[0]}
    run = rule.run("dygraph", WEIGHTS, groups=in_two_groups, **options)
    assert_follows(rule, run, lambda _: answer.insert(0, not answer[0]), decays=[0] * 6)


@with_adamw
def test_a_parameter_starts_from_the_betas_of_its_first_update(rule):
    runs = [rule.run("dygraph", WEIGHTS), rule.stock_run(WEIGHTS)]
    for run in runs:
        run.optimizer._beta1 = 0.5
        run.step([None, None, *randoms(1)[2:]])
        run.optimizer._beta2 = 0.75
        run.train([2, 3])
    assert_close(runs[0].weights(), runs[1].weights())


def test_a_group_that_is_kept_and_the_betas_act_as_in_paddle(rule):
    runs = []
    for cls in (rule.build, rule.build_stock):
        grouped = Run("dygraph", WEIGHTS, groups=lambda params: [{"params": params}], cls=cls)
        plain, (group,) = Run("dygraph", WEIGHTS, cls=cls), grouped.optimizer._param_groups
        for seed, value in enumerate([0.9, 0.5, 0.2]):
            group[rule.decay] = plain.optimizer._beta1 = value
            for run in (grouped, plain):
                run.train([seed + 1])
        runs.append([*grouped.weights(), *plain.weights()])
    assert_close(*runs)


@pytest.mark.parametrize(
    "add",
    [
        lambda optimizer, late: optimizer._add_param_group({"params": late}),
        lambda optimizer, late: optimizer._param_groups.append({"params": late}),
        lambda optimizer, late: optimizer._param_groups[0]["params"].extend(late),
    ],
)
@with_amsgrad
def test_added_parameters_start_afresh_and_the_others_keep_their_moments(rule, add):
    run = rule.run("dygraph", WEIGHTS, groups=lambda p: [{"params": p[2:4]}, {"params": p[4:]}])
    expected = rule.exact(WEIGHTS)
    run.train([1])
    expected.step([None, None, *randoms(1)[2:]])
    add(run.optimizer, run.params[:2])
    expected.step(randoms(2))
    assert_close(run.train([2]).weights(), expected.weights)
    run.optimizer.clear_grad()
    assert not run.params[0].grad.numpy().any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda groups: groups.pop(), "was taken out of the optimizer's parameters"),
        (lambda groups: groups[0].update(momentum=0.1), "sets momentum = 0.1"),
        (lambda groups: groups[0].update(learning_rate=-1), "must be at least 0"),
        (lambda groups: groups.append({"params": groups[0]["params"]}), "repeats"),
    ],
)
def test_a_change_that_cannot_take_effect_raises(rule, change, message):
    run = rule.run("dygraph", WEIGHTS, groups=in_two_groups)
    change(run.optimizer._param_groups)
    with pytest.raises(ValueError, match=message):
        run.train([1])
    assert_same(run.weights(), WEIGHTS)


@pytest.mark.parametrize("name", ["_parameter_list", "_param_groups"])
def test_a_plain_list_may_grow_but_not_lose_a_parameter(rule, name):
    run, expected = rule.run("dygraph", WEIGHTS, groups=lambda p: p[:-1]), rule.exact(WEIGHTS)
    run.train([2])
    expected.step([*randoms(2)[:-1], None])
    params = getattr(run.optimizer, name)
    first, params[0] = params[0], run.params[-1]
    with pytest.raises(ValueError, match="was taken out"):
        run.train([1])
    params.append(first)
    expected.step(randoms(1))
    assert_close(run.train([1]).weights(), expected.weights)


@pytest.mark.parametrize(
    ("groups", "change"),
    [
        (
            lambda p: [{"params": p[1:]}],
            lambda optimizer, p: optimizer._parameter_list.append(p[0]),
        ),
        (lambda p: p[1:], lambda optimizer, p: setattr(optimizer, "_parameter_list", p)),
    ],
)
def test_a_parameter_list_that_leaves_the_groups_raises(rule, groups, change):
    run = rule.run("dygraph", WEIGHTS, groups=groups)
    change(run.optimizer, run.params)
    with pytest.raises(ValueError, match="_parameter_list no longer lists"):
        run.train([1])
    assert_same(run.weights(), WEIGHTS)


def test_a_group_of_lamb_cannot_change_a_beta():
    run = LAMB.run("dygraph", WEIGHTS, groups=in_two_groups)
    run.optimizer._param_groups[0]["beta1"] = 0.1
    with pytest.raises(ValueError, match=r"sets beta1 = 0\.1"):
        run.train([1])


def test_a_program_cannot_follow_a_change(rule):
    with pytest.raises(RuntimeError, match="change settings and groups before minimize"):
        setattr(rule.run("pir", WEIGHTS).optimizer, f"_{rule.decay}", 0.5)


def test_an_empty_parameter_is_left_alone(rule, native_mode, tmp_path):
    session = Session(native_mode)
    with session.build():
        params = [session.parameter(np.ones(shape)) for shape in ([0, 3], [3])]
        grads = [paddle.ones_like(param) for param in params]
        optimizer = rule.build(0.5, parameters=params, decay=0)
        optimizer.apply_gradients(list(zip(params, grads, strict=True)))
    if not session.eager:
        session.start()
        session.write(params[1], np.ones(3))
        session.fetch([], {})
    assert_close([session.read(params[1])], [np.full(3, 0.5)])
    if session.eager:
        optimizer.save(tmp_path)
        optimizer.load(tmp_path)


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
def test_get_parameter_gives_live_views_of_the_weight_and_its_master(rule, mode):
    dtypes = mixed("float16")
    run, expected = rule.run(mode, randoms(0, dtypes), dtypes), rule.exact(randoms(0, dtypes))
    pairs = [run.optimizer._get_parameter(param.name, run.scope) for param in run.params]
    run.train([1])
    expected.step(randoms(1, dtypes))
    for (weight, master), wanted, dtype in zip(pairs, expected.weights, dtypes, strict=True):
        assert (master is None) == (dtype == "float32")
        assert np.array(weight).dtype == dtype
        assert_close([np.array(weight if master is None else master)], [wanted])
