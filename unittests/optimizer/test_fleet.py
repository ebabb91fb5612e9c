"""Starts the tests of fleet's hybrid parallelism, and of ranks that disagree, in on_ranks/."""

import pytest
from support.jobs import assert_passed, run_on_ranks
from support.modes import needs_paddle3

pytestmark = needs_paddle3("several ranks need its process groups")


def test_each_kind_of_parallelism_alone(tmp_path):
    assert_passed(*run_on_ranks(2, tmp_path, "disagreement.py", "hybrid.py"))


@pytest.mark.slow
def test_the_kinds_combined_on_four_ranks(tmp_path):
    assert_passed(*run_on_ranks(4, tmp_path, "hybrid.py"))
