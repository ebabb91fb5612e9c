"""Specs for the generator's tests, and what must hold of any text that is given as one."""

import contextlib
import re

from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.emit.generate import render
from paddle_ext_codegen.spec.errors import SpecError
from paddle_ext_codegen.spec.reader import read_specs
from support.spec_printer import format_specs

SPEC = """\
- op : shift
  args : (Tensor x, Tensor[] ys,
    float by = 1.0f)
  output : Tensor(out)
  infer_meta :
    checks :
      - by > 0
    outputs :
      out : like(x)
  kernel :
    func : shift
  backward : shift_grad

- backward_op : shift_grad
  forward : shift (Tensor x, Tensor[] ys, float by) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta :
    outputs :
      x_grad : like(out_grad)
  kernel :
    func : shift_grad
"""

# Made-up ops, with each key and each spelling that Paddle's own files use.
DIALECT = """\
- op: braid
  args: (Tensor warp, Tensor[]
    wefts,Scalar(int64_t) turns=-1, Scalar(bool) tight = true, Scalar[] gaps = {}, IntArray picks
    = {1,2} , DataType fibre=DataType::FLOAT32, Place loom = CPUPlace(), DataLayout weave,
    int knots = (1 << 4) - 1, int64_t most = INT64_MAX, int loose = true, float slack = .5f/3,
    bool[] dyed = {}, double[] dyes = {}, str[] names={"a:1", "b,c"})
  output: Tensor (cloth), Tensor[] (ends){most - knots + 1}, Tensor[](scraps), Tensor
  infer_meta :
     func : textile::BraidInferMeta
     param : [ warp, false, 0.5 ]
     spmd_rule : BraidInferSpmd
     local_shape : cloth
     global_shape : cloth
  kernel :
    func : braid{dense, dense -> dense}
           braid_rows { selected_rows, dense-> sparse_coo },
    param : [warp,turns]
    data_type : fibre > warp
    backend: loom>
    force_backend : tight
    layout : warp
  data_transform :
    skip_transform : wefts
    support_trans_dtype : warp, wefts
  inplace : (warp -> cloth, wefts ->ends)
  view : (warp -> out), (wefts -> scraps)
  optional : wefts ,ends
  interfaces : textile::First
  interfaces : textile::Second
  traits : textile::Soft
  support_dygraph_mode : false
  support_tensor : [turns, picks]
  python_api :
    name : [textile.braid]
    args_alias :
      warp : [input]
  backward : braid_grad

- backward_op : braid_grad
  forward : braid(Tensor warp, Scalar(int64_t) turns=-1) ->
    Tensor(cloth), Tensor[](ends){1}
  args : (Tensor cloth_grad)
  output : Tensor(warp_grad)
  composite: braid_grad(cloth_grad, warp_grad, tight=false)
  invoke : unbraid(cloth_grad, 0.0f)

- op : label
  args : ()
  output : Tensor(tag@StringTensor)
  kernel :
    func : label
    data_type : complex(tag)
  data_transform : {}

- op : discard
  args : (Tensor x)
  output :
  data_transform :
"""

_TOKENS = [
    *"(){}[],:-=<>\"'\\ \n\t#&*!|?%@_.0é\r\0\x1b\u2028\ufeff\U0001f600",
    *"Tensor Tensor[] int float str[] Scalar lambda on class None inf x out x_grad T".split(),  # noqa: SIM905
    *["->", " : ", "- ", "  ", "&a ", "*a", "---\n", "1e999", "-1", "9" * 30, '"\\ud800"', "{}"],
    *["like(x)", "len(x)", "{x.size()}", "(x -> out)", "camel_case", "[[[[", "<<", "!!str "],
    *["IntArray", "DataType", "Place", "x.dtype()", "complex(x)", "DataType::INT64", "INFINITY"],
    *["shape(x)", "[:-1]", "[1:]", "[()]", " // 0", " % ", " == ", " if by else ", "numel(x)"],
    *["broadcast(x, x)", "dtype(x)", "min(1, 2)", "ndim(x)", "x.dims()[0]", " ? 1 : ", "phi::"],
]
# Whole lines, for the keys and the rules that few seeds have.
_LINES = """\
  view : (x -> out)
  inplace : (x -> out)
  invoke : shift(x, {}, 1)
  intermediate : out
  no_need_buffer : x
  optional : x, out
  host : x
  sharding : x(*i, j) -> out(*i, j)
  legacy_names : camel_case
  python : {name : other, positional : [x]}
  traits : paddle_ext::CollectiveTrait
  data_transform : {skip_transform : x}
    func : phi::UnchangedInferMeta
    param : [x, 1, true]
    data_type : complex(x) > x
    backend : x
    devices : cpu, gpu
      - 0 < shape(x)[-1] % 2 <= numel(shape(x)[1:]) != inf
      - dtype(x) == float32
      out : dtype(x)[shape(x)[:-1], max(ndim(x), 2) // -1, [1] if on else []]
      out : broadcast(x, [1, len(shape(x))])"""


def mutate(random, texts):
    """A few entries of one text, with up to three edits, as bytes."""
    entries = random.choice(texts).split("\n\n")
    first = random.randrange(len(entries))
    text = "\n\n".join(entries if random.random() < 0.3 else entries[first : first + 2])
    for _ in range(random.choice((1, 1, 2, 3))):
        text = _edit(random, text, random.choice((*texts, _LINES, _LINES)))
    data = bytearray(text.encode())
    if data and random.random() < 0.02:
        data[random.randrange(len(data))] = random.randrange(256)
    return bytes(data)


def _edit(random, text, donor):
    at, lines = random.randrange(len(text) + 1), text.split("\n")
    line, names = random.randrange(len(lines)), re.findall(r"\w+", text) or ["x"]
    match random.randrange(6):
        case 0:
            return text[:at] + random.choice(_TOKENS) + text[at + random.randrange(4) :]
        case 1:
            return text[:at] + text[at + random.randrange(1, 20) :]
        case 2:
            del lines[line]
        case 3:
            lines.insert(line, random.choice(donor.split("\n")))
        case 4:
            lines[line] = f"{lines[line].partition(':')[0]}: {random.choice(_TOKENS + names)}"
        case _:
            old, new = random.choice(names), random.choice(random.choice((_TOKENS, names)))
            return re.sub(rf"\b{old}\b", lambda _: new, text, count=random.randrange(2))
    return "\n".join(lines)


def assert_prints_back(path, scratch):
    ops = read_specs([path])
    scratch.write_text(format_specs(ops), "utf-8")
    assert read_specs([scratch]) == ops


def exercise(data, folder):
    """How far the data got. It either generates valid Python, or gets helpful messages."""
    path, reached = folder / "ops.yaml", "refused"
    path.write_bytes(data)
    with contextlib.suppress(SpecError):
        read_specs([path])
        reached = "parsed"
    if reached == "parsed":
        assert_prints_back(path, folder / "printed.yaml")
    try:
        library = load_library([path])
    except SpecError as failure:
        _assert_helpful(failure, data)
        return reached
    files = render(library, "probe")
    compile(files.pop("ops.py"), "ops.py", "exec")
    assert all(text.isascii() for text in files.values())
    return "generated"


def _assert_helpful(failure, data):
    assert failure.problems
    lines = data.decode(errors="replace").splitlines()
    for problem in failure.problems:
        assert 1 <= problem.where.line <= len(lines) + 1
        assert "; " in problem.message, "no fix is suggested"
    assert str(failure).replace("\n", "").isprintable()
