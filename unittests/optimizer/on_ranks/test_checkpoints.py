import contextlib
import ctypes
import os
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support.modes import assert_same, batch, mixed, randoms, with_amsgrad
from support.ranks import RANK, SIZE, all_but_the_first, assert_weights, grads_of
from support.stale_folders import cached_absence

from paddle_ext import _host

pytestmark = pytest.mark.ranks(2, 3)


def train(run, steps):
    for step in steps:
        run.step(grads_of(RANK, step, run.dtypes))
    return run


@pytest.mark.parametrize("half", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_five_steps_save_load_five_steps_equal_ten(rule, mode, half, accumulate, folder):
    dtypes = mixed(half)
    first, second = (
        rule.run(
            mode, randoms(seed, dtypes), dtypes, clip=1.0, gradient_accumulation_steps=accumulate
        )
        for seed in (0, 9)
    )
    train(first, range(5)).call("save", folder)
    second.call("load", folder)
    assert_same(train(second, range(5, 10)).state(), train(first, range(5, 10)).state())


@with_amsgrad
def test_world_size_can_shrink_and_grow(rule, native_mode, folder):
    """All ranks, then all but the first, then all again. Every rank has the same gradients."""
    dtypes, fewer = mixed("float16"), all_but_the_first()
    rule.run(native_mode, randoms(0, dtypes), dtypes).train((1, 2)).call("save", folder)
    if RANK > 0:
        run = rule.run(native_mode, randoms(9, dtypes), dtypes, group=fewer, alignment=4)
        run.call("load", folder)
        run.train((3, 4)).call("save", folder)
    dist.barrier()
    run = rule.run(native_mode, randoms(9, dtypes), dtypes, alignment=4096)
    run.call("load", folder)
    expected = rule.exact(randoms(0, dtypes))
    for seed in range(1, 7):
        expected.step(randoms(seed, dtypes))
    assert_weights(run.train((5, 6)), expected.weights)


def test_half_done_accumulation_does_not_move_to_another_world_size(rule, folder):
    fewer = all_but_the_first()
    rule.run("dygraph", randoms(0), gradient_accumulation_steps=2).train([1]).optimizer.save(folder)
    if RANK > 0:
        with pytest.raises(ValueError, match=f"cannot be carried to nranks = {SIZE - 1}"):
            rule.run(
                "dygraph", randoms(0), gradient_accumulation_steps=2, group=fewer
            ).optimizer.load(folder)


def test_each_rank_gets_its_own_buffers_back(rule, folder):
    def build():
        model = paddle.nn.BatchNorm1D(6)
        return model, rule.ours()(model.parameters())

    (first, saver), (second, loader) = build(), build()
    first(paddle.to_tensor(batch(RANK)))
    saver.save(folder, first)
    loader.load(folder, second)
    assert_same([second._mean.numpy()], [first._mean.numpy()])


def test_each_rank_gets_its_own_quantization_scale_back(rule, folder):
    def build():
        quantizer = paddle.nn.quant.quant_layers.FakeQuantMovingAverageAbsMax()
        model = paddle.nn.Sequential(paddle.nn.Linear(6, 6), quantizer)
        return quantizer, model, rule.ours()(model.parameters())

    (saved, first, saver), (loaded, second, loader) = build(), build()
    saved._scale.set_value(np.full(1, 1 + RANK, "f"))
    saver.save(folder, first)
    loader.load(folder, second)
    assert loaded._scale.item() == 1 + RANK


def test_damage_that_one_rank_finds_is_refused_on_all(rule, folder):
    rule.run("dygraph", randoms(0)).train([1]).optimizer.save(folder)
    if RANK == 0:  # only its owner reads the end of a file
        with max(folder.glob("shards-*/*")).open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"oops")
    dist.barrier()
    run = rule.run("dygraph", randoms(9)).train([2])
    before = run.state()
    with pytest.raises(ValueError, match=rf"rank-0000{SIZE - 1}\.safetensors is corrupt"):
        run.optimizer.load(folder)
    assert_same(run.state(), before)


def test_failed_write_on_one_rank_raises_on_all_and_keeps_the_last_checkpoint(
    rule, folder, monkeypatch
):
    def no_space(_):
        raise OSError(28, "No space left on device")

    run = rule.run("dygraph", randoms(0)).train([1])
    run.optimizer.save(folder)
    saved = run.state()
    with monkeypatch.context() as patch:
        if RANK == 1:
            patch.setattr(os, "fsync", no_space)
        with pytest.raises(OSError, match=r"No space left.*rank-00001"):
            run.train([2]).optimizer.save(folder)
    run.optimizer.load(folder)
    assert_same(run.state(), saved)


