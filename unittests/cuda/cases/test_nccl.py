"""The real NCCL. Starting it is slow, so each job makes many checks."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import importlib.util
import itertools
import os
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import harness
import numpy as np
import pytest
from support import collectives as expected
from support.gpu.calls import all_reduce, call_of, launch
from support.gpu.device import emulator
from support.gpu.ranks import Rank, as_processes
from test_collectives import COMBINATIONS
from test_faults import ONES, connected
from test_lamb_ranks import Run

JOB_SECONDS = 60
TIMEOUT = 0.5
TIMED_OUT = r"timed out after 0\.5 s waiting for the other ranks"
ON_THIS_HOST = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}

Check = Callable[[Rank], None]


@pytest.fixture(scope="module")
def library() -> str:
    if emulator:
        pytest.skip("NCCL needs a GPU, and this is the emulator")
    try:
        harness.device_count()
    except RuntimeError as error:
        pytest.skip(f"NCCL needs a GPU: {error}")
    package = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    folders = package.submodule_search_locations if package else []
    for path in [*(f"{folder}/lib/libnccl.so.2" for folder in folders), "libnccl.so.2"]:
        with contextlib.suppress(OSError):
            ctypes.CDLL(path)
            return path
    pytest.skip("libnccl.so.2 is neither in the package nvidia.nccl nor known to the loader")


def run_checks(rank: Rank, library: str, logs: Path, checks: list[Check]) -> None:
    """It keeps a log, since a rank that hangs or crashes reports nothing."""
    os.environ.update(ON_THIS_HOST, NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=f"{logs}/{rank.index}.nccl")
    if harness.device_count() < rank.count:  # NCCL refuses two ranks of a host on one GPU
        os.environ["NCCL_HOSTID"] = f"host-of-rank-{rank.index}"
    rank.nccl, start = library, time.monotonic()
    log = (logs / f"{rank.index}.checks").open("w", buffering=1)
    os.dup2(log.fileno(), 2)
    faulthandler.enable(2)
    faulthandler.dump_traceback_later(JOB_SECONDS - 15, file=2)
    for check in checks:
        rank.settings.set_timeout(20)
        rank.settings.force(None)
        rank.barrier()
        print(f"{time.monotonic() - start:.1f} s: {check.__name__}", file=log)
        try:
            check(rank)
        except BaseException:
            traceback.print_exc(file=log)
            raise
    print(f"{time.monotonic() - start:.1f} s: all passed", file=log)


@pytest.fixture
def job(library: str, tmp_path: Path) -> Iterator[Callable[[int, list[Check]], None]]:
    """pytest shows the logs after a failure, or with -rP."""
    yield lambda ranks, checks: as_processes(
        ranks, run_checks, library, tmp_path, checks, seconds=JOB_SECONDS
    )
    for path in sorted(tmp_path.iterdir()):
        lines = [line[:240] for line in path.read_text(errors="replace").splitlines()]
        if path.suffix == ".nccl":
            notable = [line for line in lines[:-4] if "WARN" in line or "NCCL version" in line]
            lines = notable[:6] + lines[-4:]
        print(f"-- {path.name}", *lines, sep="\n")


def all_reduces(rank: Rank) -> None:
    """NCCL adds in an order of its own, so the inputs are ones whose sums are exact."""
    group, pending = rank.group(staging=1 << 20), []
    rank.settings.force("paddle")
    sizes = itertools.cycle([1, 333, 0, 70_001, 700_003])  # the last is several chunks
    for seed, ((dtype, reduction), size) in enumerate(zip(COMBINATIONS, sizes, strict=False)):
        inputs = expected.inputs_in_eighths(seed, rank.count, size, dtype)
        call = call_of("all_reduce", inputs[0], reduction)
        source = rank.device.put(inputs[rank.index], offset=(seed + rank.index) % 3 // 2)
        target = source if seed % 2 else rank.device.empty(size, dtype)
        pending.append((call, source, target, expected.all_reduce(inputs, reduction)))
    for call, source, target, _ in pending:
        group.run(call, source.address, target.address)
    group.synchronize()
    for _, _, target, result in pending:
        expected.assert_identical(target.read(), result)


def other_collectives(rank: Rank) -> None:
    group, count, own = rank.groups[-1], rank.count, rank.index
    dtypes, axes = ("float32", "bfloat16", "int64"), [(0, 0), (0, 1), (1, 0)]
    for seed, (dtype, (split, concat)) in enumerate(itertools.product(dtypes, axes)):
        inputs = expected.inputs_in_eighths(seed, count, (7 * count, 33 * count), dtype)
        results = {
            "reduce_scatter": expected.reduce_scatter(inputs, own, split, "sum"),
            "all_gather": expected.all_gather(inputs, concat),
            "all_to_all": expected.all_to_all(inputs, own, split, concat),
        }
        for kind, result in results.items():
            call = call_of(kind, inputs[own], "sum", split, concat)
            got = launch(rank, group, call, inputs[own], result.size, offset=seed % 2).read()
            group.synchronize()
            expected.assert_identical(got.reshape(result.shape), result)


def in_place_forms(rank: Rank) -> None:
    group, size = rank.groups[-1], 333
    for dtype in ("float32", "float16"):
        inputs = expected.inputs_in_eighths(0, rank.count, size * rank.count, dtype)
        whole, text = rank.device.put(inputs[rank.index]), rank.device.put(inputs[rank.index])
        own = whole.part(rank.index * size, size)
        group.run(call_of("reduce_scatter", inputs[0], "mean"), whole.address, own.address)
        group.run(call_of("all_gather", inputs[0][:size]), own.address, whole.address)
        group.run(call_of("broadcast", inputs[0]), text.address, text.address)
        group.synchronize()
        expected.assert_identical(whole.read(), expected.all_reduce(inputs, "mean"))
        expected.assert_identical(text.read(), inputs[0])


def groups_take_turns(rank: Rank) -> None:
    groups = [rank.groups[-1], rank.group()]
    rank.settings.force("paddle")
    for group in groups * 2:
        assert (all_reduce(rank, group, ONES).read() == rank.count).all()


def sharded_lamb(rank: Rank) -> None:
    run = Run(rank, max_grad_norm=1)
    run.train()
    assert run.lamb["step"] == 2


@pytest.mark.parametrize(
    ("ranks", "environment"),
    [(2, {}), (3, {"NCCL_P2P_DISABLE": "1", "NCCL_COMM_BLOCKING": "1"})],
    ids=["2", "3_blocking_without_mailboxes"],
)
def test_every_collective_and_a_sharded_step(
    job: Callable, monkeypatch: pytest.MonkeyPatch, ranks: int, environment: dict[str, str]
) -> None:
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    job(ranks, [all_reduces, other_collectives, in_place_forms, groups_take_turns, sharded_lamb])


def call_alone(rank: Rank, group: harness.Group, kind: str, message: str) -> np.ndarray:
    """Returns the output, once CUDA's own wait has ended."""
    source, output = rank.device.put(ONES), rank.device.put(ONES)
    rank.settings.set_timeout(TIMEOUT)
    start = time.monotonic()
    # The call itself raises if NCCL has yet to connect for it.
    with pytest.raises(RuntimeError, match=message):  # noqa: PT012
        group.run(call_of(kind, ONES), source.address, output.address)
        rank.device.synchronize()
        group.synchronize()
    values = output.read()
    assert TIMEOUT < time.monotonic() - start < TIMEOUT + 6
    with pytest.raises(RuntimeError, match=f"after an earlier error: {message}"):
        group.synchronize()
    return values


