"""Starts on_ranks/trainers.py."""

import pytest
from support.jobs import assert_passed, run_on_ranks


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("library", ["paddlenlp", "paddleformers"])
def test_trainer_saves_and_resumes(library, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_LIBRARY", library)
    assert_passed(*run_on_ranks(ranks, tmp_path, "trainers.py"))
