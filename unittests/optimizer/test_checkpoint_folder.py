"""A checkpoint survives other jobs that use its folder, and a killed save."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest
from support.modes import assert_same, randoms, with_adamw

from paddle_ext._optimizer.checkpoint import manifest, save, tensor_file


def trained(rule, *seeds):
    return rule.run("dygraph", randoms(0)).train(seeds)


def assert_holds(rule, folder, run):
    loaded = rule.run("dygraph", randoms(9))
    loaded.optimizer.load(folder)
    assert_same(loaded.state(), run.state())


def before_the_first(monkeypatch, owner, name, action):
    """Runs `action` when that function is first called."""
    stock = getattr(owner, name)

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(owner, name, stock)
        action()
        return stock(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


def test_a_second_saver_waits_for_the_first(rule, tmp_path, monkeypatch):
    first, second, asked = trained(rule, 1), trained(rule, 1, 2), threading.Event()
    with ThreadPoolExecutor(1) as other_job:
        saves = []

        def start_the_second():
            before_the_first(monkeypatch, save, "FileLock", asked.set)
            saves.append(other_job.submit(second.optimizer.save, tmp_path))
            assert asked.wait(60)

        before_the_first(monkeypatch, manifest, "write", start_the_second)
        first.optimizer.save(tmp_path)
        saves[0].result(60)
    assert_holds(rule, tmp_path, second)
    assert len(list(tmp_path.glob("shards-*"))) == 1


def test_a_saver_that_cannot_get_the_lock_raises_and_changes_nothing(rule, tmp_path, monkeypatch):
    first = trained(rule, 1)
    monkeypatch.setattr(save, "_LOCK_SECONDS", 0)

    def save_meanwhile():
        with (
            ThreadPoolExecutor(1) as other_job,
            pytest.raises(filelock.Timeout, match=r"save\.lock"),
        ):
            other_job.submit(trained(rule, 1, 2).optimizer.save, tmp_path).result(60)

    before_the_first(monkeypatch, manifest, "write", save_meanwhile)
    first.optimizer.save(tmp_path)
    assert_holds(rule, tmp_path, first)


@pytest.mark.parametrize(
    ("step", "gets_the_later"), [("__init__", True), ("verify", False), ("read_into", False)]
)
def test_a_load_that_a_save_overtakes_gets_one_whole_checkpoint(
    rule, step, gets_the_later, tmp_path, monkeypatch
):
    earlier, later = trained(rule, 1), trained(rule, 1, 2)
    earlier.optimizer.save(tmp_path)
    before_the_first(monkeypatch, tensor_file.Reader, step, lambda: later.optimizer.save(tmp_path))
    assert_holds(rule, tmp_path, later if gets_the_later else earlier)


@with_adamw
def test_a_load_writes_nothing(rule, tmp_path):
    run = trained(rule, 1)
    run.optimizer.save(tmp_path)
    (tmp_path / "save.lock").unlink()
    files = set(tmp_path.rglob("*"))
    assert_holds(rule, tmp_path, run)
    assert set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("damaged", [False, True])
def test_leftovers_go_before_a_save_needs_their_room(rule, damaged, tmp_path, monkeypatch):
    """Unless the manifest cannot say which they are."""
    run, seen = trained(rule, 1), set()
    run.optimizer.save(tmp_path)
    (current,) = tmp_path.glob("shards-*")
    leftover = shutil.copytree(current, tmp_path / f"shards-{'0' * 32}")
    if damaged:
        os.truncate(tmp_path / "manifest.json", 99)
    before_the_first(monkeypatch, tensor_file, "write", lambda: seen.update(tmp_path.iterdir()))
    run.train([2]).optimizer.save(tmp_path)
    assert (current in seen, leftover in seen) == (True, damaged)
    assert_holds(rule, tmp_path, run)


@pytest.mark.parametrize(("quiet_seconds", "shown"), [(0, True), (3600, False)])
def test_only_a_long_save_or_load_shows_progress(
    rule, quiet_seconds, shown, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tensor_file, "QUIET_SECONDS", quiet_seconds)
    optimizer = trained(rule, 1).optimizer
    for action, title in ((optimizer.save, "Saving"), (optimizer.load, "Loading")):
        action(tmp_path)
        assert (f"{title} {tmp_path}: 100%" in capsys.readouterr().err) == shown
