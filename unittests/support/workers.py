"""A pytest plugin that divides the tests among the workers of pytest-xdist, if it is in use."""

import pytest

# They start first, so that no worker is left alone with one at the end.
LONG_FILES = ["test_kernels.py"]


def share_of(nodeid):
    """One worker runs all of a share, in order.

    A file's tests share its fixtures. All jobs on ranks take turns, since each fills the cores.
    """
    path = nodeid.partition("::")[0]
    return "on_ranks" if "/on_ranks/" in path else path.rpartition("/")[2]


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
