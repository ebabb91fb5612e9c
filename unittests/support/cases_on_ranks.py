"""A pytest plugin that runs the tests in the on_ranks/ folders on several ranks.

Such a test names its jobs with the closest `ranks` mark: a number of ranks, a `Job`, or either in
`pytest.param` with marks. It becomes one item for each job, as in `test_x[3_ranks-pir]`. The first
item of a job starts it for all the selected ones, and the others only read their outcome.
"""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from support.jobs import Job

STARTS = 4  # A failure leaves the ranks out of step, so the remaining cases need a new start.
COLLECTED = pytest.StashKey[set]()


def is_on_ranks(node):
    return node.path.parent.name == "on_ranks"


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    found = yield
    if not isinstance(found, list):
        return found
    if not is_on_ranks(collector):
        if any(test.get_closest_marker("ranks") for test in found):  # it would run on one
            raise pytest.Collector.CollectError("a test with a `ranks` mark belongs in on_ranks/")
        return found
    collector.config.stash.setdefault(COLLECTED, set()).update(test.nodeid for test in found)
    return [case for test in found for case in cases_of(test)]


def cases_of(test):
    if (ranks := test.get_closest_marker("ranks")) is None or not ranks.args:
        raise pytest.Collector.CollectError(f"{test.nodeid} needs a `ranks` mark with a job")
    # The ranks decide on these, because the condition may depend on RANK or SIZE.
    own_marks = [mark for mark in test.own_markers if mark.name != "skipif"]
    for entry in ranks.args:
        (job,), marks, _ = pytest.param(entry) if isinstance(entry, int | Job) else entry
        job = Job(job) if isinstance(job, int) else job
        function, _, parameters = test.name.partition("[")
        name = f"{function}[{job}-{parameters}" if parameters else f"{function}[{job}]"
        case = Case.from_parent(test.parent, name=name, job=job, test=test)
        case.own_markers += own_marks
        for mark in marks:
            case.add_marker(mark)
        yield case


class Case(pytest.Item):
    def __init__(self, *, job, test, **options):
        super().__init__(**options)
        self.job, self.test = job, test
        self.outcome, self.message, self.output = None, "", ""

    def reportinfo(self):
        return *self.test.reportinfo()[:2], self.name

    def runtest(self):
        while self.outcome is None:
            cases = [i for i in self.session.items if isinstance(i, Case) and i.job == self.job]
            if sum(case.outcome == "failed" for case in cases) >= STARTS:
                pytest.fail(f"not run, because its job has failed {STARTS} times", pytrace=False)
            run_until_a_failure(self.job, [case for case in cases if case.outcome is None])
        print(self.output, end="")
        if self.outcome == "skipped":
            raise pytest.skip.Exception(self.message, _use_item_location=True)
        if self.outcome == "failed":
            pytest.fail(self.message, pytrace=False)


@dataclass
class Report:
    """Of one case on one rank."""

    texts: dict = field(default_factory=dict)  # by outcome
    output: str = ""
    finished: bool = False


def read_reports(path):
    """By the case's id, in the order of running. A rank may be killed within its last line."""
    reports = {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else []:
        name, phase, outcome, text, output = json.loads(line)
        report = reports.setdefault(name, Report())
        report.texts.setdefault(outcome, text)
        report.output, report.finished = output, phase == "teardown"
    return reports


def run_until_a_failure(job, cases):
    """Gives an outcome to at least one case."""
    by_name = {case.test.nodeid: case for case in cases}
    config, files = cases[0].config, dict.fromkeys(str(case.path) for case in cases)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cases.json").write_text(json.dumps([[*by_name], [*config.stash[COLLECTED]]]))
        try:
            status, logs = job.run(folder, f"--rootdir={config.rootpath}", *files)
        except Exception as error:  # such as a timeout
            status, logs = repr(error), [""] * job.ranks
        ranks = [read_reports(folder / f"reports-{rank}.jsonl") for rank in range(job.ranks)]

    order = dict.fromkeys([*max(ranks, key=len), *by_name])
    reports = {name: [rank.get(name, Report()) for rank in ranks] for name in order}
    failed = [name for name in order if any("failed" in r.texts for r in reports[name])]
    last = [*order][-1]
    if job.killed is not None:  # in this case, and not sooner
        reports[last][job.killed].finished = bool(reports[last][job.killed].texts)
    unfinished = [name for name in order if not all(r.finished for r in reports[name])]
    # One rank's failure ends the others wherever they are, so what they did not finish runs again.
    culprits = failed or unfinished or [last] * (status != 0)
    for name in order.keys() - {*failed, *unfinished}:
        skips = [r.texts["skipped"] for r in reports[name] if "skipped" in r.texts]
        by_name[name].outcome = "skipped" if skips else "passed"
        by_name[name].message = skips[0].removeprefix("Skipped: ") if skips else ""
        by_name[name].output = reports[name][0].output
    for name in culprits[:1]:
        by_name[name].outcome = "failed"
        by_name[name].message = describe_failure(reports[name], logs, status)


def describe_failure(reports, logs, status):
    failing = [f"rank {rank}" for rank, report in enumerate(reports) if "failed" in report.texts]
    lines = [f"on {', '.join(failing)}" if failing else f"the job ended with status {status}"]
    for rank, (report, log) in enumerate(zip(reports, logs, strict=True)):
        if "failed" in report.texts:
            lines += [f"==== rank {rank} failed", report.texts["failed"], report.output]
        else:
            state = "finished" if report.finished else "did not finish"
            lines += [f"==== rank {rank} {state} this case. Its log ends with:", log[-5000:]]
    return "\n".join(lines)
