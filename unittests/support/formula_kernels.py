"""Generates formulas' kernels and runs them with no Paddle, on the CPU or through a GPU harness."""

import ctypes
import functools
import importlib
import re
import sys

import numpy as np
import yaml

from support import ROOT, reference

try:
    import paddle_ext_codegen  # noqa: F401
except ImportError:  # tools/check_gpu.py needs no installation
    sys.path.append(str(ROOT))
    sys.modules["paddle_ext_codegen"] = importlib.import_module("codegen")

from paddle_ext_codegen.check.generated_names import camel
from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.emit import generate
from paddle_ext_codegen.formula import evaluate
from paddle_ext_codegen.formula.graph import REDUCTIONS, Length
from support.random_formulas import RandomFormula, random_formula

ELEMENTS = {"float16": 1, "uint16": 2, "float32": 3, "float64": 4}  # as in kernels/base/span.h
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
NAMED = {
    "gate": RandomFormula("out = x * sigmoid(x) * y + z\n", ("x", "y", "z"), {}, ("out",)),
    "softmax": RandomFormula(
        "most = amax(x * y)\ne = exp(x * y - most)\nout = e / sum(e)\n",
        ("x", "y"),
        {},
        ("out", "most"),
    ),
    "rotate": RandomFormula(
        "a, b = split(x)\n"
        "out = concat(where(a > 0, log(a), a) * y - b * z, maximum(a, b) * alpha)\n",
        ("x", "y", "z"),
        {"alpha": "float"},
        ("out",),
    ),
    "two_sizes": RandomFormula("out = x * mean(y)\n", ("x", "y"), {}, ("out",)),
}
# The shapes of each formula's inputs. Together they take every path of kernels/formula/plan.cc.
SHAPES = {
    "gate": [
        [(), (), ()],
        [(1,), (), (1, 1)],
        [(3, 7, 5)] * 3,
        [(8192 + 19,), (), (1,)],
        [(70, 33), (33,), (70, 1)],
        [(3, 11, 4, 6), (11, 1, 6), (3, 1, 1, 1)],
        [(19, 1, 3), (1, 21, 1), (19, 21, 3)],
        [(2, 9, 2, 3), (9, 1, 1), (1, 9, 2, 3)],
        [(0, 4), (4,), ()],
        [(3, 0), (3, 1), (0,)],
    ],
    "softmax": [
        [(), ()],
        [(5, 1), (1,)],
        [(37, 3), (3,)],
        [(2, 5, 141), (2, 1, 1)],
        [(2, 4100), ()],
        [(0, 3), (3,)],
    ],
    "rotate": [
        [(2,), (), (1,)],
        [(2, 9, 3, 10), (9, 1, 5), (9, 1, 1)],
        [(2, 2 * 8195), (8195,), ()],
        [(4, 0), (0,), (1,)],
    ],
    "two_sizes": [[(9, 3), (9, 70)], [(70,), (9, 1)], [(64,), (9, 1)]],
}
CASES = [(name, shapes) for name, all_shapes in SHAPES.items() for shapes in all_shapes]


def randoms(seeds):
    return {f"random{seed}": random_formula(seed) for seed in seeds}


def shipped(*names):
    entries = yaml.safe_load((ROOT / "ops.yaml").read_text(encoding="utf-8"))
    return {
        entry["op"]: RandomFormula(
            entry["compute"].strip() + "\n",
            tuple(re.findall(r"Tensor (\w+)", entry["args"])),
            {},
            ("out",),
        )
        for entry in entries
        if entry.get("op") in names
    }


SHIPPED = shipped("gelu", "gelu_tanh", "swiglu", "rotary")
TIMED = SHIPPED | {"softmax": NAMED["softmax"]}
RANDOM_ON_GPU = randoms(range(100, 106))
ON_GPU = NAMED | SHIPPED | RANDOM_ON_GPU


def write_sources(formulas, work):
    """Returns the folder of the generated files."""
    spec = "\n".join(formula.entry(name) for name, formula in formulas.items())
    generate.write({"formulas.yaml": spec}, work)
    files = generate.render(load_library([work / "formulas.yaml"]), "test")
    generate.write(files, work / "generated")
    return work / "generated"


def symbol(*names):
    """A name in the generated namespace, as the linker spells it."""
    return f"_ZN{''.join(f'{len(name)}{name}' for name in ('test_ops', 'kernels', *names))}E"


class OnCpu:
    def __init__(self, library, level, threads):
        self.library, self.threads = library, threads
        self.level = ("baseline", "avx2", "avx512")[level]

    def put(self, array):
        """Its address, and a function that reads it back."""
        return array.ctypes.data, lambda: array

    def run(self, name, numbers, attributes):
        kernel = getattr(self.library, symbol(self.level, f"k{camel(name)}"))
        self.library.run_on_cpu(kernel, numbers, attributes, self.threads)


class OnGpu:
    def __init__(self, library, device, offset=0):
        self.library, self.device, self.offset = library, device, offset
        lend = functools.cache(lambda size: device.empty(size, "uint8").address)
        self.lend = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(lend)

    def put(self, array):
        stored = self.device.put(array.ravel(), self.offset)
        return stored.address, lambda: stored.read().reshape(array.shape)

    def run(self, name, numbers, attributes):
        parameters = "RKN10paddle_ext7formula4PlanEiP11CUstream_st"
        launch = getattr(self.library, symbol("gpu", f"Launch{camel(name)}") + parameters)
        stream = ctypes.c_void_p(self.device.stream)
        self.library.run_on_gpu(launch, numbers, attributes, self.lend, stream)


