"""Gloo itself gives up on a peer after 30 s, which saving a checkpoint can take."""

import time

import pytest
from support.ranks import ON_HOST, RANK, forced, meet

pytestmark = [pytest.mark.ranks(2), pytest.mark.slow, ON_HOST]


@pytest.mark.parametrize("route", ["paddle", None])
def test_a_peer_may_be_later_than_gloo_allows(route):
    time.sleep(35 * (RANK == 1))
    with forced(route):
        meet()