def abandoned(rank: Rank, kind: str, message: str, mailboxes: bool) -> None:
    os.environ["NCCL_P2P_DISABLE"] = str(int(not mailboxes))
    rank.settings.force("paddle")
    group = connected(rank)
    if rank.index == 0:
        assert np.isnan(call_alone(rank, group, kind, message)).all()
        del group
        rank.groups.pop()  # which waits for the abort to end


def absent_while_the_gpu_waits(rank: Rank) -> None:
    abandoned(rank, "all_reduce", TIMED_OUT, mailboxes=False)


def absent_while_nccl_connects(rank: Rank) -> None:
    abandoned(rank, "all_to_all", TIMED_OUT, mailboxes=False)


def absent_and_named_by_a_kernel(rank: Rank) -> None:
    abandoned(rank, "all_reduce", "timed out waiting for rank 11", mailboxes=True)


def absent_from_the_start(rank: Rank) -> None:
    group = rank.group()
    if rank.index == 0:
        assert (call_alone(rank, group, "all_reduce", TIMED_OUT) == 1).all()
        del group
        rank.groups.pop()


def a_new_group_works(rank: Rank) -> None:
    rank.settings.force("paddle")
    assert (all_reduce(rank, rank.group(), ONES).read() == 2).all()


def test_a_peer_that_never_makes_its_call(job: Callable, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("NCCL_COMM_BLOCKING", raising=False)
    faults = [absent_while_the_gpu_waits, absent_while_nccl_connects, absent_and_named_by_a_kernel]
    job(2, [*faults, absent_from_the_start, a_new_group_works])
