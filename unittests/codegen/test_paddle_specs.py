"""Generates Paddle's own ops from its specs, and compares a sample of them with the stock ones."""

import importlib
import re
import sys
from dataclasses import replace

import numpy as np
import paddle
import pytest
from support import ROOT, build_folder
from support.modes import Session, assert_close
from support.paddle_specs import FOLDER, needs_paddle_specs, survey, with_dependencies
from support.spec_printer import format_specs

from paddle_ext_codegen.builder import ensure_built, find_paddle
from paddle_ext_codegen.builder.cmake import run_cmake
from paddle_ext_codegen.check.library import resolve_library
from paddle_ext_codegen.emit import cpp_code
from paddle_ext_codegen.emit.generate import render, write
from paddle_ext_codegen.spec.model import Text
from paddle_ext_codegen.spec.reader import Reading

pytestmark = [needs_paddle_specs, pytest.mark.installs]  # they take long to generate and compile

X, Y = np.random.default_rng(0).standard_normal((2, 4, 6)).astype("f")
CPU = paddle.CPUPlace()
# Each op's arguments, given two tensors.
SAMPLE = {
    "argmax": lambda x, y: (x, 1, False, False, paddle.int32),
    "cast": lambda x, y: (x, paddle.float64),
    "clip": lambda x, y: (x, -0.5, 0.25),
    "concat": lambda x, y: ([x, y], 1),
    "cumsum": lambda x, y: (x, 1, False, True, True),
    "expand": lambda x, y: (x, [2, 4, 6]),
    "eye": lambda x, y: (2, 3, paddle.float64, CPU),
    "flatten": lambda x, y: (x, 0, 1),
    "flip": lambda x, y: (x, [0]),
    "full": lambda x, y: ([2, 3], 0.1, paddle.float64, CPU),
    "full_like": lambda x, y: (x, 3, paddle.float64, CPU),
    "lerp": lambda x, y: (x, y, y),
    "max": lambda x, y: (x, [1], True),
    "mean": lambda x, y: (x, [0], False),
    "ones": lambda x, y: ([3], paddle.float32, CPU),
    "pow": lambda x, y: (x, 3),
    "relu": lambda x, y: (x,),
    "reshape": lambda x, y: (x, [3, -1]),
    "roll": lambda x, y: (x, [2], [1]),
    "scale": lambda x, y: (x, 1.5, 2.0, False),
    "slice": lambda x, y: (x, [1], [1], [4], [1], []),
    "split": lambda x, y: (x, [1, 5], 1),
    "split_with_num": lambda x, y: (x, 3, 1),
    "stack": lambda x, y: ([x, y], 0),
    "sum": lambda x, y: (x, [1], paddle.float32, False),
    "tanh": lambda x, y: (x,),
    "topk": lambda x, y: (x, 2, -1, True, True),
    "transpose": lambda x, y: (x, [1, 0]),
    "unbind": lambda x, y: (x, -1),
    "unsqueeze": lambda x, y: (x, [0]),
}
# Where Paddle's binding no longer takes the spec's arguments.
STOCK = {"argmax": lambda x, axis, keep, _, dtype: paddle.argmax(x, axis, keep, dtype)}


def test_most_forward_ops_generate():
    libraries, errors = survey()
    for library in libraries.values():
        compile(render(library, "stock")["ops.py"], "ops.py", "exec")
    print(f"{len(libraries)} of {len(libraries) + len(errors)} generate; not", *errors)
    assert len(errors) <= 0.03 * len(libraries), errors


def forwarding_kernels(library):
    """A source whose kernels call Paddle's."""
    include = find_paddle().root / "include"
    headers = {
        name: path.relative_to(include)
        for path in sorted((include / "paddle/phi/kernels").glob("*.h"))
        for name in re.findall(r"void (\w+Kernel)\(", path.read_text())
    }
    includes, kernels = {"generated/ops.h", "paddle/phi/kernels/activation_kernel.h"}, {}
    for op in (op for op in library.ops if op.kernel):
        name = cpp_code.camel(op.kernel) + "Kernel"
        stock = {"ArgmaxKernel": "ArgMaxKernel", "MaxGradKernel": "ReduceMaxGradKernel"}
        stock |= {"MeanGradKernel": "ReduceMeanGradKernel", "SumGradKernel": "ReduceSumGradKernel"}
        called = stock.get(name, name)
        includes.add(str(headers.get(called, "paddle/phi/kernels/activation_grad_kernel.h")))
        types = [type_ for type_, _ in cpp_code.kernel_parameters(op)]
        declared = "".join(f", {type_} a{i}" for i, type_ in enumerate(types))
        passed = "".join(f", a{i}" for i in range(len(types)))
        # These take any dtype, so Paddle declares them without T.
        template = "" if re.fullmatch("Reshape.*", name) else "<T>"
        kernels[name] = (
            f"template <typename T, typename Context> void {name}(const Context& c{declared}) "
            f"{{ phi::{called}{template}(c{passed}); }}\nPADDLE_EXT_INSTANTIATE({name});\n"
        )
    lines = [f'#include "{header}"\n' for header in sorted(includes)]
    return f"{''.join(lines)}namespace stock_ops {{\n{''.join(kernels.values())}}}\n"


