"""examples/finetune.py, run as a user would."""

import json
import os
import re
import signal
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest
from support.finetune import SCRIPT, WORDS, command, losses, tiny_job, wait_for_step
from support.jobs import run_job

pytestmark = pytest.mark.slow


def finetune(*arguments):
    status, output = run_job(command(*arguments), timeout=900)
    assert status == 0, output
    return output


def test_ctrl_c_saves_and_the_resumed_run_follows_stock_paddle(tmp_path):
    job = [*tiny_job(tmp_path)[0], "--output", tmp_path, "--steps", 300, "--rate", 0.002]
    settings = {"start_new_session": True, "stdout": subprocess.PIPE, "text": True}
    # A shell's background job, which these tests may be, ignores the signal and passes that on.
    in_foreground = ["env", "--default-signal=INT", *command(*job, "--save-every", 1000)]
    with subprocess.Popen(in_foreground, **settings) as first:
        try:
            wait_for_step(tmp_path, 5, first)
        finally:
            os.killpg(first.pid, signal.SIGINT)  # as a terminal does
        assert "run the same command to go on" in first.communicate(timeout=60)[0]
        assert first.returncode == 130
    stopped = len(losses(tmp_path))
    assert stopped < 300
    assert f"Resuming after step {stopped}." in finetune(*job, "--ranks", 1)
    finetune(*job, "--stock")
    ours, stock = losses(tmp_path), losses(tmp_path, "stock")
    assert ours[-1] < 0.9 * ours[0]
    np.testing.assert_allclose(ours, stock, rtol=1e-3)
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")


def test_a_finished_run_trains_on_and_leaves_a_model(tmp_path):
    job = [*tiny_job(tmp_path)[0], "--ranks", 1, "--output", tmp_path]
    (tmp_path / "text").write_text(" ".join((WORDS * 2)[:17]))  # one sequence, for every batch
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps({**tokenizer, "truncation": cut}))
    finetune(*job, "--steps", 2)
    finetune(*job, "--steps", 1, "--model", tmp_path / "model", "--output", tmp_path / "next")
    finetune(*job, "--steps", 5)
    assert losses(tmp_path / "next") == [losses(tmp_path)[2]]
    assert (np.diff(losses(tmp_path)) < 0).all()

    def refusal(*options):
        status, output = run_job(command(*job, *options))
        assert status == 2
        return output

    assert "with another model" in refusal("--model", tmp_path / "next" / "model")
    assert "would overwrite" in refusal("--model", tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(WORDS * 3))
    assert "with another text" in refusal()


def test_distilgpt2_knows_english_and_follows_stock_paddle(tmp_path):
    (tmp_path / "text").write_text(re.sub(r"\s+", " ", topics["objects"]))
    job = [SCRIPT, tmp_path / "text", "--output", tmp_path, "--steps", 6, "--context", 32]
    finetune(*job)
    finetune(*job, "--stock")
    assert losses(tmp_path)[0] < 6  # a guess among its 50,257 tokens would give 10.8
    np.testing.assert_allclose(losses(tmp_path), losses(tmp_path, "stock"), rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--batch", 3], "cannot be divided among 2 ranks"),
        (["--context", 17], "at most 16"),
        (["--model", "."], "has no config.json"),
        (["--model", "/no/such/folder"], "is no folder"),
        (["--output", SCRIPT], "cannot make the --output folder"),
        (["--dropout", 2], "--dropout from 0"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    status, output = run_job(command(*tiny_job(tmp_path)[0], *options))
    assert status == 2
    assert message in output


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("text", lambda _: b"the fox", "text has 2 tokens, but a sequence takes 17"),
        ("text", lambda _: b"\xff", "text as UTF-8 text"),
        ("config.json", lambda old: old[:9], "config.json does not describe a GPT-2"),
        ("config.json", lambda old: old.replace(b"n_head", b"heads"), "n_head"),
        ("config.json", lambda old: old.replace(b'r": 2', b'r": 3'), "has no h.2.ln_1.weight"),
        ("config.json", lambda old: old[:-1] + b', "tie_word_embeddings": false}', "must be true"),
        ("model.safetensors", lambda old: old.replace(b'"F32"', b'"I32"'), "convert it to F32"),
        ("model.safetensors", lambda old: old[:-9], "model.safetensors is damaged"),
        ("tokenizer.json", lambda _: b"{}", "tokenizer.json is not a tokenizer"),
        ("tokenizer.json", lambda old: old.replace(b'"dog": 8', b'"dog": 9'), "gives the token 9"),
    ],
)
def test_a_bad_file_is_named(tmp_path, file, damage, message):
    job = tiny_job(tmp_path)[0]
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    status, output = run_job(command(*job, "--output", tmp_path))
    assert status == 2
    assert message in output
