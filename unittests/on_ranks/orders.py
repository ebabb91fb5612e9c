"""The orders that work, with the weights cut in two."""

import pytest
from support import ranks  # noqa: F401 (it sets the timeout)
from support.orders import LAMB, WORKING, Script, assert_plain_losses, plain
from support.partitioned import new_program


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
