"""The arena that the passes give Paddle's CPU kernels."""

import itertools
import os
import resource
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import paddle
import pytest
from support.transformers import settled_bytes

from paddle_ext import _native

MIB = 1 << 20
SPARE = 64 * MIB
SLACK = 8 * MIB  # for Python's own memory


@pytest.fixture(autouse=True)
def _arena():
    _native.use_host_arena()
    exit_code_in_child(lambda: 0)  # a fork leaves it with no spare pages


def status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def filled(mebibytes):
    return paddle.ones([mebibytes * MIB // 4])


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def exit_code_in_child(function):
    if (child := os.fork()) == 0:
        code = 255
        try:
            code = int(function())
        except BaseException:
            traceback.print_exc()
            raise
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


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


def test_once_idle_it_returns_freed_pages_even_between_live_tensors():
    before = status("VmRSS")
    pairs = [(filled(size), filled(1)) for size in (100, *[7] * 20, *[1] * 20)]
    live = [tensor for _, tensor in pairs]
    del pairs
    assert eventually(lambda: status("VmRSS") - before < len(live) * MIB + SPARE + SLACK)
    assert all((tensor.numpy() == 1).all() for tensor in live)


def test_while_in_use_it_returns_as_much_as_numpy_takes():
    filled(300)
    before = status("VmRSS")
    array = np.ones(200 * MIB, "uint8")
    assert eventually(lambda: filled(1).size and status("VmRSS") < before + SLACK)
    assert array.all()


def test_it_never_keeps_more_than_a_gibibyte():
    before = status("VmSize")
    paddle.empty([3000 * MIB // 4])
    assert status("VmSize") - before < 1200 * MIB


def test_spare_pages_serve_tensors_of_other_sizes():
    filled(60)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for size in (33, 5, 48, 20) * 5:
        filled(size)
    # Fresh memory would take 265 faults with huge pages.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 100


def test_spare_pages_do_not_add_to_the_peak_of_a_larger_tensor():
    filled(60)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    filled(200)
    assert status("VmHWM") - before < (200 - 50) * MIB


def test_too_large_a_tensor_raises_as_before():
    with pytest.raises(MemoryError, match="Fail to alloc"):
        paddle.empty([1 << 50])


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_under_a_limit_what_was_freed_can_be_had_again(limit):
    def run():
        _native.use_host_arena()
        used = status("VmSize" if limit == "RLIMIT_AS" else "VmData")
        resource.setrlimit(getattr(resource, limit), (used + 200 * MIB,) * 2)
        tensors = []
        with pytest.raises(MemoryError):
            tensors.extend(filled(3) for _ in range(1000))  # glibc may have room, too
        assert 3 * len(tensors) > 190
        tensors.clear()
        filled(190)
        filled(190)
        np.ones(190 * MIB, "uint8")
        return 0

    assert exit_code_in_child(run) == 0


def test_a_forked_process_has_its_own_copy():
    x = paddle.ones([MIB])
    assert exit_code_in_child(lambda: x.scale_(2).clone().numpy().min()) == 2
    assert (x.numpy() == 1).all()


def test_a_forked_process_neither_inherits_spare_pages_nor_gathers_its_own():
    def mebibytes_less(than):
        filled(60)
        return max(0, (than - status("RssAnon")) // MIB)

    filled(60)
    before = status("RssAnon")
    assert exit_code_in_child(lambda: mebibytes_less(than=before)) > 50


GROWTH = """
import paddle, paddle_ext
def peak():  # getrusage would report that of the process that started this one
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
layer = paddle.nn.TransformerEncoderLayer(128, 4, 512, dropout=0)
model = paddle_ext.to_static(paddle.nn.TransformerEncoder(layer, 12))
model(paddle.randn([2, 8, 128])).sin().mean().backward()
before = peak()
for _ in range(6):
    model(paddle.randn([2, 512, 128])).sin().mean().backward()
growth = peak() - before
print(1024 * growth / model.forward.reports[-1].recompute.peak_bytes_before)
"""


@pytest.mark.slow
def test_recompute_saves_resident_memory_too():
    output = subprocess.check_output([sys.executable, "-c", GROWTH], text=True, timeout=300)
    assert float(output) < 0.75
