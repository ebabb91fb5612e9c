"""A pytest plugin that divides the tests among the workers of pytest-xdist, if it is in use."""

import pytest

# They start first, so that no worker is left alone with one at the end.
LONG_FILES = [
    "test_versions.py",
    "test_install.py",
    "test_tutorial.py",
    "test_kernels.py",
    "test_protocol.py",
    "test_to_static_differential.py",
    "test_released.py",
]
START_LONG_JOBS = ["test_finetune.py", "test_hosts.py"]


def share_of(nodeid):
    """One worker runs all of a share, in order.

    A file's tests share its fixtures. All jobs on ranks take turns, since each fills the cores.
    """
    folder, _, file = nodeid.partition("::")[0].rpartition("/")
    return "on_ranks" if folder.endswith("on_ranks") or file in START_LONG_JOBS else file


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {share: place for place, share in enumerate(["on_ranks", *LONG_FILES])}
        items.sort(key=lambda item: places.get(share_of(item.nodeid), len(places)))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByShare(LoadScopeScheduling):
        _split_scope = staticmethod(share_of)

    config.option.loadscopereorder = False
    return ByShare(config, log)
