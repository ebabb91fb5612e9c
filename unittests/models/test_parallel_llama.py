"""examples/parallel_llama.py on a tiny Llama, whose heads two ranks do not divide."""

import json
import re
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import ROOT
from support.jobs import run_job

pytestmark = pytest.mark.slow

WORDS, WIDTH, INNER = 50, 72, 96
CONFIG = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 32,
    "tie_word_embeddings": True,
}
SHAPES = {
    "embed_tokens": (WORDS, WIDTH),
    "norm": (WIDTH,),
    "layers.0.input_layernorm": (WIDTH,),
    "layers.0.post_attention_layernorm": (WIDTH,),
    **{f"layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"},
    **{f"layers.0.self_attn.{name}_proj": (WIDTH // 3, WIDTH) for name in "kv"},
    **{f"layers.0.mlp.{name}_proj": (INNER, WIDTH) for name in ("gate", "up")},
    "layers.0.mlp.down_proj": (WIDTH, INNER),
}
# The example itself, with PaddleNLP imported as the other tests have it.
SCRIPT = f"""
import sys
sys.path += [{str(ROOT / "unittests")!r}, {str(ROOT / "examples")!r}]
from support.trainer_libraries import import_library
import_library("paddlenlp")
import parallel_llama
parallel_llama.main()
"""


def write_model(folder):
    rng = np.random.default_rng(0)
    weights = {f"model.{n}.weight": rng.normal(0, 0.2, s).astype("f") for n, s in SHAPES.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    vocabulary = {str(word): word for word in range(WORDS)}
    tokenizer = {
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "text").write_text(" ".join(map(str, rng.integers(WORDS, size=200))))


def test_two_by_two_and_then_two_ranks_reach_the_losses_of_one_device(tmp_path):
    write_model(tmp_path)
    (script := tmp_path / "script.py").write_text(SCRIPT)

    def losses(*options):
        paths = [tmp_path / "text", "--model", tmp_path, "--output", tmp_path / "output"]
        command = [sys.executable, script, *paths, "--context", "8", "--rate", "0.01", *options]
        status, output = run_job(list(map(str, command)))
        assert status == 0, output
        return [float(loss) for loss in re.findall(r"Step \d+: loss (\S+)", output)]

    expected = losses("--stock", "--steps", "4")
    found = losses("--steps", "2") + losses("--steps", "4", "--mp", "1")
    assert len(expected) == 4
    np.testing.assert_allclose(found, expected, rtol=1e-4)
