"""What holds for any spec, and a fuzzer."""

import ast
import itertools
import json
import keyword
import os
import random
import time
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT
from support.specs import DIALECT, SPEC, assert_prints_back, exercise, mutate

from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.emit.generate import render
from paddle_ext_codegen.spec.reader import read_specs

OURS = [path.read_text("utf-8") for path in (ROOT / "ops.yaml", ROOT / "unittests/plugin/ops.yaml")]
SEEDS = [SPEC, DIALECT, *OURS, (ROOT / "unittests/plugin/dialect.yaml").read_text("utf-8")]
SEEDS.append((ROOT / "unittests/plugin/keys.yaml").read_text("utf-8"))

names = st.sampled_from([*keyword.kwlist, "on", "no", "null", "x1", "Tensor", "int", "e5"])
texts = st.lists(
    st.characters(codec="utf-8") | st.sampled_from([*"\\\"'\n\r\0,)}", '"""', "*/", "{{", " #"]),
    max_size=12,
).map("".join)
attributes = st.sampled_from(
    [
        ("int", None),
        ("Scalar(double)", "1e-5"),
        ("int64_t[]", "{1, 2}"),
        ("str", '"(a, b"'),
        ("DataType", "DataType::INT64"),
    ]
)


def write_op(folder, **keys):
    """JSON is YAML, and can spell any text."""
    entry = {"op": "f", "output": "Tensor", "kernel": {"func": "f"}, **keys}
    text = json.dumps([entry], ensure_ascii=False)
    escaped = (c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
    (folder / "ops.yaml").write_text("".join(escaped), "utf-8")
    return folder / "ops.yaml"


@settings(max_examples=30)
@given(
    st.lists(st.tuples(names, st.booleans()), max_size=3),
    st.lists(st.tuples(names, attributes), max_size=3),
    st.sampled_from(["", " ", "\n  "]),
    texts,
)
def test_signature_is_read_as_written_and_prints_back(tmp_path, tensors, attributes, gap, text):
    parts = [f"Tensor{f'{gap}[]' * is_list} {name}" for name, is_list in tensors]
    parts += [f"{t} {gap}{name}" + f"{gap}={gap}{d}" * bool(d) for name, (t, d) in attributes]
    args = f"({gap}{f'{gap},{gap}'.join(parts)}{gap})"
    path = write_op(tmp_path, args=args, doc=text, optional=[text], arg_docs={text: text})
    (op,) = read_specs([path])
    assert [(t.name, t.is_list) for t in op.signature.inputs] == tensors
    assert [(a.name, (a.type, a.default)) for a in op.signature.attributes] == attributes
    assert_prints_back(path, tmp_path / "printed.yaml")


@settings(max_examples=15)
@given(texts, texts)
def test_text_stays_text(tmp_path, doc, default):
    def generate(doc, default):
        args = f"(Tensor x, str s = {json.dumps(default)})"
        meta = {"outputs": {"out": "like(x)"}}
        path = write_op(tmp_path, args=args, doc=doc, infer_meta=meta)
        return render(load_library([path]), "probe")

    files = generate(f"<{doc}>", default)
    function = ast.parse(files.pop("ops.py")).body[-1]
    written = ast.get_docstring(function, clean=False)
    assert written.replace("\n    ", "\n").startswith(f"<{doc}>\n")
    assert ast.literal_eval(function.args.defaults[0]) == default
    assert len(function.body) == 3
    assert files.items() < generate("plain", "plain").items()


def fuzz(seeds, folder):
    reached = Counter()
    for seed in seeds:
        data = mutate(random.Random(seed), SEEDS)
        try:
            reached[exercise(data, folder)] += 1
        except Exception as failure:
            raise AssertionError(f"seed {seed} wrote {folder / 'ops.yaml'}") from failure
    return reached


def test_edited_spec_either_generates_or_is_reported(tmp_path):
    assert fuzz(range(150), tmp_path).keys() == {"refused", "parsed", "generated"}


@pytest.mark.slow
def test_fuzzer_finds_no_crash(tmp_path):
    end = time.monotonic() + float(os.environ.get("PADDLE_EXT_FUZZ_SECONDS", "30"))
    seeds = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(1000))
    reached = fuzz(seeds, tmp_path)
    print(dict(reached))
    assert reached["generated"]
