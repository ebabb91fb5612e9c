"""The manual's examples that call `init_parallel_env`."""

import pytest
from support.jobs import Job
from support.manual import name_of, pages_with_examples
from support.manual_examples import run_page
from support.modes import cpu_only, needs_paddle3
from support.ranks import RANK

pytestmark = [
    pytest.mark.ranks(Job(2, "manual")),
    needs_paddle3("they use PIR"),
    cpu_only("the pages show what the CPU prints"),
]


@pytest.mark.parametrize("page", pages_with_examples(on_ranks=True), ids=name_of)
def test_examples(page, folder):
    folder.mkdir(exist_ok=True)
    run_page(page, folder, rank=RANK)
