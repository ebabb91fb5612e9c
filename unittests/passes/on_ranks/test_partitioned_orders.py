"""The orders that work, with the weights cut in two."""

from unittest import mock

import numpy as np
import paddle
import pytest
from support.jobs import Job
from support.orders import LAMB, WORKING, Script, assert_plain_losses, plain
from support.partitioned import executor, new_program

from paddle_ext import _pir

pytestmark = [pytest.mark.ranks(Job(2, "passes")), pytest.mark.slow]


@pytest.mark.parametrize(("optimizer", "order", "warning"), WORKING)
def test_the_plain_programs_losses(optimizer, order, warning):
    assert_plain_losses(optimizer, order, warning)


def test_the_program_itself_does_not_run_on_a_plans_pieces():
    with new_program() as programs:
        script = Script(programs, LAMB).play(["mark", "partition", "run"])
        script.plan = None
        with pytest.raises(RuntimeError, match=r"only this rank's piece.*Use plan\.run"):
            script.run()
        script.losses.clear()  # so that it runs the startup program
        assert script.three_losses() == plain(LAMB, False)


def test_another_program_is_read_again_only_once_it_has_changed():
    with new_program() as programs:
        Script(programs, LAMB).play(["mark", "partition", "run"])
        ops = [op for op in programs[0].global_block().ops if op.name() == "builtin.parameter"]
        with paddle.static.program_guard(other := paddle.static.Program()):
            runner, y = executor(), paddle.static.data("x", [1]) * 2
            feed = {"x": np.ones(1, "float32")}
            runner.run(other, feed, [y])
            with mock.patch.object(paddle.pir.Operation, "name", side_effect=AssertionError):
                assert runner.run(other, feed, [y])[0] == 2
            _pir.clone(ops, {})
            with pytest.raises(RuntimeError, match="only this rank's piece"):
                runner.run(other, feed, [y])
