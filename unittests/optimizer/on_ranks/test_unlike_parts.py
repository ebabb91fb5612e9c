"""Checkpoints of ranks that hold different tensors, as pipeline stages and experts do.

In `as_part`, each rank trains alone, and is told of the others only for the save and the load.
"""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle.distributed.communication.group import Group
from support import fleet as divided
from support.modes import assert_same, randoms, with_amsgrad
from support.ranks import RANK, SIZE, meet

from paddle_ext._optimizer.distributed import ranks
from paddle_ext._optimizer.distributed.placement import Part, Region

pytestmark = pytest.mark.ranks(2, 3)

ALONE = Group(0, 1 << 21, [RANK])


def start(rule, names, seed):
    """A tensor's first values and gradients follow from its name and `seed`."""
    shapes = [(7, 3 + int(name[-1])) for name in names]
    weights = [
        randoms((seed, *name.encode()), shapes=[s])[0]
        for name, s in zip(names, shapes, strict=True)
    ]
    run = rule.run("dygraph", weights, group=ALONE)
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
    part = Part(ranks.connect(None, None, False), None, regions, layout)
    (state,) = run.optimizer._mode._states
    alone, state.config = state.config, replace(state.config, part=part)
    try:
        run.call(method, folder, run.model if named else None)
    finally:
        state.config = alone


STAGE = ["tied0", *(f"stage{RANK}_{index}" for index in range(1 + RANK))]


@pytest.mark.parametrize("named", [True, False])
def test_stages_resume(rule, named, folder):
    first, second = start(rule, STAGE, 0), start(rule, STAGE, 9)
    as_part(first, "save", folder, named=named)
    as_part(second, "load", folder, named=named)
    assert_same(second.state(), first.state())


@with_amsgrad
def test_named_stages_load_in_one_process_and_back(rule, folder):
    names = ["tied0", *(f"stage{r}_{index}" for r in range(SIZE) for index in range(1 + r))]
    as_part(start(rule, STAGE, 0), "save", folder)
    whole, stage = start(rule, names, 9), start(rule, STAGE, 9)
    whole.call("load", folder, whole.model)
    assert_same(whole.state(), start(rule, names, 0).state())
    meet()
    if RANK == 0:
        whole.call("save", folder, whole.model)
    meet()
    as_part(stage, "load", folder)
    assert_same(stage.state(), start(rule, STAGE, 0).state())


@pytest.mark.parametrize("named", [True, False])
def test_experts_of_one_name_return_to_their_own_ranks_only(rule, named, folder):
    first, second = start(rule, ["expert1"], RANK), start(rule, ["expert1"], 9)
    as_part(first, "save", folder, named=named)
    with pytest.raises(ValueError, match=f"loads only on {SIZE} ranks that divide the model as"):
        as_part(second, "load", folder, named=named, layout="another")
    as_part(second, "load", folder, named=named)
    assert_same(second.state(), first.state())


def mixture(rule, value, *, frozen=False, **options):
    """A shared layer, and then an expert that is filled with `value`."""
    with paddle.utils.unique_name.guard():
        model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4))
    for param in model[1].parameters():
        param.set_value(np.full(param.shape, value, "f"))
        param.no_sync, param.stop_gradient = True, frozen
    return model, for_trainable(rule, model, **options)


def for_trainable(rule, model, **options):
    params = [param for param in model.parameters() if not param.stop_gradient]
    return rule.build(parameters=params, **options)


def weights(model):
    return [param.numpy() for param in model.parameters()]


def test_frozen_experts_that_only_the_model_knows_return_to_their_own_ranks(rule, folder):
    (first, saver), (second, loader) = (
        mixture(rule, RANK, frozen=True),
        mixture(rule, 9, frozen=True),
    )
    saver.save(folder, first)
    with pytest.warns(UserWarning, match="pass model= to load them"):
        loader.load(folder)
    for model, optimizer in ((second, loader), mixture(rule, 9)):
        optimizer.load(folder, model)
        assert_same(weights(model), weights(first))
    model, optimizer = mixture(rule, 9, frozen=True, group=ALONE)
    with pytest.raises(ValueError, match=f"loads only on {SIZE} ranks"):
        optimizer.load(folder, model)


def test_an_experts_statistics_do_not_go_to_another_expert(rule, folder):
    def build(**options):
        model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4))
        model[1]._mean.no_sync = True
        return model, for_trainable(rule, model, **options)

    (first, saver), (second, loader), (alone, other) = build(), build(), build(group=ALONE)
    first[1]._mean.set_value(np.full(4, RANK, "f"))
    saver.save(folder, first)
    loader.load(folder, second)
    assert_same(weights(second), weights(first))
    with pytest.raises(ValueError, match=f"loads only on {SIZE} ranks"):
        other.load(folder, alone)


@pytest.mark.parametrize("frozen", [False, True])
def test_paddle_model_refuses_to_save_experts(rule, frozen, folder):
    network, optimizer = mixture(rule, RANK, frozen=frozen)
    model, before = paddle.Model(network), weights(network)
    model.prepare(optimizer, paddle.nn.MSELoss())
    data = paddle.io.TensorDataset([paddle.ones([8, 4])] * 2)
    with pytest.raises(RuntimeError, match="only the first rank's weights"):
        model.save(str(folder / "model"))
    with pytest.raises(RuntimeError, match="only the first rank's weights"):
        model.fit(data, save_dir=None if RANK else str(folder), verbose=0)
    assert_same(weights(network), before)


@pytest.mark.filterwarnings("ignore:this state_dict holds one of")
def test_a_state_dict_with_experts_is_for_its_own_rank(rule, folder):
    _, optimizer = mixture(rule, RANK)
    folder.mkdir(exist_ok=True)
    paddle.save(optimizer.state_dict(), str(folder / str(RANK)))
    meet()
    optimizer.set_state_dict(paddle.load(str(folder / str(RANK))))
    with pytest.raises(ValueError, match=f"experts of rank {(RANK + 1) % SIZE}"):
        optimizer.set_state_dict(paddle.load(str(folder / str((RANK + 1) % SIZE))))


@pytest.mark.ranks(2)  # the layers are cut in two
def test_frozen_pieces_that_only_the_model_knows_load_on_one_device_and_back(rule, folder):
    def build(cut, seed, **options):
        paddle.seed(seed)
        frozen = paddle.nn.Sequential(divided.Block(cut), paddle.nn.Linear(6, 6))
        model = paddle.nn.Sequential(frozen, paddle.nn.Linear(6, 6))
        for param in frozen.parameters():
            param.stop_gradient = True
        return model, for_trainable(rule, model, **options)

    (whole, saver), (again, loader) = build(False, 0, group=ALONE), build(False, 8, group=ALONE)
    if RANK == 0:
        saver.save(folder / "whole", whole)
    meet()
    with divided.initialised(mp=2) as groups:
        model, optimizer = build(True, 9)
        with pytest.raises(ValueError, match="mp_degree of 1, and this job has 2"):
            optimizer.load(folder / "whole", model)
        optimizer.load(folder / "whole", model, recut=True)
        assert_same(weights(model), [piece for _, piece in divided.pieces_of(whole, model, groups)])
        optimizer.save(folder / "cut", model)
    loader.load(folder / "cut", again, recut=True)
    assert_same(weights(again), weights(whole))
