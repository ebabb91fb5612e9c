"""The manual's examples that call `init_parallel_env`."""

import pytest
from support.manual import name_of, pages_with_examples
from support.manual_examples import run_page
from support.ranks import RANK


@pytest.mark.parametrize("page", pages_with_examples(on_ranks=True), ids=name_of)
def test_examples(page, folder):
    folder.mkdir(exist_ok=True)
    run_page(page, folder, rank=RANK)
