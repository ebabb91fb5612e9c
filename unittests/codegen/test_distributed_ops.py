"""The distributed ops that Paddle listed for registration in PIR, from its own entries."""

import importlib
import sys
import warnings
from dataclasses import replace

import paddle
import pytest
from support import ROOT, build_folder
from support.modes import Session, needs_paddle3
from support.paddle_specs import DYGRAPH_AND_STATIC, entries, needs_paddle_specs, with_dependencies
from support.spec_printer import format_specs

from paddle_ext._dispatch import old_ir
from paddle_ext_codegen.builder import ensure_built, find_paddle
from paddle_ext_codegen.builder.cmake import run_cmake
from paddle_ext_codegen.check.library import resolve_library
from paddle_ext_codegen.emit.generate import render, write
from paddle_ext_codegen.spec.model import InferMeta
from paddle_ext_codegen.spec.reader import Reading

pytestmark = [needs_paddle_specs, needs_paddle3("it translates"), pytest.mark.slow]

FILES = (
    *DYGRAPH_AND_STATIC,
    "fused_ops.yaml",
    "inconsistent/static_ops.yaml",
    "inconsistent/static_backward.yaml",
)
# Of the list's 30, those that still had an entry at the end of 2024.
NAMES = """all_reduce barrier c_scatter c_split dgc dgc_momentum distributed_fused_lamb_init
    distributed_lookup_table distributed_push_sparse global_gather global_scatter lars_momentum_
    limit_by_capacity nop partial_allgather partial_recv partial_send prune_gate_by_capacity
    pull_box_sparse pull_gpups_sparse pull_sparse_v2 push_dense push_sparse_v2 random_routing
    send_and_recv""".split()  # noqa: SIM905


@pytest.fixture(params=NAMES)
def name(request):
    if request.param not in entries(FILES):
        pytest.skip("the folder of Paddle's specs lacks its file")
    return request.param


def test_entry_generates_as_paddle_wrote_it(name):
    library = resolve_library(Reading(with_dependencies([name], FILES)))
    assert f'"pd_op.listed_{name}"' in render(library, "listed")["pir_ops.h"]


def for_translation(spec):
    is_ours = spec.name == "distributed_fused_lamb_init"  # paddle_ext has claimed that itself
    spec = replace(spec, stock_name=None if is_ours else spec.name.removesuffix("_"))
    spec = replace(spec, unsupported=())
    if spec.invoke:
        return spec
    return replace(spec, kernel=None, no_kernel=True, infer_meta=InferMeta())


@pytest.fixture(scope="module")
def library():
    specs = list(map(for_translation, with_dependencies(NAMES, FILES)))
    folder = build_folder("distributed-ops", find_paddle().build_id)
    project = (
        "cmake_minimum_required(VERSION 3.25)\nproject(listed LANGUAGES CXX)\n"
        f"include({ROOT}/cmake/PaddleExt.cmake)\npaddle_ext_add_ops(listed SPECS ops.yaml)\n"
    )
    write({"CMakeLists.txt": project, "ops.yaml": format_specs(specs)}, folder / "source")
    run_cmake(find_paddle(), folder / "source", folder, {"PADDLE_EXT_RUNTIME": ensure_built()})
    sys.path.append(str(folder / "out"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this Paddle has the op")
        importlib.import_module("_listed_ops")
    return {op.spec.name: op for op in resolve_library(Reading(specs)).ops}


def append(block, op_type, op):
    """Every variable has a shape of its own. Returns the shapes of the inputs and the outputs."""

    def variables(slot):
        shapes = ([len(block.vars) + 1] for _ in range(1 + slot.is_list))
        return [block.create_var(shape=s, dtype="float32", persistable=True) for s in shapes]

    inputs = [variables(slot) for slot in op.inputs]
    outputs = [variables(s) if s.updates is None else inputs[s.updates] for s in op.outputs]
    block.append_op(
        type=op_type,
        inputs={slot.legacy_name: each for slot, each in zip(op.inputs, inputs, strict=True)},
        outputs={slot.legacy_name: each for slot, each in zip(op.outputs, outputs, strict=True)},
        attrs={
            item.name: [item.type.zero] if item.type.is_list else item.type.zero
            for item in op.attributes
            if item.default is None
        },
    )
    return [[list(variable.shape) for variable in each] for each in (*inputs, *outputs)]


def shapes(value):
    items = value.type().as_vec_type()
    return [item.shape for item in (items.as_list() if items else [value])]


def test_op_translates_from_the_old_ir(library, name):
    op, session = library[name], Session("translated")
    op_type = op.name if op.name in old_ir.claimed else f"listed_{op.name}"
    with session.build():
        expected = append(session.main.global_block(), op_type, op)
    program = paddle.pir.translate_to_pir(session.main.desc)
    (found,) = (o for o in program.global_block().ops if o.name() == f"pd_op.listed_{name}")
    assert list(map(shapes, (*found.operands_source(), *found.results()))) == expected
    assert found.attrs().keys() >= {item.stored_name for item in op.attributes}
    print(name, "translates from", op_type)
