"""The orders that work, with the weights cut in two."""

import pytest
from support import ranks  # noqa: F401 (it sets the timeout)
from support.orders import WORKING, assert_plain_losses


@pytest.mark.parametrize(("optimizer", "order", "warning"), WORKING)
def test_the_plain_programs_losses(optimizer, order, warning):
    assert_plain_losses(optimizer, order, warning)
