"""The last collective on the GPU fails, and nothing looks. test_collectives.py checks the exit."""

import paddle
from support.ranks import RANK, meet

from paddle_ext import collectives


def test_the_call_only_queues_its_work():
    meet()
    x = paddle.ones([2, 3] if RANK else [3, 2])
    assert collectives.all_reduce(x) is x
