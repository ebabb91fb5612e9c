"""What each rank of a job runs: pytest with these arguments. All run the same tests in step."""

import faulthandler
import gc
import json
import os
import re
import sys
from pathlib import Path

import pytest

CASE_TIMEOUT = 400
FOLDER = Path(os.environ["SHARED_FOLDER"])
STDERR = os.dup(2)  # which pytest does not capture


class Rank:
    """Runs the cases that support/cases_on_ranks.py asks for, and writes down how each ends."""

    __name__ = "rank"  # as conftest.py knows it

    def pytest_sessionstart(self):
        # Not sooner: these note the device, which init_parallel_env and the plugins choose.
        from support.ranks import RANK, SIZE, TIMEOUT, visit_store

        from paddle_ext import collectives

        collectives.set_timeout(TIMEOUT)
        if RANK == 0 and SIZE > 1:
            first = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
            visit_store(int(first.split(",")[0].split(":")[1]))

    @pytest.fixture
    def folder(self, request):
        """The same new path on every rank."""
        return FOLDER / re.sub(r"\W", "_", f"{request.path.stem} {request.node.name}")

    def pytest_collection_modifyitems(self, items):
        if not (FOLDER / "cases.json").exists():
            return
        wanted, known = map(set, json.loads((FOLDER / "cases.json").read_text()))
        functions = {name.partition("[")[0] for name in wanted}
        found = {item.nodeid for item in items if item.nodeid.partition("[")[0] in functions}
        if differing := sorted((found - known) | (wanted - found)):
            raise pytest.UsageError(f"a case's id must not depend on RANK or SIZE: {differing}")
        items[:] = [item for item in items if item.nodeid in wanted]

    def pytest_runtest_logstart(self):
        faulthandler.dump_traceback_later(CASE_TIMEOUT, exit=True, file=STDERR)

    def pytest_runtest_logreport(self, report):
        text = report.longrepr[2] if report.skipped else report.longreprtext
        entry = [report.nodeid, report.when, report.outcome, text, report.capstdout]
        with (FOLDER / f"reports-{dist.get_rank()}.jsonl").open("a") as file:
            print(json.dumps(entry), file=file)


if __name__ == "__main__":
    gc.disable()  # Paddle imports faster without it
    import paddle.distributed as dist

    gc.freeze()
    gc.enable()
    dist.init_parallel_env()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # none is needed, and they are slow to load
    options = ["-xq", "--disable-warnings", "--tb=short", "-p", "no:cacheprovider"]
    # The process that started the job has chosen among the marks.
    sys.exit(pytest.main([*options, "-m", "", *sys.argv[1:]], [Rank()]))
