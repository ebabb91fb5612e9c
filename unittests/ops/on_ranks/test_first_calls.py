"""The job's first collectives come from two threads, in another order on rank 1."""

from support.ranks import RANK, meet
from support.threads import in_turn


def test_neither_thread_gets_a_result():
    for outcome in in_turn([meet, meet], [1, 0] if RANK == 1 else [0, 1]):
        assert "from another thread" in str(outcome.exception())