def launch(where, name, formula, inputs, outputs, attributes=()):
    """The arrays are by name, and None if absent. Returns the outputs."""
    parsed = formula.parsed()
    lengths = dict(parsed.inputs)
    lengths |= {n: parsed.lengths.get(value, Length(0, 0)) for n, value in parsed.outputs.items()}
    numbers, readers = [any(each.op in REDUCTIONS for each in parsed.nodes), len(attributes)], {}
    for arrays in (inputs, outputs):
        numbers.append(len(arrays))
        for key, array in arrays.items():
            length = lengths[key.removesuffix("_grad")]
            if array is None:
                numbers += [0, 0, 0, *length, 0]
                continue
            address, readers[key] = where.put(array)
            numbers += [1, address, ELEMENTS[array.dtype.name], *length, array.ndim, *array.shape]
    packed = (ctypes.c_int64 * len(numbers))(*numbers)
    where.run(name, packed, (ctypes.c_double * len(attributes))(*attributes))
    return {key: readers[key]() for key, array in outputs.items() if array is not None}


def normal(formula, shapes, seed=0):
    random = np.random.default_rng(seed)
    arrays = {n: random.normal(size=shape) for n, shape in zip(formula.inputs, shapes, strict=True)}
    return arrays | dict.fromkeys(formula.attributes, 0.75)


def check(where, name, formula, arguments, dtype, without=()):
    """Compares the outputs and the gradients with float64, and returns them and the outputs' own.

    The gradients in `without` are absent.
    """
    parsed, random = formula.parsed(), np.random.default_rng(1)

    def stored(values):
        return np.array(reference.stored(values, dtype), order="C")

    def unwritten(arrays):
        return {key: stored(np.full(array.shape, 77.0)) for key, array in arrays.items()}

    def some(arrays):
        return {key: None if key in without else array for key, array in arrays.items()}

    inputs = {key: stored(arguments[key]) for key in formula.inputs}
    attributes = [arguments[key] for key in formula.attributes]
    exact = arguments | {key: reference.loaded(array) for key, array in inputs.items()}
    outputs = evaluate.evaluate(parsed, exact)
    given = {f"{key}_grad": stored(random.normal(size=v.shape)) for key, v in outputs.items()}
    exact |= {key: reference.loaded(array) * (key not in without) for key, array in given.items()}
    gradients = {f"{key}_grad": value for key, value in evaluate.gradients(parsed, exact).items()}

    found = launch(where, name, formula, inputs, unwritten(outputs), attributes)
    wanted = some(unwritten(gradients))
    found |= launch(where, f"{name}_grad", formula, inputs | some(given), wanted, attributes)
    for key, array in found.items():
        expected, tolerance = (outputs | gradients)[key], TOLERANCES[dtype]
        scale = np.max(abs(expected), initial=1, where=np.isfinite(expected))
        np.testing.assert_allclose(
            reference.loaded(array), expected, tolerance, tolerance * scale, err_msg=key
        )
    return found | given


def check_slope(where, name, formula, arguments):
    """In float64, the gradients predict what a small step does to the kernel's own outputs."""
    results = check(where, name, formula, arguments, "float64")
    random, size = np.random.default_rng(2), 1e-7
    steps = {key: random.normal(size=np.shape(arguments[key])) for key in formula.inputs}

    def loss(distance):
        inputs = {key: np.array(arguments[key] + distance * step) for key, step in steps.items()}
        outputs = {key: np.empty_like(results[key]) for key in formula.outputs}
        attributes = [arguments[key] for key in formula.attributes]
        found = launch(where, name, formula, inputs, outputs, attributes)
        return sum((array * results[f"{key}_grad"]).sum() for key, array in found.items())

    slope = sum((step * results[f"{key}_grad"]).sum() for key, step in steps.items())
    np.testing.assert_allclose((loss(size) - loss(-size)) / (2 * size), slope, 1e-5, 1e-5)


def check_random(where, name, formula):
    for seed, (rows, size) in enumerate([((2, 3), 3), ((19,), 21), ((), 1)]):
        check_slope(where, name, formula, formula.arguments(seed, rows, size))
        check(where, name, formula, formula.arguments(seed, rows, size), "float32")


def check_edges(where):
    """Ties, a branch that is not taken, and arguments that overflow an exponential."""
    rotate, softmax = NAMED["rotate"], NAMED["softmax"]
    arguments = {"x": np.array([0.0, -1, 2, 0, -1, 2]), "y": 1.0, "z": 0.0, "alpha": 1.0}
    found = check(where, "rotate", rotate, arguments, "float32")
    np.testing.assert_array_equal(found["x_grad"][3:], found["out_grad"][3:] / 2)
    assert np.isfinite(found["x_grad"]).all()

    x = np.array([-1e30, -200, -90, 90, 200, 1e30])
    found = check(where, "gate", NAMED["gate"], {"x": x, "y": 1.0, "z": 0.0}, "float32")
    np.testing.assert_allclose(found["x_grad"], found["out_grad"] * (x > 0), atol=1e-30)

    x = np.array([[1e4, 1e4, -1e4], [1, np.nan, 2], [-3, -2, -1], [np.inf, 0, 0]])
    found = check(where, "softmax", softmax, {"x": x, "y": np.ones((4, 3))}, "float32")
    assert found["out"][0].tolist() == [0.5, 0.5, 0]
    np.testing.assert_array_equal(found["most"].ravel(), [1e4, np.nan, -1, np.inf])
