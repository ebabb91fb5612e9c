"""A scheduler resumes where it was, through save and through state_dict."""

import numpy as np
import pytest
from paddle.optimizer import lr
from support.modes import assert_same

SCHEDULERS = {
    "restarts": lambda: lr.CosineAnnealingWarmRestarts(0.1, 3, 2),
    "warm restarts": lambda: lr.LinearWarmup(
        lr.CosineAnnealingWarmRestarts(0.1, 2, 2), 2, 0.0, 0.1
    ),
    "plateau": lambda: lr.ReduceOnPlateau(0.1, patience=1),
    "lambda": lambda: lr.LambdaDecay(0.1, lambda epoch: 0.9**epoch),
}


def rates(scheduler, count):
    for _ in range(count):
        scheduler.step(*[np.ones(1)] * isinstance(scheduler, lr.ReduceOnPlateau))
        yield scheduler()


def run_with(rule, scheduler):
    return rule.run("dygraph", [np.ones(2)], lr=scheduler)


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_resumes_at_the_same_rates(rule, make, tmp_path):
    first, loaded, assigned = make(), make(), make()
    list(rates(first, 5))
    saver = run_with(rule, first).optimizer
    saver.save(tmp_path)
    run_with(rule, loaded).optimizer.load(tmp_path)
    run_with(rule, assigned).optimizer.set_state_dict(saver.state_dict())
    assert list(rates(loaded, 6)) == list(rates(assigned, 6)) == list(rates(first, 6))


def test_scheduler_that_does_not_fit_is_left_whole(rule, tmp_path):
    plain = lr.LinearWarmup(0.1, 2, 0.0, 0.1)
    list(rates(plain, 5))
    saver = run_with(rule, plain).train([1]).optimizer
    saver.save(tmp_path)
    nested = SCHEDULERS["warm restarts"]()
    run = run_with(rule, nested)
    before = run.state()
    with pytest.raises(ValueError, match="does not fit a LinearWarmup of CosineAnnealing"):
        run.optimizer.set_state_dict(saver.state_dict())
    assert_same(run.state(), before)
    with pytest.warns(UserWarning, match="saved with a LinearWarmup, so the LinearWarmup of"):
        run.optimizer.load(tmp_path)
    assert nested.last_epoch == 0