def test_interrupt_on_one_rank_just_before_the_commit_loses_nothing(rule, folder, monkeypatch):
    run = rule.run("dygraph", randoms(0)).train([1])
    run.optimizer.save(folder)
    ranks_class = type(run.optimizer._ranks)
    gather = ranks_class.gather
    seen = []

    def interrupted(ranks, value):
        result = gather(ranks, value)
        seen.append(value)
        # After they exchange their files' records, the ranks agree to commit.
        if RANK == 1 and len(seen) > 1 and isinstance(seen[-2], dict):
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch:
        patch.setattr(ranks_class, "gather", interrupted)
        with pytest.raises(KeyboardInterrupt) if RANK == 1 else contextlib.nullcontext():
            run.train([2]).optimizer.save(folder)
    if RANK == 1:
        run.optimizer._ranks.gather(None)  # releases the others, who wait after the commit
    loaded = rule.run("dygraph", randoms(9))
    loaded.optimizer.load(folder)
    assert_same(loaded.state(), run.state())


@pytest.mark.parametrize("method", ["save", "load"])
@pytest.mark.parametrize(
    ("unfreezing", "refused", "message"),
    [
        (range(SIZE), True, "has a regularizer"),  # the others would go on to a new layout
        ([1], True, "has a regularizer"),
        ([1], False, "on only some ranks"),
    ],
)
def test_a_change_that_one_rank_cannot_follow_raises_on_all(
    rule, method, unfreezing, refused, message, folder
):
    model = paddle.nn.Linear(4, 4)
    model.bias.stop_gradient = True
    optimizer = rule.ours()(model.parameters())
    model.bias.stop_gradient = RANK not in unfreezing
    if refused and RANK == 1:
        model.bias.regularizer = paddle.regularizer.L2Decay(0.1)
    with pytest.raises(ValueError, match=message):
        getattr(optimizer, method)(folder)
    model.bias.stop_gradient, model.bias.regularizer = False, None
    optimizer.save(folder)


def test_each_rank_gets_its_own_generators_back(rule, folder):
    optimizer = rule.run("dygraph", randoms(0)).optimizer
    paddle.seed(RANK)
    optimizer.save(folder)
    drawn = paddle.rand([4]).numpy()
    paddle.seed(99)
    optimizer.load(folder)
    assert_same([paddle.rand([4]).numpy()], [drawn])


def test_ranks_that_have_cached_the_absence_of_what_others_make(rule, folder, monkeypatch):
    first, second = rule.run("dygraph", randoms(0)).train([1]), rule.run("dygraph", randoms(9))
    with monkeypatch.context() as patch:
        cached_absence(patch, folder.parent)
        assert not folder.exists()
        dist.barrier()
        first.optimizer.save(folder / "nested")
        first.train([2]).optimizer.save(folder / "nested")
        second.optimizer.load(folder / "nested")
    assert_same(second.state(), first.state())


def test_from_a_gpu_a_save_copies_little_more_than_it_writes(rule, folder, monkeypatch):
    """The host's memory stands in for a GPU's."""
    dtypes, copied = mixed("float16"), []
    first, second = (
        rule.run("dygraph", randoms(seed, dtypes), dtypes, gradient_accumulation_steps=2)
        for seed in (0, 9)
    )
    train(first, range(2))

    def copy(gpu, target, source, size):
        copied.append(size)
        ctypes.memmove(target, source, size)

    with monkeypatch.context() as patch:
        if paddle.get_device() == "cpu":
            patch.setattr(_host, "_devices", SimpleNamespace(gpu_of=lambda place: 0))
            patch.setattr(_host, "_native", SimpleNamespace(download=copy, upload=copy))
        first.optimizer.save(folder)
        staged = sum(copied)
        train(first, [2]).optimizer.save(folder)
        second.optimizer.load(folder)
    # A moment, a master and a half weight take 14 bytes between them.
    assert staged <= 14 * sum(np.size(weight) for weight in randoms(0)) / SIZE + 4096
    assert_same(train(second, [3]).state(), train(first, [3]).state())


def test_partial_state_dict_warns(rule):
    with pytest.warns(UserWarning, match=f"one of {SIZE} shards"):
        rule.run("dygraph", randoms(0)).optimizer.state_dict()


def test_ranks_must_share_the_folder(rule, folder):
    with pytest.raises(OSError, match="all ranks must save to one shared folder"):
        rule.run("dygraph", randoms(0)).optimizer.save(folder / str(RANK))


@with_amsgrad
def test_state_dict_is_per_rank_and_a_whole_one_loads_anywhere(rule):
    first = train(rule.run("dygraph", randoms(0)), range(2))
    second = rule.run("dygraph", first.weights())
    second.optimizer.set_state_dict(first.optimizer.state_dict())
    assert_same(train(second, [2]).state(), train(first, [2]).state())

    with pytest.raises(ValueError, match="Give each rank its own state_dict"):  # noqa: PT012
        state = first.optimizer.state_dict()
        ranges = state[rule.key]["ranges"]
        ranges[first.params[3].name] = [edge + 1 for edge in ranges[first.params[3].name]]
        second.optimizer.set_state_dict(state)

    stock = rule.stock_run(randoms(0)).train((1, 2))
    run = rule.run("dygraph", stock.weights())
    run.optimizer.set_state_dict(stock.optimizer.state_dict())
    assert_weights(run.train((3, 4)), stock.train((3, 4)).weights())
