"""Starts the optimizer's tests in on_ranks/, and the demo."""

import re
import sys

import pytest
from support import reference
from support.jobs import assert_passed, run_job, run_on_ranks
from support.modes import Run, assert_close, cpu_only, mixed, randoms

# Two ranks run all of that file.
ON_A_SQUARE_MESH = [
    "mesh.py::test_gpt_trains_as_one_process_does_and_resumes_on_another_mesh",
    "mesh.py::test_reduce_scatter_and_max_of_uneven_pieces",
    "mesh.py::test_random_ops_agree_across_replicas_whatever_their_seeds",
]


@pytest.mark.parametrize("ranks", [2, 3])
def test_training(ranks, tmp_path):
    files = [
        "training.py",
        "checkpoints.py",
        "savers.py",
        "unlike_parts.py",
        "partitioned_norms.py",
        *["mesh.py"] * (ranks == 2),
    ]
    assert_passed(*run_on_ranks(ranks, tmp_path, *files))


def test_two_nodes_of_two_ranks(tmp_path):
    assert_passed(*run_on_ranks(4, tmp_path, "nodes.py", *ON_A_SQUARE_MESH))


@pytest.mark.slow
def test_all_partitioned_programs_on_four_ranks(tmp_path):
    assert_passed(*run_on_ranks(4, tmp_path, "mesh.py"))


@pytest.mark.slow
@cpu_only("it reads the host's memory statistics")
def test_soak(tmp_path):
    result = run_on_ranks(2, tmp_path, "soak.py")
    print((tmp_path / "soak-0.txt").read_text())
    assert_passed(*result)


@pytest.mark.slow
def test_recompute_on_partitioned_programs(tmp_path):
    assert_passed(*run_on_ranks(2, tmp_path, "recomputed_plans.py"))


@pytest.mark.slow
def test_the_passes_and_the_partitioner_in_any_order(tmp_path):
    assert_passed(*run_on_ranks(2, tmp_path, "orders.py"))


@cpu_only("on a GPU, a killed peer looks like a late one")
def test_killed_rank_fails_its_peer_and_the_last_checkpoint_resumes_on_one(tmp_path):
    status, logs = run_on_ranks(2, tmp_path, "killed.py")
    assert status != 0, logs
    assert (tmp_path / "survivor raised").exists(), logs
    dtypes = mixed("bfloat16")
    run, expected = Run("dygraph", randoms(9, dtypes), dtypes), reference.Lamb(randoms(0, dtypes))
    run.optimizer.load(tmp_path / "checkpoint")
    for seed in (1, 3):
        expected.step(randoms(seed, dtypes))
    assert_close(run.train([3]).masters(), expected.weights)


@cpu_only("it starts its ranks on the CPU")
def test_demo_learns_a_text_with_fewer_gpus_than_ranks(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 30)
    demo = [
        sys.executable,
        "examples/train_gpt.py",
        "--text",
        str(tmp_path / "text"),
        "--steps",
        "80",
    ]
    status, output = run_job(demo, CUDA_VISIBLE_DEVICES="0")
    assert status == 0, output
    first, last = map(float, re.search(r"fell from ([\d.]+) to (\d+\.\d+)", output).groups())
    assert last < first / 10
    assert "5 norms are fused and 2 layers recomputed" in output
    assert "dp=2, mp=1: 3 collectives" in output
    assert "lazy dog. the quick brown" in output
