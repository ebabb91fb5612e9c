"""Random models of writes, views and random ops compute in every way what they do in eager mode."""

import pytest
from support import programs
from support.modes import cpu_only, needs_paddle3

from paddle_ext._pir import export, isolate

pytestmark = [
    needs_paddle3("about PIR's passes"),
    cpu_only("the test ops have no GPU kernel"),
    pytest.mark.usefixtures("plugin"),
    pytest.mark.filterwarnings("ignore"),
]
QUICK = range(6)


@pytest.mark.parametrize(
    "seed", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in range(len(QUICK), 150))]
)
def test_every_way_gives_the_eager_result(seed, tmp_path):
    body = programs.random_body(seed)
    assert programs.differences(body, tmp_path, programs.WAYS) == {}, "\n".join(body)


@pytest.mark.parametrize(
    ("module", "name", "fault", "way"),
    [
        (isolate, "isolate_writes", lambda _: None, "eval"),
        (isolate, "isolate_writes", lambda _: None, "predictor"),
        (isolate, "follow_views", lambda _: None, "executor"),
        (export, "needed_writes", lambda *_: set(), "loaded"),
    ],
)
def test_a_planted_fault_is_found(module, name, fault, way, tmp_path, monkeypatch):
    monkeypatch.setattr(module, name, fault)
    assert any(programs.differences(programs.random_body(n), tmp_path, [way]) for n in QUICK)
