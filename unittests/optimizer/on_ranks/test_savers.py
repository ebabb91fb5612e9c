"""Paddle's own savers: paddle.Model, and the distributed checkpoint."""

import paddle
import paddle.distributed as dist
import pytest
from support.fitting import Fitting
from support.modes import assert_same, mixed, randoms, with_amsgrad
from support.ranks import RANK, SIZE, grads_of, meet

pytestmark = pytest.mark.ranks(2, 3)


@pytest.mark.parametrize(("dtype", "accumulate"), [("float32", 1), ("bfloat16", 2)])
@with_amsgrad
def test_fit_resumes_with_the_losses_of_the_unbroken_run(rule, dtype, accumulate, folder):
    paddle.seed(RANK)
    first, second = (
        Fitting(rule, "dygraph", dtype, gradient_accumulation_steps=accumulate, alignment=alignment)
        for alignment in (128, 4)
    )
    unbroken = first.fit(epochs=2, save_dir=str(folder) if RANK == 0 else None)
    second.call("load", str(folder / "0"))
    assert_same(second.fit(), unbroken[3:])


def test_model_save_on_one_rank_waits_for_nobody(rule, folder):
    run = Fitting(rule, "dygraph")
    if RANK == 0:
        run.call("save", str(folder / "alone"))
        run.call("load", str(folder / "alone"), reset_optimizer=True)
    meet()
    with pytest.raises(FileNotFoundError, match=r"Model\.save must be called on every rank"):
        run.call("load", str(folder / "alone"))


def test_the_first_ranks_file_is_enough_where_nothing_is_sharded(rule, folder):
    first, second = (Fitting(rule, "dygraph", nproc_per_node=1) for _ in range(2))
    first.fit()
    if RANK == 0:
        first.call("save", str(folder / "alone"))
    meet()
    second.call("load", str(folder / "alone"))
    assert second.model._optimizer.grad_norm == first.model._optimizer.grad_norm > 0


def test_files_of_different_saves_are_refused(rule, folder):
    run = Fitting(rule, "dygraph")
    run.fit(save_dir=str(folder))
    run.fit()
    if RANK == SIZE - 1:
        run.call("save", str(folder / "final"))
    meet()
    with pytest.raises(ValueError, match="files are from different saves"):
        run.call("load", str(folder / "final"))


@with_amsgrad
def test_sharded_state_dict_resumes(rule, folder):
    def both(run):
        weights = {
            f"w{i}": dist.ShardedWeight(f"w{i}", p, shape := tuple(p.shape), shape, (0,) * p.ndim)
            for i, p in enumerate(run.params)
        }
        return {**weights, **run.optimizer.sharded_state_dict(weights)}

    dtypes = mixed("bfloat16")
    first, second = (rule.run("dygraph", randoms(seed, dtypes), dtypes) for seed in (0, 9))
    first.step(grads_of(RANK, 0, dtypes))
    # Paddle needs a GPU to load what another rank has saved.
    dist.save_state_dict(both(first), str(folder), save_replicas=True)
    dist.load_state_dict(both(second), str(folder))
    for run in (first, second):
        run.step(grads_of(RANK, 1, dtypes))
    assert_same(second.state(), first.state())
