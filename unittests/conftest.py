import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# These run under the launcher, from test_ranks.py, by `make test-cuda` and by `make test-models`.
collect_ignore = ["on_ranks", "cuda", "models"]


@pytest.fixture(params=["dygraph", "pir", "old_ir", "translated"])
def mode(request):
    return request.param


@pytest.fixture(params=["dygraph", "pir", "old_ir"])
def native_mode(request):
    """The modes in which Python builds or runs ops."""
    return request.param


@pytest.fixture(scope="session")
def plugin():
    """The test ops, built and loaded the way any other package's would be."""
    import importlib

    from support import build_folder

    from paddle_ext_codegen.builder import ensure_built, find_paddle
    from paddle_ext_codegen.builder.cmake import run_cmake

    paddle = find_paddle()
    work = build_folder("plugin", paddle.build_id)
    runtime = {"PADDLE_EXT_RUNTIME": ensure_built()}
    run_cmake(paddle, Path(__file__).with_name("plugin"), work, runtime)
    sys.path.append(str(work / "out"))
    return importlib.import_module("_probe_ops")


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Ours, as an isolated build makes it."""
    from support.installing import build_wheel

    return build_wheel(tmp_path_factory.mktemp("wheel"), paddle_visible=False)