def paddles_function(spec):
    """So that arguments that do not fit it are an error when compiling."""
    if (function := spec.infer_meta.func) is None:
        return spec
    named = Text(function.where, f"phi::{function.value}")
    return replace(spec, infer_meta=replace(spec.infer_meta, func=named))


@pytest.fixture(scope="module")
def generated():
    specs = [paddles_function(spec) for spec in with_dependencies(SAMPLE)]
    work = build_folder("paddle-specs", find_paddle().build_id, FOLDER)
    project = f"""cmake_minimum_required(VERSION 3.25)
        project(stock LANGUAGES CXX)
        include("{ROOT}/cmake/PaddleExt.cmake")
        paddle_ext_add_ops(stock SPECS ops.yaml SOURCES kernels.cc)
        target_compile_options(stock_ops PRIVATE -O0)
    """
    kernels = forwarding_kernels(resolve_library(Reading(list(specs))))
    files = {"CMakeLists.txt": project, "ops.yaml": format_specs(specs), "kernels.cc": kernels}
    write(files, work / "source")
    run_cmake(find_paddle(), work / "source", work, {"PADDLE_EXT_RUNTIME": ensure_built()})
    sys.path.append(str(work / "out"))
    return importlib.import_module("_stock_ops")


def values_and_gradients(function, arguments, mode):
    session, feed = Session(mode), {"x": X, "y": Y}
    with session.build():
        x, y = (session.input(name, value, stop_gradient=False) for name, value in feed.items())
        outs = function(*arguments(x, y))
        outs = list(outs) if isinstance(outs, (list, tuple)) else [outs]
        if not outs[0].stop_gradient:
            differentiate = paddle.grad if session.eager else paddle.static.gradients
            outs += differentiate([outs[0].square().mean()], [x])
        outs += [x, y]  # so that every graph uses the feed
    return session.fetch(outs, feed)


@pytest.mark.parametrize("name", SAMPLE)
def test_sample_agrees_with_stock_paddle(generated, name, mode):
    stock = STOCK.get(name) or getattr(paddle._C_ops, name)
    expected = values_and_gradients(stock, SAMPLE[name], "dygraph")
    actual = values_and_gradients(getattr(generated, name), SAMPLE[name], mode)
    assert [value.dtype for value in actual] == [value.dtype for value in expected]
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["clip", "cumsum", "pow", "relu", "scale", "tanh"])
def test_in_place_form_agrees_with_the_stock_op(generated, name):
    def in_place(x, *attributes):
        changed = x * 1
        getattr(generated, f"{name}_")(changed, *attributes)
        return changed

    expected = values_and_gradients(getattr(paddle._C_ops, name), SAMPLE[name], "dygraph")
    assert_close(values_and_gradients(in_place, SAMPLE[name], "dygraph"), expected)


def test_chain_that_pir_runs_in_place(generated):
    def chain(ops, x):
        y = ops.unsqueeze(ops.reshape(ops.scale(x, 2.0, 1.0, True), [3, -1]), [0])
        return ops.tanh(ops.cast(ops.relu(y), paddle.float64)), y

    def ours(x):
        return chain(generated, x)

    x = paddle.to_tensor(X)
    actual = paddle.jit.to_static(ours, full_graph=True)(x)
    assert_close(
        [t.numpy() for t in (*actual, x)], [*(t.numpy() for t in chain(paddle._C_ops, x)), X]
    )


def test_third_derivative(generated):
    def derivatives(tanh):
        x = paddle.to_tensor(X, stop_gradient=False)
        found = [tanh(x)]
        for order in (1, 2, 3):
            found += paddle.grad([found[-1].sum()], [x], create_graph=order < 3)
        return [tensor.numpy() for tensor in found]

    assert_close(derivatives(generated.tanh), derivatives(paddle.tanh), atol=1e-5)
