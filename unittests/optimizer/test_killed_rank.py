"""What is left after on_ranks/killed.py."""

from support.jobs import Job
from support.modes import assert_close, cpu_only, mixed, randoms


@cpu_only("on a GPU, a killed peer looks like a late one")
def test_killed_rank_fails_its_peer_and_the_last_checkpoint_resumes_on_one(rule, tmp_path):
    status, logs = Job(2, environment={"RULE": rule.name.lower()}).run(
        tmp_path, "unittests/optimizer/on_ranks/killed.py"
    )
    assert status != 0, logs
    assert (tmp_path / "survivor raised").exists(), logs
    dtypes = mixed("bfloat16")
    run, expected = rule.run("dygraph", randoms(9, dtypes), dtypes), rule.exact(randoms(0, dtypes))
    run.optimizer.load(tmp_path / "checkpoint")
    for seed in (1, 3):
        expected.step(randoms(seed, dtypes))
    assert_close(run.train([3]).masters(), expected.weights)
