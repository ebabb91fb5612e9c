"""Imports PaddleNLP or PaddleFormers whole, without the packages that a Trainer never calls."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
import types

_UNUSED = {
    "paddlenlp": "colorama datasets jieba multiprocess omegaconf pandas regex "
    "rich scipy sentencepiece seqeval sklearn",
    "paddleformers": "datasets omegaconf transformers",
}


def import_library(name):
    """Its `trainer` and `transformers` modules. A process can have only one library."""
    for variable in ("PPNLP_HOME", "PF_HOME"):  # or importing makes folders in the home directory
        os.environ.setdefault(variable, f"{tempfile.gettempdir()}/{name}-{os.getuid()}")
    absent = {unused for unused in _UNUSED[name].split() if not importlib.util.find_spec(unused)}
    # PaddleFormers needs a later SDK than PaddleNLP, whose server needs a web framework.
    absent.add("aistudio_sdk" if name == "paddleformers" else "paddlenlp.server")
    sys.meta_path.insert(0, _EmptyPackages(absent))
    return [importlib.import_module(f"{name}.{part}") for part in ("trainer", "transformers")]


class _Empty(types.ModuleType):
    __version__ = "0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


class _EmptyPackages:
    def __init__(self, names):
        self._names = names

    def find_spec(self, name, *_):
        if {name, name.partition(".")[0]} & self._names:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Empty(spec.name)

    def exec_module(self, module):
        pass
