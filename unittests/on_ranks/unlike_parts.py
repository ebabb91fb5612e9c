"""Checkpoints of ranks that hold different tensors, as pipeline stages and experts do.

Each rank trains alone, and is told of the others only for the save and the load.
"""

from dataclasses import replace
from types import SimpleNamespace

import paddle
import pytest
from paddle.distributed.communication.group import Group
from support.modes import Run, assert_same, randoms
from support.ranks import RANK, SIZE, meet

from paddle_ext._optimizer import ranks
from paddle_ext._optimizer.part import Region

ALONE = Group(0, 1 << 21, [RANK])


def start(names, seed):
    """A tensor's first values and gradients follow from its name and `seed`."""
    shapes = [(7, 3 + int(name[-1])) for name in names]
    weights = [
        randoms((seed, *name.encode()), shapes=[s])[0]
        for name, s in zip(names, shapes, strict=True)
    ]
    run = Run("dygraph", weights, group=ALONE)
    run.step([weight**2 for weight in weights])
    run.model = paddle.nn.Layer()
    for name, param in zip(names, run.params, strict=True):
        run.model.add_parameter(name, param)
    return run


def as_part(run, method, folder, *, named=True, layout="stages"):
    regions = {
        p.name: Region(tuple(p.shape), tuple((0, n) for n in p.shape), name == "tied0" and RANK > 0)
        for name, p in run.model.named_parameters()
    }
    part = SimpleNamespace(
        everyone=ranks.connect(None, None, False), regions=regions, layout=layout
    )
    (state,) = run.optimizer._trainer._states
    alone, state.recipe = state.recipe, replace(state.recipe, part=part)
    try:
        run.call(method, folder, run.model if named else None)
    finally:
        state.recipe = alone


STAGE = ["tied0", *(f"stage{RANK}_{index}" for index in range(1 + RANK))]


@pytest.mark.parametrize("named", [True, False])
def test_stages_resume(named, folder):
    first, second = start(STAGE, 0), start(STAGE, 9)
    as_part(first, "save", folder, named=named)
    as_part(second, "load", folder, named=named)
    assert_same(second.state(), first.state())


def test_named_stages_load_in_one_process_and_back(folder):
    names = ["tied0", *(f"stage{r}_{index}" for r in range(SIZE) for index in range(1 + r))]
    as_part(start(STAGE, 0), "save", folder)
    whole, stage = start(names, 9), start(STAGE, 9)
    whole.call("load", folder, whole.model)
    assert_same(whole.state(), start(names, 0).state())
    meet()
    if RANK == 0:
        whole.call("save", folder, whole.model)
    meet()
    as_part(stage, "load", folder)
    assert_same(stage.state(), start(STAGE, 0).state())


@pytest.mark.parametrize("named", [True, False])
def test_experts_of_one_name_return_to_their_own_ranks_only(named, folder):
    first, second = start(["expert1"], RANK), start(["expert1"], 9)
    as_part(first, "save", folder, named=named)
    with pytest.raises(ValueError, match=f"loads only on {SIZE} ranks that divide the model as"):
        as_part(second, "load", folder, named=named, layout="another")
    as_part(second, "load", folder, named=named)
    assert_same(second.state(), first.state())
