import gc
import itertools
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

# Idle OpenMP threads would spin on the cores that the other workers and ranks need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# These run by `make test-cuda` and by `make test-models`.
collect_ignore = ["cuda", "models"]


def pytest_configure(config):
    config.pluginmanager.import_plugin("support.workers")
    if not config.pluginmanager.has_plugin("rank"):  # rank_main.py runs them as ordinary tests
        config.pluginmanager.import_plugin("support.cases_on_ranks")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking through Paddle's modules, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def stacks_end_at_pytest():
    """Paddle formats the call stack for every op that it builds, and most of it is pytest's."""
    walk_stack = traceback.walk_stack

    def is_below_pytest(entry):
        return "/_pytest/" not in entry[0].f_code.co_filename

    def walk(frame):
        return itertools.takewhile(is_below_pytest, walk_stack(frame))

    with mock.patch("traceback.walk_stack", walk):
        yield


@pytest.fixture(scope="session", autouse=True)
def graphs_of_the_wheel_asked_for():
    if os.environ.get("PADDLE_EXT_AS_CUDA_WHEEL") == "1":
        from support.cuda_wheel import imitated

        with imitated():
            yield
    else:
        yield


@pytest.fixture(params=["dygraph", "pir", "old_ir", "translated"])
def mode(request):
    return request.param


@pytest.fixture(params=["dygraph", "pir", "old_ir"])
def native_mode(request):
    """The modes in which Python builds or runs ops."""
    return request.param


@pytest.fixture(params=["lamb", pytest.param("adamw", marks=pytest.mark.slow)])
def rule(request):
    """Each of our optimizers. support/modes.py has marks that make AdamW's case an everyday one."""
    from support.modes import RULES

    return RULES[request.param]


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
    with FileLock(f"{work}.lock"):  # against the other workers
        run_cmake(paddle, Path(__file__).with_name("plugin"), work, runtime)
    sys.path.append(str(work / "out"))
    return importlib.import_module("_probe_ops")


@pytest.fixture(scope="session")
def gpu_ops(plugin):
    """Lets a test build, but not run, the ops of Paddle's that only a GPU has."""
    import paddle
    from support.cuda_wheel import declare_gpu_ops

    if not paddle.__version__.startswith("3.3."):
        pytest.skip("the ops are those of Paddle 3.3")
    library = Path(plugin.__file__).with_name("libprobe_ops.so")
    declare_gpu_ops(library)
    return library


@pytest.fixture
def gpu_ops_in_bfloat16(gpu_ops):
    """Only for one test: while they exist, a CPU wheel cannot trace under `auto_cast`."""
    from support.cuda_wheel import declare_gpu_ops

    declare_gpu_ops(gpu_ops, in_bfloat16=True)
    yield
    declare_gpu_ops(gpu_ops)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Ours, as an isolated build makes it."""
    from support.installing import build_wheel

    return build_wheel(tmp_path_factory.mktemp("wheel"), paddle_visible=False)
