"""PaddleNLP's and PaddleFormers' models at a tiny size. `make test-models` installs them."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from dataclasses import dataclass
from unittest import mock

import numpy as np
import paddle

LAYERS = 2
# The layers that Megatron divides, and the settings of dropout.
BY_COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "linear1", "q", "k", "v", "wi")
BY_ROWS = ("out_proj", "o_proj", "down_proj", "linear2", "o", "wo")
DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "dropout_rate")
_COMMON = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
}
_GROUPED = {**_COMMON, "num_key_value_heads": 2}
_T5 = {"vocab_size": 48, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": LAYERS, "num_heads": 4}


@dataclass(frozen=True)
class Family:
    name: str
    config: dict
    layers: int  # transformer layers
    norms: int

    def build(self, **config):
        """The same weights at every call. The model maps token ids to a scalar loss."""
        settings, body = self._classes("Model")
        paddle.seed(0)
        model = _WithLoss(body(settings(**{**self.config, **config})), self.name == "T5")
        # Norms start at one and zero, which would hide a scale or a bias that went missing.
        random = np.random.default_rng(0)
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.set_value(weight.numpy() + random.normal(0, 0.2, weight.shape).astype("f"))
        return model

    def language_model(self, **config):
        settings, model = self._classes("ForMaskedLM" if self.name == "Bert" else "ForCausalLM")
        paddle.seed(0)
        return model(settings(**{**self.config, **config}))

    def _classes(self, task):
        package = f"{_transformers().__name__}.{self.name.lower()}"
        return (
            getattr(importlib.import_module(f"{package}.configuration"), f"{self.name}Config"),
            getattr(importlib.import_module(f"{package}.modeling"), f"{self.name}{task}"),
        )

    def trace(self, **config):
        """The forward pass as a `ConcreteProgram`. Hold on to it while using its `main_program`."""
        model = paddle.jit.to_static(self.build(**config), full_graph=True)
        return model.forward.get_concrete_program(token_ids())[0]


FAMILIES = [
    Family("Bert", _COMMON, LAYERS, 2 * LAYERS + 1),
    Family("GPT", _COMMON, LAYERS, 2 * LAYERS + 1),
    Family("Llama", _GROUPED, LAYERS, 2 * LAYERS + 1),
    Family("Mistral", _GROUPED, LAYERS, 2 * LAYERS + 1),
    Family("Qwen2", _GROUPED, LAYERS, 2 * LAYERS + 1),
    Family("T5", _T5, 2 * LAYERS, 5 * LAYERS + 2),
]


def token_ids(batch=2, length=8):
    return paddle.to_tensor(np.random.default_rng(1).integers(1, 48, (batch, length)))


def paddleformers_llama():
    modeling = _formers_modeling()
    # Its fused norm has no kernel on the CPU.
    return modeling.LlamaForCausalLM(modeling.LlamaConfig(**_GROUPED, fuse_rms_norm=False))


@functools.cache
def _formers_modeling():
    os.environ.setdefault("PF_HOME", f"{tempfile.gettempdir()}/paddleformers-{os.getuid()}")
    _skip_init_files("paddleformers", ["", ".transformers", ".transformers.llama"])
    # Only its downloader and its trainer use these, and the first needs a later SDK than PaddleNLP.
    for name in ("aistudio_sdk.file_download", "omegaconf", "psutil"):
        if name == "aistudio_sdk.file_download" or importlib.util.find_spec(name) is None:
            sys.modules[name] = mock.MagicMock(__spec__=mock.MagicMock())
    return importlib.import_module("paddleformers.transformers.llama.modeling")


def _skip_init_files(package, names):
    """They import every model, tokenizer and trainer."""
    for name in names:
        spec = importlib.util.find_spec(f"{package}{name}")
        if spec is None:
            raise ModuleNotFoundError(f"{package} is not installed: run `make test-models`")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules[package].__version__ = importlib.metadata.version(package)


class _WithLoss(paddle.nn.Layer):
    def __init__(self, body, has_decoder):
        super().__init__()
        self.body, self.has_decoder = body, has_decoder

    def forward(self, ids):
        extra = {"decoder_input_ids": ids} if self.has_decoder else {}
        output = self.body(input_ids=ids, **extra)
        hidden = output[0] if isinstance(output, tuple) else output
        return hidden.sin().mean()


@functools.cache
def _transformers():
    # Importing makes folders in the home directory otherwise.
    os.environ.setdefault("PPNLP_HOME", f"{tempfile.gettempdir()}/paddlenlp-{os.getuid()}")
    models = [f".transformers.{family.name.lower()}" for family in FAMILIES]
    _skip_init_files("paddlenlp", ["", ".data", ".transformers", *models])
    package = sys.modules["paddlenlp.transformers"]
    base = importlib.import_module("paddlenlp.transformers.model_utils")
    package.PretrainedModel = base.PretrainedModel
    package.register_base_model = base.register_base_model
    return package
