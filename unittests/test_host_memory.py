"""The arena that the passes give Paddle's CPU kernels."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from support.transformers import settled_bytes

from paddle_ext import _native

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _arena():
    _native.use_host_arena()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_tensors_never_share_memory_and_are_counted():
    random, live, before = np.random.default_rng(0), {}, settled_bytes()
    for value in range(400):
        live[value] = paddle.full([int(2 ** random.uniform(10, 23.2))], value, "int32")
        if len(live) > 40:
            gone = random.choice(list(live))
            assert (live.pop(gone).numpy() == gone).all()
        spans = sorted((each.data_ptr(), 4 * each.size) for each in live.values())
        assert all(at + size <= after for (at, size), (after, _) in itertools.pairwise(spans))
    assert settled_bytes() - before == sum(4 * each.size for each in live.values())
    live.clear()
    assert settled_bytes() == before


def test_freed_pages_serve_tensors_of_any_size_and_a_gibibyte_at_most_is_kept():
    before = resident_bytes()
    tensors = [paddle.ones([MIB // 4]) for _ in range(2400)]
    del tensors[::2], tensors[:]
    assert resident_bytes() < before + 1200 * MIB
    kept = resident_bytes()
    tensors = [paddle.full([size * MIB // 4], size) for size in (33, 150, 20, 401, 64)]
    assert resident_bytes() < kept + 64 * MIB
    for tensor in tensors:
        assert tensor.min().item() == tensor.max().item() == 4 * tensor.size // MIB


def test_too_large_a_tensor_raises_as_before():
    with pytest.raises(MemoryError, match="Fail to alloc"):
        paddle.empty([1 << 50])


def test_a_forked_process_has_its_own_copy():
    x = paddle.ones([MIB])
    if (child := os.fork()) == 0:
        os._exit(int(x.scale_(2).clone().numpy().min()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert (x.numpy() == 1).all()


GROWTH = """
import resource, paddle, paddle_ext
layer = paddle.nn.TransformerEncoderLayer(128, 4, 512, dropout=0)
model = paddle_ext.to_static(paddle.nn.TransformerEncoder(layer, 12))
model(paddle.randn([2, 8, 128])).sin().mean().backward()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for _ in range(6):
    model(paddle.randn([2, 512, 128])).sin().mean().backward()
growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(1024 * growth / model.forward.reports[-1].recompute.peak_bytes_before)
"""


@pytest.mark.slow
def test_recompute_saves_resident_memory_too():
    output = subprocess.check_output([sys.executable, "-c", GROWTH], text=True, timeout=300)
    assert float(output) < 0.75
