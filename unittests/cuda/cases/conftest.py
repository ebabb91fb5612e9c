"""The cases run on whichever build of `harness` is on PYTHONPATH: a GPU's or the emulator's."""

import zlib

import pytest
from support.gpu import ranks
from support.gpu.device import Device, emulator


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="varies the emulator's schedules")
    parser.addoption("--processes", action="store_true", help="ranks are processes, as on a GPU")


def pytest_configure(config):
    for marker in (
        "emulator: looks inside the emulator",
        "gpu: too large for the emulator",
        "large: too slow under a sanitizer",
        "peers: needs ranks that map each other's memory",
    ):
        config.addinivalue_line("markers", marker)


def pytest_collection_modifyitems(config, items):
    impossible = {"gpu"} if emulator else {"emulator"}
    if emulator and config.getoption("--processes"):
        impossible.add("peers")
    for item in items:
        for marker in item.iter_markers():
            if marker.name in impossible:
                item.add_marker(pytest.mark.skip(reason=f"marked {marker.name}"))


@pytest.fixture(autouse=True)
def schedule(request):
    if emulator:
        seed = zlib.crc32(f"{request.node.name} {request.config.getoption('--seed')}".encode())
        emulator.configure(seed, 2 + seed % 2)


@pytest.fixture
def device():
    with Device() as device:
        yield device


@pytest.fixture
def on_ranks(request):
    in_emulator = emulator and not request.config.getoption("--processes")
    return ranks.as_emulated_ranks if in_emulator else ranks.as_processes
